"""Experiments on one set of data: what is made again, and what is never lost."""

import shutil
import subprocess
import sys

import pytest
from PIL import Image
from safetensors.torch import load_file, save_file

import scadapter
from scadapter.configs.loading import load_recipe
from scadapter.configs.locations import local_path
from scadapter.data.storage.files import read_json, write_json
from scadapter.data.storage.shards import HELD_OUT, TRAIN
from scadapter.pipelines.runner.ownership import own_files
from scadapter.pipelines.runner.staleness import stage_statuses
from scadapter.pipelines.runtime.run_files import list_checkpoints, read_counts
from scadapter.pipelines.stages.adapter import build_module
from scadapter.pipelines.training.checkpoints import load_checkpoint
from tests.support.pictures import fill_folder, picture
from tests.support.runs import (
    QUIET,
    STAGES,
    cli,
    context_of,
    error_of,
    modified_times,
    refused,
    run,
    start,
    steps_logged,
    wait_for,
    weight_gap,
)
from tests.support.training import column
from tests.support.work import add_photos, counting, names_in

DISCARD = "--discard-stale"


def work_of(folder, *arguments):
    with counting() as counts:
        run(folder, *arguments)
    return counts


def files_in(folder):
    return {
        path: time for path, time in modified_times(folder).items() if ".locks" not in path.parts
    }


def test_a_month_of_experiments(tmp_path):
    source, first, out = add_photos(tmp_path / "photos", range(13)), tmp_path / "a", tmp_path / "b"
    settings = [
        f"curate.source={source}",
        "curate.picks.photos=99",
        "styles.paint=null",
        "styles.anime=null",
    ]
    # 13 images, untouched and in two styles. The cache also holds the 10 that are not held out.
    assert work_of(first, *settings) == {"read": 13, "styles": 2, "rendered": 39, "encoded": 49}
    held_out, before = names_in(first, HELD_OUT), files_in(first)

    settings.append("adapter.learning_rate=1e-3")
    assert work_of(out, *settings, "--from", first) == {}
    assert weight_gap(out, first) > 1e-3
    assert files_in(first) == before
    assert (out / "encode/train-000000.tar").samefile(first / "encode/train-000000.tar")
    shutil.rmtree(first)

    settings.append("styles.moss.imitate=moss")
    assert work_of(out, *settings, DISCARD) == {"styles": 1, "rendered": 13, "encoded": 13}

    add_photos(source, range(13, 23))
    assert "10 new images, such as 13.jpg" in run(out, *settings)
    assert work_of(out, *settings, DISCARD) == {"read": 10, "rendered": 40, "encoded": 50}
    assert (names_in(out, HELD_OUT), len(names_in(out, TRAIN))) == (held_out, 20)

    settings[0] = f"curate.source={source.rename(tmp_path / 'moved')}"
    assert run(out, *settings).count("finished earlier") == len(STAGES)

    def targets():
        rows = build_module(context_of(out, "adapter")).batches.renderings.targets
        return {f"{row.content}-{row.style}" for row in rows}

    every = targets()
    (tmp_path / "reject.txt").write_text("\n".join(rejected := sorted(every)[:5]))
    assert work_of(out, *settings, f"triplets.reject={tmp_path}/reject.txt", DISCARD) == {}
    assert targets() == every - set(rejected)

    assert cli("export", out, "--step=8", "--out", tmp_path / "early")[0] == 0
    early, saved = (
        load_file(tmp_path / "early/adapter.safetensors"),
        list_checkpoints(out / "adapter"),
    )
    assert all(
        early[key].equal(one) for key, one in load_checkpoint(saved[8]).part("weights").items()
    )
    assert "8 steps of 4 samples" in (tmp_path / "early/README.md").read_text()
    pictures = ["--content", tmp_path / "moved/1.jpg", "--style", tmp_path / "moved/2.jpg"]
    assert (
        cli("stylize", "--adapter", tmp_path / "early", *pictures, "--out", tmp_path / "a.png")[0]
        == 0
    )
    assert Image.open(tmp_path / "a.png").size == picture().size


@pytest.mark.parametrize("name", ["smoke", "smoke_xl", "stydiff"])
def test_every_file_of_a_run_is_known_as_its_own(name, request):
    folder = request.getfixturevalue(name)
    for stage in load_recipe(str(folder / "config.yaml")).stages:
        assert set(modified_times(folder / stage)) <= set(own_files(folder / stage, stage))


def test_a_changed_style_costs_that_style_and_gives_what_a_fresh_run_does(copied, tmp_path):
    change = "styles.violet.imitate=moss", "styles.anime=null"
    assert work_of(copied, *change, DISCARD) == {"styles": 1, "rendered": 11, "encoded": 11}
    assert not list(copied.rglob("*anime*"))
    run(tmp_path / "fresh", "--until=adapter", *change)
    assert weight_gap(copied, tmp_path / "fresh") == 0


