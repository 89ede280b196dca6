"""`curate` on folders: the split and the picks."""

import os
import shutil
import subprocess

import pytest
import torch

from scadapter.data.storage.files import read_json
from scadapter.pipelines.runtime.embedding import Embedder
from scadapter.pipelines.runtime.run_files import read_counts
from tests.support.curating import ONLY, curate, samples, skipped
from tests.support.pictures import (
    HUGE_SIDE,
    fill_folder,
    huge_png,
    leave_no_room_for_the_huge_png,
    picture,
)
from tests.support.runs import command, modified_times, refused, run


def test_a_lost_or_resized_held_out_shard_costs_no_image(tmp_path):
    source, out = fill_folder(tmp_path / "in", 20), tmp_path / "run"
    (source / "0.jpg").rename(source / os.fsdecode(b"caf\xe9 in Latin-1.jpg"))
    curate(out, source)
    held_out = samples(out, "heldout.tar")
    (out / "curate/heldout.tar").unlink()
    (out / "curate/manifest.json").unlink()
    curate(out, source)
    assert samples(out, "heldout.tar") == held_out
    curate(out, source, "curate.held_out=2")
    assert (samples(out, "heldout.tar"), len(samples(out))) == (held_out[:2], 20)


def test_a_folder_with_strays_under_a_memory_cap(tmp_path):
    source = fill_folder(tmp_path / "in", 12)
    shutil.copy(source / "3.jpg", source / "=copy.jpg")
    (source / "huge.png").write_bytes(huge_png(HUGE_SIDE))
    (source / "broken.jpg").write_bytes(b"no")
    picture(50, (20, 20)).save(source / "small.png")

    arguments = command(tmp_path / "run", *ONLY, f"curate.source={source}")
    subprocess.run(arguments, preexec_fn=leave_no_room_for_the_huge_png, check=True)
    assert len({sample["sha256"] for sample in samples(tmp_path / "run")}) == 12
    assert len(samples(tmp_path / "run")) == 12
    assert sorted(skipped(tmp_path / "run").values()) == [
        "an exact duplicate",
        "not an image",
        "over the limit of 250 megapixels",
        "smaller than curate.min_side",
    ]


def test_the_seed_changes_the_picks_but_neither_the_shards_nor_what_is_held_out(tmp_path):
    run(tmp_path, *ONLY)
    tars = {path: when for path, when in modified_times(tmp_path).items() if path.suffix == ".tar"}
    first = read_json(tmp_path / "curate/picks.json")["picks"]
    run(tmp_path, *ONLY, "seed=1")
    second = read_json(tmp_path / "curate/picks.json")["picks"]
    assert tars.items() <= modified_times(tmp_path).items()
    assert first != second
    training = {sample["key"]: sample["caption"] for sample in samples(tmp_path, "train-*.tar")}
    assert not training.keys() & {sample["key"] for sample in samples(tmp_path, "heldout.tar")}
    assert [pick["kind"] for pick in second] == ["photo"] * 6 + ["painting"] * 2
    assert all(("painting" in training[p["key"]]) == (p["kind"] == "painting") for p in second)


def test_clip_picks_unless_the_caption_names_another_medium(tmp_path, monkeypatch):
    """Red stands for photos, green for paintings and blue for documents, in place of CLIP."""
    (tmp_path / "in").mkdir()
    said = {"photo": "a photo of it", "painting": "a painting of it", "other": "a specimen"}
    said |= {"none": "", "title": "Saint Francis"}
    for number in range(60):
        colour, word = number % 3, list(said)[number % 5]
        image = picture(number).point(
            [v // 2 + 128 * (c == colour) for c in range(3) for v in range(256)]
        )
        image.save(tmp_path / f"in/{colour}-{word}-{number}.png")
        (tmp_path / f"in/{colour}-{word}-{number}.txt").write_text(said[word])

    def texts(_, texts):
        return torch.eye(3)[[0 if "a photo" in texts[0] else 2 if "scan" in texts[0] else 1]]

    monkeypatch.setattr(Embedder, "texts", texts)
    monkeypatch.setattr(Embedder, "predict_step", lambda _, pixels: pixels.mean((2, 3)))
    picks = ["curate.picks.zero_shot=true", "curate.picks.photos=99", "curate.picks.paintings=99"]
    assert "of the 99 photos" in curate(tmp_path / "run", tmp_path / "in", *picks)
    names = {sample["key"]: sample["name"] for sample in samples(tmp_path / "run")}
    picked = read_json(tmp_path / "run/curate/picks.json")["picks"]
    assert {(pick["kind"], names[pick["key"]].rpartition("-")[0]) for pick in picked} == {
        *(("photo", "0-photo"), ("photo", "0-none"), ("photo", "0-title")),
        *(("painting", "1-painting"), ("painting", "1-none"), ("painting", "1-title")),
    }
    assert read_counts(tmp_path / "run", "curate")["picks"]["passed_over"].keys() == {
        "its caption names a drawing or a document",
        "CLIP sees a drawing or a document",
        "its caption and CLIP disagree",
    }
    monkeypatch.delattr(Embedder, "images")  # A second pass has the verdicts of the first.
    (tmp_path / "run/curate/manifest.json").unlink()
    curate(tmp_path / "run", tmp_path / "in", *picks)
    assert read_json(tmp_path / "run/curate/picks.json")["picks"] == picked


@pytest.mark.parametrize(
    ("count", "size", "message"),
    [
        (None, None, "There is no folder"),
        (0, None, "holds no images"),
        (3, (64, 48), "gave 3 usable images"),
        (9, (16, 16), "smaller than curate.min_side"),
    ],
)
def test_a_useless_source_is_named_and_another_may_follow(count, size, message, tmp_path):
    if count is not None:
        fill_folder(tmp_path / "in", count, size)
    assert message in refused(tmp_path / "run", *ONLY, f"curate.source={tmp_path / 'in'}")
    curate(tmp_path / "run", fill_folder(tmp_path / "good", 9), *["--discard-stale"] * bool(count))
    assert len(samples(tmp_path / "run")) == 9
