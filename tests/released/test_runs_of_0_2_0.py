"""Runs that release 0.2.0 stopped at step 4, without their sheets.

Their source held nine of the demo's photos, each also enlarged and saved again.
"""

import json
import shutil
import signal
import tarfile
from pathlib import Path

import pytest

from scadapter.configs.loading import load_recipe
from scadapter.data.storage.files import read_json
from scadapter.data.storage.shards import HELD_OUT, TRAIN, Shards
from scadapter.pipelines.runner.staleness import stage_statuses
from scadapter.pipelines.runtime import stopping
from scadapter.pipelines.runtime.run_files import read_counts
from scadapter.pipelines.runtime.stage_outputs import read_media
from scadapter.pipelines.stages.adapter import build_module
from tests.support.runs import cli, context_of, modified_times, weight_gap
from tests.support.training import column


def stored(name, folder):
    with tarfile.open(Path(__file__).parent / f"0.2.0/{name}.tar.xz") as archive:
        archive.extractall(folder)
    return folder / name


def go_on(run, *arguments):
    code, output = cli("run", run, *arguments)
    assert code == 0, output
    return output


def tars(run):
    return {path: time for path, time in modified_times(run).items() if path.suffix == ".tar"}


def photos(run, names):
    """By key, the photo that each of these shards' images shows."""
    samples = context_of(run, "curate").shards().scan(names)
    return {meta["key"]: meta["name"].removeprefix("copy-") for _, meta in samples}


@pytest.mark.parametrize("name", ["smoke", "stydiff-smoke"])
def test_it_keeps_its_shards_and_goes_on_without_the_copies_of_held_out_images(name, tmp_path):
    run = stored(name, tmp_path)
    before = tars(run)
    finished = {
        path.parent.name: read_json(path)["finished"] for path in run.glob("*/manifest.json")
    }
    output = go_on(run)
    assert len(finished) == (5 if name == "smoke" else 2)
    for stage, time in finished.items():
        assert f"{stage}: finished earlier" in output
        assert read_json(run / stage / "manifest.json")["finished"] == time
    assert {read_json(path)["version"] for path in run.glob("*/settings.json")} == {2}
    assert (run / "report.html").exists()
    assert "from step 4" in output
    assert "may have trained on them before" in output
    assert column(run, "step") == list(range(1, 13))
    assert tars(run) == before

    held_out = set(photos(run, [HELD_OUT]).values())
    training = photos(run, context_of(run, "curate").shards().catalogue(TRAIN))
    assert held_out & set(training.values())  # Their twins are still in the shards.
    module = build_module(context_of(run, "adapter", "adapter.steps=60"))
    keys = {key[:16] for step in range(60) for key in module.load(step, range(4)).keys}
    assert keys
    assert not held_out & {training[key] for key in keys}


def test_a_stage_that_it_left_unfinished_is_calibrated_with_the_shards_that_it_has(tmp_path):
    run = stored("smoke", tmp_path)
    for later in ("encode", "extractor", "adapter"):
        shutil.rmtree(run / later)
    (run / "triplets/manifest.json").unlink()
    (run / "triplets/index/renderings-violet-0000.json").unlink()
    before = {path: time for path, time in tars(run).items() if "violet" not in path.name}
    cli("run", run, "--until=triplets", "triplets.keep.min_style=null")
    assert before.items() <= tars(run).items()
    # Random models give no style, which the controls now show.
    assert "no_style" in read_json(run / "triplets/rejected.json")["rejected"].values()


def test_finishing_its_curate_again_changes_no_shard_and_no_pick(tmp_path):
    run = stored("smoke", tmp_path)
    before, picks = tars(run), read_media(run)
    (run / "curate/manifest.json").unlink()
    go_on(run, "--only=curate")
    assert (tars(run), read_media(run)) == (before, picks)
    assert read_counts(run, "curate")["picks"]["photos"] == 5


def test_its_guessed_thresholds_fit_a_recipe_that_has_them_or_measures_them(tmp_path):
    run = stored("smoke", tmp_path)
    go_on(run)  # By its saved recipe, so today's stages hold the earlier values too.
    guesses = {"triplets.keep.min_structure": 0.3, "triplets.keep.min_style": 0.02}
    guesses |= {"loras.min_clip_score": 0.15, "styles.anime.min_structure": 0.2}
    for path in run.glob("*/settings.json"):
        record = read_json(path)
        record["settings"] |= {key: guesses[key] for key in guesses.keys() & record["settings"]}
        path.write_text(json.dumps(record))

    def states(settings):
        overrides = [f"{key}={value}" for key, value in settings.items()]
        return {
            one.state
            for one in stage_statuses(load_recipe(f"{run}/config.yaml", overrides), run, ())
        }

    assert states(guesses) == states(dict.fromkeys(guesses, "null"))
    assert "stale" not in states(guesses)
    assert "stale" in states(guesses | {"triplets.keep.min_style": 0.03})


def test_looking_at_it_changes_no_file(tmp_path):
    run = stored("smoke", tmp_path)
    before = modified_times(run)
    assert "stale" not in cli("status", run)[1] + go_on(run, "--dry-run")
    assert modified_times(run) == before


def test_a_migration_that_is_stopped_goes_on_to_the_same_weights(tmp_path, monkeypatch):
    straight, run = (stored("smoke", tmp_path / name) for name in ("straight", "stopped"))
    go_on(straight, "--until=adapter")
    write = Shards.write_index
    with monkeypatch.context() as patch:
        patch.setattr(
            Shards,
            "write_index",
            lambda *given: write(*given) or signal.raise_signal(signal.SIGUSR1),
        )
        assert cli("run", run)[0] == stopping.EXIT_CODE
    assert read_json(run / "curate/settings.json")["version"] == 1
    go_on(run, "--until=adapter")
    assert weight_gap(run, straight) == 0


def test_a_finished_evaluation_whose_record_leaves_out_the_default_metrics_is_kept(tmp_path):
    run = stored("smoke", tmp_path)
    go_on(run)
    path = run / "evaluate/settings.json"
    record = read_json(path) | {"version": 1}
    del record["settings"]["evaluate.metrics"]
    path.write_text(json.dumps(record))
    assert "evaluate: finished earlier" in go_on(run)