def test_other_renderings_or_an_unused_controlnet_encode_no_source_image_again(copied):
    assert work_of(copied, "models.grey=standin:tiny-sd15/controlnet", DISCARD) == {}
    assert work_of(copied, "triplets.denoise=0.5", DISCARD, "--until=encode") == {
        "rendered": 55,
        "encoded": 55,
    }


def test_a_higher_limit_and_a_further_source_cost_their_images(tmp_path):
    out, settings = tmp_path / "run", ["--until=encode", "styles.paint=null", "styles.anime=null"]
    first, second = add_photos(tmp_path / "a", range(16)), add_photos(tmp_path / "b", range(15, 20))
    run(out, *settings, f"curate.source={first}", "curate.limit=12")
    held_out = names_in(out, HELD_OUT)
    assert work_of(out, *settings, f"curate.source={first}") == {"read": 4, "encoded": 4}
    # One of the five is in the first source too.
    assert work_of(out, *settings, f"curate.source=[{first},{second}]") == {"read": 5, "encoded": 4}
    (out / "curate/heldout.tar").unlink()
    run(out, *settings, f"curate.source=[{first},{second}]")
    assert (names_in(out, HELD_OUT), len(names_in(out, TRAIN))) == (held_out, 17)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda source: (source / "3.jpg").unlink(), "3.jpg is gone"),
        (lambda source: picture(99).save(source / "3.jpg"), "3.jpg is another image"),
        (lambda source: (source / "3.txt").write_text("a cat"), "3.jpg has another caption"),
    ],
)
def test_an_image_that_changed_is_named(change, words, tmp_path):
    source, out = add_photos(tmp_path / "in", range(9)), tmp_path / "run"
    run(out, "--only=curate", f"curate.source={source}")
    change(source)
    message = refused(out, "--only=curate", f"curate.source={source}")
    assert words in message
    assert "put the files back" in message


def test_another_split_is_refused_without_the_source(tmp_path):
    source, out = add_photos(tmp_path / "in", range(20)), tmp_path / "run"
    run(out, "--until=loras", f"curate.source={source}")
    shutil.rmtree(source)
    before = files_in(out)
    assert "There is no folder" in refused(
        out, f"curate.source={source}", "curate.held_out=4", DISCARD
    )
    assert files_in(out) == before


def test_weights_that_change_anywhere_are_noticed_and_moved_ones_are_the_same(smoke, tmp_path):
    model, out = (
        shutil.copytree(local_path("standin:tiny-sd15/backbone"), tmp_path / "a"),
        tmp_path / "run",
    )
    run(out, "--until=loras", f"models.backbone={model}")
    settings = "--until=loras", f"models.backbone={model.rename(tmp_path / 'b')}"
    assert "triplets: finished in" in run(out, "--only=triplets", settings[1])
    assert "loras: finished earlier" in run(out, *settings)
    path = tmp_path / "b/unet/diffusion_pytorch_model.safetensors"
    weights = {key: value.clone() for key, value in load_file(path).items()}
    weights["conv_in.bias"][0] += 1
    save_file(weights, path, {"format": "pt"})
    assert "models.backbone: its files have changed" in refused(out, *settings)


@pytest.mark.parametrize(
    "settings",
    [
        [
            "styles.own.lora={}/loras/violet/pytorch_lora_weights.safetensors",
            "styles.own.prompt=a",
            "loras.rank=3",
        ],
        ["curate.source={}/curate"],
        [
            "evaluate.artistic.content={}/evaluate/images",
            "evaluate.artistic.style={}/evaluate/images",
        ],
    ],
)
def test_an_input_within_the_run_is_never_deleted(settings, copied):
    before, given = files_in(copied), [one.format(copied) for one in settings]
    for mode in ([], ["--dry-run"]):
        assert "which would be replaced" in refused(copied, DISCARD, *given, *mode)
    assert files_in(copied) == before


def test_a_dry_run_lists_exactly_what_goes_and_a_users_files_stay(copied):
    mine = [
        copied / name
        for name in ("adapter/notes.txt", "loras/violet/mine.jpg", "triplets/best.tar")
    ]
    for path in mine:
        path.write_text("mine")
    change, before = ["styles.violet.imitate=moss", DISCARD, "--only=curate"], set(files_in(copied))
    output = cli("run", "smoke", "--out", copied, QUIET, *change, "--dry-run")[1]
    listed = [
        line.removeprefix("would delete ")
        for line in output.splitlines()
        if line.startswith("would")
    ]
    assert f"{copied}/extractor/" in listed
    run(copied, *change)
    gone = before - set(files_in(copied))
    assert gone == {path for path in before if any(path.is_relative_to(one) for one in listed)}
    run(copied, *change[:2])
    assert [path.read_text() for path in mine] == ["mine"] * 3


