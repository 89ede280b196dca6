"""Nothing that a run is scored on reaches a stage that trains, by any road."""

import csv
import shutil

import pytest
from PIL import ImageOps

from scadapter.data.imaging.images import find_images, load_image
from scadapter.data.storage.files import read_json, write_json
from scadapter.data.storage.shards import HELD_OUT, TRAIN
from scadapter.pipelines.runtime.run_files import read_counts
from scadapter.pipelines.stages import loras
from scadapter.pipelines.stages.adapter import build_module
from scadapter.pipelines.standins import DEMO
from tests.support.runs import context_of, modified_times, refused, run

PHOTOS = [load_image(path, 96).image for path in find_images(DEMO / "photos")[:24]]
SSIM = "evaluate.metrics=[ssim]"


def save(folder, numbers, scale=1.0, prefix="", **options):
    """Each file's name ends in its photo's number."""
    folder.mkdir(parents=True, exist_ok=True)
    for number in numbers:
        ImageOps.scale(PHOTOS[number], scale).save(folder / f"{prefix}{number:02d}.jpg", **options)
    return folder


def photos_by_key(folder, group, stage="curate"):
    shards = context_of(folder, stage).shards()
    return {m["key"]: int(m["name"][-6:-4]) for _, m in shards.scan(shards.catalogue(group))}


def trained_keys(folder):
    module = build_module(context_of(folder, "adapter", "adapter.steps=80"))
    return {*module.load(step, range(4)).keys for step in range(80)}


def protocol(content, style):
    return [f"evaluate.artistic.content={content}", f"evaluate.artistic.style={style}", SSIM]


@pytest.mark.parametrize("twin", [{"scale": 0.7}, {"quality": 40}, {"comment": "edited"}])
def test_each_photo_is_kept_once_in_its_largest_copy(twin, tmp_path):
    save(save(tmp_path / "in", range(24)), range(24), prefix="twin-", **twin)
    run(tmp_path / "run", "--only=curate", f"curate.source={tmp_path / 'in'}", "resolution=64")
    kept = [*photos_by_key(tmp_path / "run", group).values() for group in (TRAIN, HELD_OUT)]
    assert sorted(kept) == list(range(24))
    skipped = list(csv.DictReader((tmp_path / "run/curate/skipped.csv").read_text().splitlines()))
    assert {row["reason"] for row in skipped} == {"a copy that was resized or saved again"}
    assert "scale" not in twin or all(row["name"].startswith("twin-") for row in skipped)
    assert (tmp_path / "run/curate/copies.jpg").exists()


def test_shards_that_are_made_again_keep_the_split_and_lose_the_same_copies(tmp_path):
    source, out = save(save(tmp_path / "in", range(24)), range(24), 0.7, "twin-"), tmp_path / "run"
    run(out, "--until=loras", f"curate.source={source}", "resolution=64")
    before = [photos_by_key(out, group) for group in (TRAIN, HELD_OUT)]
    for name in ("index/heldout.json", "index/train-000002.json", "manifest.json"):
        (out / "curate" / name).unlink()
    run(out, "--only=curate", recipe=out / "config.yaml")
    assert [photos_by_key(out, group) for group in (TRAIN, HELD_OUT)] == before


def test_protocols_and_examples_may_lie_inside_the_source(tmp_path, monkeypatch):
    source, out, fitted = save(tmp_path / "in", range(6, 12)), tmp_path / "run", []
    settings = protocol(save(source / "content", [0]), save(tmp_path / "style", [6, 7], 1.5))
    settings += [f"curate.source={source}", f"evaluate.clusters={source / 'classes'}"]
    save(source / "classes/a", [1, 2]), save(source / "classes/b", [3, 4])
    examples = save(source / "examples", [0, 1, 6, *range(12, 24)])
    train = loras.train_lora
    monkeypatch.setattr(
        loras, "train_lora", lambda *given: fitted.extend(given[3]) or train(*given)
    )
    run(out, *settings, f"styles.own.examples={examples}", "loras.examples=99")

    reserved = {0, 1, 2, 3, 4, 6, 7, *photos_by_key(out, HELD_OUT).values()}
    photo_of = photos_by_key(out, TRAIN)
    allowed = set(photo_of.values()) - reserved
    assert reserved & set(range(12, 24))  # Some of the examples are held out.
    assert read_counts(out, "loras")["styles"]["own"]["examples"] == len(allowed - set(range(12)))
    assert {photo_of[one.meta["key"]] for one in fitted if "name" in one.meta} == allowed
    assert {
        photo_of[pick["key"]] for pick in read_json(out / "curate/picks.json")["picks"]
    } <= allowed
    assert {photo_of[key[:16]] for key in trained_keys(out)} == allowed
    assert read_counts(out, "extractor")["gallery"] == 3 + len(allowed) - 6


