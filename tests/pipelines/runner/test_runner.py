import json
import shutil
import subprocess
import sys

import pytest
from PIL import Image

from scadapter.configs.loading import load_recipe
from scadapter.data.storage.files import read_json
from scadapter.pipelines.runner.planning import EVALUATE
from scadapter.pipelines.runner.staleness import stage_statuses
from tests.support.pictures import fill_folder, picture
from tests.support.runs import STAGES, cli, error_of, modified_times, refused, run, weight_gap


def contents(folder):
    return {
        path: time for path, time in modified_times(folder).items() if ".locks" not in path.parts
    }


def plan(folder, *overrides):
    code, output = cli("run", "smoke", "--out", folder, "--dry-run", *overrides)
    assert code == 0, output
    return dict(line.split(None, 1) for line in output.partition("\n\n")[0].splitlines()[1:])


def test_a_run_leaves_the_documented_files(smoke):
    files = ["config.yaml", "curate/train-000000.tar", "adapter/metrics.csv", "report.html"]
    files += ["export/adapter.safetensors", "export/config.json", "export/README.md"]
    files += ["evaluate/metrics.json", "triplets/sheet.jpg", "adapter/samples/step-000000012.jpg"]
    assert [name for name in files if not (smoke / name).stat().st_size] == []
    manifests = [read_json(smoke / name / "manifest.json") for name in STAGES]
    assert len({manifest["fingerprint"] for manifest in manifests}) == len(STAGES)
    assert manifests[-1]["models"]["backbone"]["revision"]
    assert Image.open(smoke / "evaluate/sheet.jpg").width > 500


def test_a_finished_run_changes_nothing_and_imports_no_torch(copied):
    before = contents(copied)
    script = "import sys, scadapter.cli as c; c.main(sys.argv[1:]); print('torch' in sys.modules)"
    for arguments in (["run", copied / "config.yaml"], ["status", copied]):
        output = subprocess.check_output([sys.executable, "-c", script, *arguments], text=True)
        assert output.endswith("False\n")
    assert contents(copied) == before


def test_every_setting_is_fingerprinted_or_known_not_to_alter_results():
    recipe = load_recipe("smoke")
    others = recipe.flat().keys() - EVALUATE.settings(recipe).keys()
    assert {key for key in others if not key.startswith(("trainer.", "wandb.", "storage."))} == {
        *("curate.download.threads", "curate.download.timeout", "curate.download.retries"),
        *("curate.download.max_megabytes", "curate.download.outage_minutes"),
        *("curate.max_failure_rate", "triplets.keep.min_rate", "adapter.features"),
        *("adapter.checkpoint_every", "adapter.log_every", "adapter.validate_every"),
        *("adapter.keep_checkpoints", "adapter.sample_images"),
    }


@pytest.mark.parametrize(
    ("override", "first"),
    [
        ("resolution=40", "curate"),
        ("seed=1", "loras"),
        ("styles.paint.prompt=fresco", "loras"),
        ("styles.paint.denoise=0.5", "triplets"),
        ("triplets.keep.min_structure=0", "extractor"),
        ("adapter.learning_rate=0.5", "adapter"),
        ("adapter.steps=5", "adapter"),
        ("sampling.guidance=3", "export"),
    ],
)
def test_a_changed_setting_is_named_and_deletes_nothing(copied, override, first):
    before, message = contents(copied), refused(copied, override)
    assert f"{override.partition('=')[0]}: " in message
    in_part = STAGES[1:4] if override.startswith("styles.") else ()
    stages = [name + " in part" * (name in in_part) for name in STAGES[STAGES.index(first) :]]
    assert f"--discard-stale to delete and redo {', '.join(stages)}." in message
    assert contents(copied) == before


def test_discarding_redoes_only_the_stale_stages(smoke, copied):
    before = contents(copied / "encode")
    run(copied, "adapter.learning_rate=1e-3", "--discard-stale")
    assert contents(copied / "encode") == before
    assert weight_gap(copied, smoke, "export/adapter.safetensors") > 1e-3


@pytest.mark.parametrize("typo", ["curate.source=/no/such", "styles.own.examples=/no/such"])
def test_nothing_is_discarded_for_an_input_that_is_not_there(copied, typo):
    before = contents(copied)
    for mode in ([], ["--dry-run"]):
        assert "/no/such" in refused(copied, "--discard-stale", typo, *mode)
    assert contents(copied) == before


def test_the_export_stays_until_training_goes_on(copied):
    run(copied, "--only", "curate", "adapter.steps=13")
    assert (copied / "export/adapter.safetensors").exists()
    assert "from step 12" in cli("run", copied)[1]
    assert (copied / "earlier/step-12/report.html").exists()


def test_unfinished_work_is_not_mixed_with_other_settings(copied):
    shutil.rmtree(copied / "export")
    shutil.rmtree(copied / "evaluate")
    (copied / "adapter/manifest.json").unlink()
    assert "adapter.drop_text: 0.05 then, 0.5 now" in refused(copied, "adapter.drop_text=0.5")


def test_raising_the_steps_continues_and_keeps_the_earlier_export(smoke, untrained):
    run(untrained, "adapter.steps=7")
    earlier = (untrained / "export/adapter.safetensors").read_bytes()
    assert plan(untrained)["adapter"] == "resume"
    assert "from step 7" in run(untrained)
    assert weight_gap(untrained, smoke, "export/adapter.safetensors") == 0
    assert (untrained / "earlier/step-7/export/adapter.safetensors").read_bytes() == earlier