def test_a_deleted_cache_is_made_again_only_when_training_needs_it(copied):
    shutil.rmtree(copied / "encode")
    assert work_of(copied) == {}
    assert "encode     freed" in cli("status", copied)[1]
    assert work_of(copied, "sampling.steps=3", DISCARD) == {}
    assert work_of(copied, "sampling.steps=3", "adapter.steps=13") == {"encoded": 75}


def test_steps_may_go_down_to_a_checkpoint_and_not_up_without_one(smoke, copied):
    assert "only these steps have a checkpoint: 6, 8, 12" in refused(copied, "adapter.steps=7")
    run(copied, "adapter.steps=8")
    assert read_json(copied / "adapter/manifest.json")["counts"]["steps"] == 8
    assert weight_gap(copied, smoke) > 0
    run(copied, "adapter.steps=12")
    assert weight_gap(copied, smoke, "export/adapter.safetensors") == 0
    shutil.rmtree(copied / "adapter/checkpoints")
    assert "it would train from step 0" in refused(copied, "adapter.steps=20")


def test_edited_verdicts_and_the_list_survive_other_thresholds(copied, tmp_path):
    samples = read_json(copied / "triplets/index/renderings-warm-0000.json")["samples"]
    edited, listed = (meta["key"] for meta in samples[:2])
    write_json(copied / "triplets/rejected.json", {"version": 1, "rejected": {edited: "no_style"}})
    (tmp_path / "list").write_text(f"\ufeff# bad ones\r\n\r\n {listed} \r\n")
    settings = [DISCARD, "--until=triplets", f"triplets.reject={tmp_path}/list"]
    for threshold in (-0.99, -0.98):
        run(copied, *settings, f"triplets.keep.min_structure={threshold}")
        assert read_json(copied / "triplets/rejected.json")["rejected"].keys() == {edited, listed}
    (tmp_path / "list").write_text("typo")
    assert "No line of" in refused(copied, *settings)


def test_the_best_checkpoint_is_kept_and_exported_during_training(untrained, tmp_path):
    settings = ["adapter.validate_every=1", "adapter.sample_images=0", "adapter.keep_checkpoints=2"]
    settings += ["adapter.learning_rate=0.3", "adapter.warmup_steps=0", "adapter.steps=9999"]
    process = start(untrained, "--only=adapter", *settings)
    wait_for(lambda: steps_logged(untrained) > 12 or process.poll() is not None)
    code, output = cli("export", untrained, "--step=best", "--out", tmp_path / "best")
    process.terminate()
    process.communicate()
    assert code == 0, output
    losses, step = column(untrained, "val_total"), int(output.split()[1])
    assert losses[step - 1] == min(losses[: max(12, step)])
    assert losses.index(min(filter(None, losses))) + 1 in list_checkpoints(untrained / "adapter")
    assert len(list_checkpoints(untrained / "adapter")) <= 3
    assert "Step 99999 has no checkpoint" in error_of(
        "export", untrained, "--step=99999", "--out", tmp_path / "x"
    )


def test_no_adapter_or_picture_of_anothers_is_replaced(smoke, tmp_path):
    pipe = scadapter.SCAdapterPipeline.from_pretrained(smoke / "export")
    assert cli("export", smoke, "--step=8", "--out", tmp_path / "other")[0] == 0
    assert "holds another adapter" in error_of("export", smoke, "--out", tmp_path / "other")
    with pytest.raises(scadapter.UserError, match="holds another adapter"):
        pipe.save_pretrained(tmp_path / "other")
    pipe.save_pretrained(tmp_path / "other", overwrite=True)
    pipe.save_pretrained(tmp_path / "other")
    photos = add_photos(tmp_path / "photos", range(3))
    stylize = [
        "stylize",
        "--adapter",
        smoke / "export",
        "--content",
        photos / "0.jpg",
        "--style",
        photos / "1.jpg",
    ]
    assert "did not make it" in error_of(*stylize, "--out", photos / "2.jpg")
    for name in ("a.jpg", "a.webp", "a.png"):
        assert [cli(*stylize, "--out", tmp_path / name, f"--seed={n}")[0] for n in (0, 1)] == [0, 0]