def test_stydiff_trains_on_no_copy_that_the_other_source_or_a_protocol_holds(tmp_path):
    contents, styles = save(tmp_path / "a", range(24)), save(tmp_path / "b", range(24), 0.6, "x")
    given = protocol(save(tmp_path / "content", [0], 2), save(tmp_path / "style", [1], 0.8))
    sources, out = [f"curate.source={contents}", f"pairs.source={styles}"], tmp_path / "run"
    run(out, *sources, *given, "adapter.steps=1", recipe="stydiff-smoke")
    stages = ("curate", "pairs")
    reserved = {0, 1, *[*photos_by_key(out, HELD_OUT, stage).values() for stage in stages]}
    pairs = [key.split("+") for key in trained_keys(out)]
    for stage, keys in zip(stages, zip(*pairs, strict=True), strict=True):
        photo_of = photos_by_key(out, TRAIN, stage)
        assert {photo_of[key] for key in keys} == set(range(24)) - reserved


@pytest.fixture(scope="module")
def encoded(tmp_path_factory):
    """A run up to `encode`. Its LoRA was trained on photo 20, which is not in its source."""
    folder = tmp_path_factory.mktemp("split")
    settings = [f"curate.source={save(folder / 'in', range(20))}", "styles.violet=null"]
    settings += [f"styles.own.examples={save(folder / 'examples', [20])}"]
    run(folder / "run", "--until=encode", *settings)
    return folder / "run"


def with_protocol(out, number):
    """The arguments that go on with `out`, with one photo as the protocol's content."""
    folders = save(out.parent / "content", [number], 1.3), save(out.parent / "style", [22, 23])
    return {"recipe": out / "config.yaml"}, protocol(*folders)


def a_pick(out):
    return photos_by_key(out, TRAIN)[read_json(out / "curate/picks.json")["picks"][0]["key"]]


def test_a_protocol_that_is_named_before_training_costs_no_work(encoded, tmp_path):
    out = shutil.copytree(encoded, tmp_path / "run")
    before, (recipe, settings) = modified_times(out / "encode"), with_protocol(out, a_pick(out))
    run(out, *settings, **recipe)
    assert modified_times(out / "encode") == before
    assert a_pick(out) not in {photos_by_key(out, TRAIN)[key[:16]] for key in trained_keys(out)}


def test_a_lora_that_kept_no_list_of_its_examples_is_checked_by_their_folder(encoded, tmp_path):
    out = shutil.copytree(encoded, tmp_path / "run")
    record = read_json(out / "loras/own/style.json")
    write_json(
        out / "loras/own/style.json",
        {"version": 1, "direction": record["direction"], "origin": "trained"},
    )
    write_json(out / "loras/settings.json", read_json(out / "loras/settings.json") | {"version": 1})
    recipe, settings = with_protocol(out, 20)
    assert "trained on 1 of its protocols' images" in refused(out, *settings, **recipe)


@pytest.mark.parametrize("stage", ["loras", "extractor", "adapter"])
def test_a_protocol_that_a_stage_has_trained_on_is_not_scored(encoded, stage, tmp_path):
    out = shutil.copytree(encoded, tmp_path / "run")
    run(out, f"--until={stage}", recipe=out / "config.yaml")
    picked = {pick["key"] for pick in read_json(out / "curate/picks.json")["picks"]}
    unpicked = next(n for key, n in photos_by_key(out, TRAIN).items() if key not in picked)
    number = {"loras": 20, "extractor": a_pick(out), "adapter": unpicked}[stage]
    recipe, settings = with_protocol(out, number)
    message = refused(out, *settings, **recipe)
    assert (
        f"trained on 1 of its protocols' images, such as {tmp_path}/content/{number:02d}" in message
    )
    assert (out / "export/adapter.safetensors").exists()
    assert (out / "adapter/trained-on.txt").exists() == (stage != "adapter")  # Said in good time.
    assert not (out / "evaluate/metrics.json").exists()
    (tmp_path / f"content/{number:02d}.jpg").unlink()
    run(out, *with_protocol(out, 21)[1], "--discard-stale", **recipe)
    assert read_json(out / "evaluate/metrics.json")["artistic/ssim"]["n"] == 2