def test_a_changed_source_is_noticed_and_a_missing_one_is_not_needed(tmp_path):
    source, out = fill_folder(tmp_path / "in", 9), tmp_path / "run"
    arguments = ("--only", "curate", f"curate.source={source}")
    run(out, *arguments)
    for name in ("3.jpg", "Thumbs.db", "notes.txt"):
        (source / name).touch()
    assert "finished earlier" in run(out, *arguments)
    picture(99).save(source / "3.jpg")
    assert "curate.source: its files have changed" in refused(out, *arguments)
    shutil.rmtree(source)
    assert "finished earlier" in run(out, *arguments)


def test_a_cut_shard_is_named_and_made_again_alone(smoke, untrained):
    shard = untrained / "encode/train-000001.tar"
    shard.write_bytes(shard.read_bytes()[:10240])
    assert "encode     damaged      1 lost, such as train-000001.tar" in cli("status", untrained)[1]
    before = contents(untrained / "encode/index")
    assert "train-000001.tar" in run(untrained)
    after = contents(untrained / "encode/index")
    assert [path.name for path in after if after[path] != before[path]] == ["train-000001.json"]
    assert weight_gap(untrained, smoke) == 0


def test_a_dry_run_shows_all_that_would_be_deleted(copied):
    shown = plan(copied, "--only", "curate", "--discard-stale", "adapter.drop_text=1")
    assert shown == {"curate": "skip"} | dict.fromkeys(STAGES[-3:], "delete")


def test_a_dry_run_writes_nothing(tmp_path):
    assert plan(tmp_path / "run", "--until", "loras") == {"curate": "run", "loras": "run"}
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["models.backbone=nobody/no-such-model"], "Cannot get nobody/no-such-model"),
        (["models.clip=/no/such/folder"], "There is no folder /no/such/folder"),
        (["models.clip=standin:tiny-sd15/backbone"], "is not an open_clip model"),
        (["--only", "adapter"], "adapter needs curate"),
        (["--until", "adaptor"], "Did you mean adapter?"),
        (["--only", "export", "--part", "0/2"], "--part needs --only"),
        (["trainer.devices=3"], "cannot be shared evenly by 3 devices"),
        (["trainer.nodes=2"], "needs a launcher"),
    ],
)
def test_a_mistake_is_named_before_any_work(arguments, message, tmp_path):
    assert message in refused(tmp_path, *arguments)
    assert not (tmp_path / "curate").exists()


def test_a_folder_of_the_users_own_is_not_taken_over(tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    assert "has its own config.yaml" in refused(tmp_path)
    assert (tmp_path / "config.yaml").read_text() == "mine"


@pytest.mark.parametrize("name", ["loras/settings.json", "run.json"])
def test_a_newer_format_is_refused(copied, name):
    (copied / name).write_text(json.dumps(read_json(copied / name) | {"version": 3}))
    assert "format version 3" in refused(copied)


@pytest.mark.parametrize(
    ("name", "override", "states"),
    [  # A letter for each stage: finished, unfinished (its work is kept), stale or outgrown.
        ("smoke", "trainer.batch_size=3", "ffffffff"),
        ("smoke", "resolution=40", "ssssssss"),
        ("smoke", "seed=1", "usssssss"),
        ("smoke", "loras.rank=3", "fsssssss"),
        ("smoke", "styles.anime.denoise=0.5", "ffssssss"),
        ("smoke", "triplets.keep.min_style=-9", "ffufssss"),
        ("smoke", "extractor.looks=3", "ffffssss"),
        ("smoke", "method=ip-adapter", "fffffsss"),
        ("smoke", "adapter.steps=13", "fffffuoo"),
        ("smoke", "presets.tile=null", "ffffffss"),
        ("smoke", "evaluate.metrics=[ssim]", "fffffffu"),
        ("stydiff", "curate.limit=20", "susss"),
        ("stydiff", "pairs.train=31", "fusss"),
        ("stydiff", "pairs.test_styles=1", "fuffs"),
        ("stydiff", "stydiff.alpha=2", "ffsss"),
    ],
)
def test_what_a_changed_setting_does_to_each_stage(name, override, states, request):
    folder = request.getfixturevalue(name)
    statuses = stage_statuses(load_recipe(str(folder / "config.yaml"), [override]), folder, ())
    assert "".join(status.state[0] for status in statuses) == states


def test_a_second_writer_is_refused_and_a_dead_one_blocks_nobody(untrained):
    script = (
        "import pathlib, sys; from scadapter.data.storage.locks import lock\n"
        "with lock(pathlib.Path(sys.argv[1]), 'run'): print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script, untrained], **pipes) as writer:
        writer.stdout.readline()
        assert "Another process is writing" in refused(untrained)
        assert "adapter    running" in cli("status", untrained)[1]
        writer.kill()
    assert "adapter    not started" in cli("status", untrained)[1]
    run(untrained, "--only", "adapter")


def test_status_needs_a_run(tmp_path):
    assert "is not a run's folder" in error_of("status", tmp_path)


def test_the_manifest_is_the_last_file_that_a_stage_writes(smoke):
    """A finished stage is not looked at again, so a kill would leave a later file half written."""
    for stage in STAGES:
        (usage,) = (smoke / stage).glob("progress/usage-*.json")
        assert usage.stat().st_mtime_ns <= (smoke / stage / "manifest.json").stat().st_mtime_ns