def test_a_branch_goes_on_training_without_changing_its_origin(smoke, tmp_path):
    before = files_in(smoke)
    planned = cli(
        "run", "smoke", "--out", tmp_path / "b", "--from", smoke, "adapter.steps=14", "--dry-run"
    )[1]
    assert f"adapter    take from {smoke}, and go on" in planned
    assert not (tmp_path / "b").exists()
    assert "from step 12" in run(tmp_path / "b", "--from", smoke, "adapter.steps=14")
    assert files_in(smoke) == before
    assert not (smoke / "triplets/rejected.json").samefile(tmp_path / "b/triplets/rejected.json")
    ids = [read_json(one / "adapter/settings.json")["id"] for one in (smoke, tmp_path / "b")]
    assert ids[0] != ids[1]
    assert "is not a run" in refused(tmp_path / "c", "--from", tmp_path)


def test_python_runs_a_recipe_and_raises(smoke, tmp_path):
    overrides = {"wandb.mode": "disabled", "adapter": {"steps": 13}}
    result = scadapter.run("smoke", out=tmp_path / "run", overrides=overrides, from_run=smoke)
    assert result.export == tmp_path / "run/export"
    assert (
        result.scores["structure"]
        == read_json(result.folder / "evaluate/metrics.json")["structure"]["value"]
    )
    assert (result.verdict.level, steps_logged(result.folder)) == ("bad", 13)
    assert scadapter.run(result.folder).scores == result.scores
    with pytest.raises(scadapter.UserError, match=r"adapter\.stepz"):
        scadapter.run("smoke", out=tmp_path / "run", overrides={"adapter.stepz": 1})


def test_planning_opens_none_of_12000_shards_and_its_memory_stays_small(copied):
    for stage in ("curate", "encode"):
        catalogue = read_json(copied / stage / "shards.json")
        for number in range(3, 12_000):
            name = f"train-{number:06d}"
            (copied / stage / f"{name}.tar").touch()
            (copied / stage / f"index/{name}.json").touch()  # Reading one would be an error.
            catalogue["groups"][TRAIN].append({"name": name, "size": 0, "counts": {"32x32": 1000}})
        write_json(copied / stage / "shards.json", catalogue)
    script = "import sys, re, scadapter.cli as c; code = c.main(sys.argv[1:]); "
    script += r"print(code, re.search(r'VmHWM:\s+(\d+)', open('/proc/self/status').read())[1])"
    for change in ([], ["styles.violet.imitate=moss", DISCARD]):
        arguments = [sys.executable, "-c", script, "run", copied, "--dry-run", *change]
        code, kilobytes = subprocess.check_output(arguments, text=True).split()[-2:]
        assert code == "0"
        assert int(kilobytes) < 250_000


def test_new_files_cost_no_adapter_beside_another_change_and_taking_them_back_is_noticed(tmp_path):
    source, out = add_photos(tmp_path / "in", range(12)), tmp_path / "run"
    settings = [
        f"curate.source={source}",
        "styles.paint=null",
        "styles.anime=null",
        "--until=adapter",
        DISCARD,
    ]
    run(out, *settings)
    add_photos(source, range(12, 15))
    settings.append("adapter.steps=13")
    assert "from step 12" in run(out, *settings)
    first = load_file(out / "adapter/weights.safetensors")
    assert "from step 0" in run(out, *settings)
    for number in range(12, 15):
        (source / f"{number}.jpg").unlink()
    run(out, *settings)
    assert all(
        one.equal(first[key]) for key, one in load_file(out / "adapter/weights.safetensors").items()
    )
    assert run(out, *settings).count("finished earlier") == 6


def test_a_limit_that_goes_back_and_a_lost_plan_are_refused(tmp_path):
    run(tmp_path, "--only=curate", "curate.limit=14")
    run(tmp_path, "--only=curate", "curate.limit=20")
    assert "not the limit" in refused(tmp_path, "--only=curate", "curate.limit=14")
    for name in ("plan.json", "manifest.json"):
        (tmp_path / "curate" / name).unlink()
    assert "plan.json is gone" in refused(tmp_path, "--only=curate", "curate.limit=20")


def test_a_skipped_file_comes_in_once_it_is_replaced_and_is_not_new_before(tmp_path):
    photos = fill_folder(tmp_path / "photos", 9)
    for number, name in enumerate(("replaced.png", "left.png")):
        picture(700 + number).resize((16, 16)).save(photos / name)
    curate = ("--only", "curate", f"curate.source={photos}")
    run(tmp_path / "run", *curate)
    picture(700).save(photos / "replaced.png")
    statuses = stage_statuses(load_recipe("smoke", [curate[-1], QUIET]), tmp_path / "run")
    assert statuses[0].sources.added == ["replaced.png"]
    run(tmp_path / "run", *curate)
    assert read_counts(tmp_path / "run", "curate")["skipped"] == {"smaller than curate.min_side": 1}
