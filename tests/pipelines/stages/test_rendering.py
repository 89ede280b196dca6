"""Where a rendering starts, what guides it, and the filter that calibrates itself."""

import itertools

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from scadapter.data.imaging.filters import FILTERS
from scadapter.data.imaging.images import find_images
from scadapter.data.imaging.pixels import to_tensor
from scadapter.data.storage.files import read_json
from scadapter.models.diffusion import renderers
from scadapter.models.diffusion.backbone import Backbone
from scadapter.models.layers.palette import mean_palette, towards_palette
from scadapter.models.metrics.plain import structure_similarity
from scadapter.pipelines.evaluation.scoring import square
from scadapter.pipelines.runtime.embedding import Embedder
from scadapter.pipelines.runtime.run_files import read_counts
from scadapter.pipelines.stages.triplets.calibration import (
    Shifts,
    filter_by_style,
    structure_threshold,
)
from scadapter.pipelines.standins import DEMO
from tests.support.pictures import fill_folder, picture
from tests.support.runs import TINTS, refused, run

PHOTOS = torch.stack([to_tensor(square(path, 64)) for path in find_images(DEMO / "photos")])


DIRECTION = np.eye(200)[0]


def shifts(rng, strengths, effect):
    """Wide noise that leans along the style's direction, as blur does, and the style on top."""
    count = len(strengths)
    blur = np.outer(rng.normal(2, 1, count), [1, 3, *[0] * 198])
    vectors = blur + rng.normal(0, 0.1, (count, 200)) + np.outer(effect * strengths, DIRECTION)
    return Shifts(vectors, np.arange(count), strengths)


def judged(renderings, controls, effect):
    """`effect` is the part of the renderings' way that their palette-only twins did not go."""
    twins = renderings.vectors - np.outer(effect * renderings.strengths, DIRECTION)
    twins += np.random.default_rng(0).normal(0, 1e-5, twins.shape)
    palette_only = Shifts(twins[:40], renderings.contents[:40], renderings.strengths[:40])
    return filter_by_style(renderings, controls, palette_only, DIRECTION)


def test_a_style_that_is_mostly_its_palette_passes_unless_its_lora_adds_nothing():
    rng = np.random.default_rng(0)
    renderings, controls = shifts(rng, np.ones(300), 1), shifts(rng, np.ones(100), 0)
    assert judged(renderings, controls, 0.05).took_style.mean() > 0.95
    assert not judged(renderings, controls, 0).took_style.any()


@given(st.integers(0, 999))
def test_a_style_that_does_nothing_fails_and_one_that_works_passes(seed):
    rng = np.random.default_rng(seed)
    strengths, controls = rng.choice([1, 1, 1, 1, 0.7, 0.4], 300), shifts(rng, np.ones(100), 0)
    idle, working = (judged(shifts(rng, strengths, n), controls, n) for n in (0, 1))
    assert idle.took_style.mean() < 0.1 < 0.8 < working.took_style.mean()
    assert idle.separation < 0.4 < working.separation


def test_of_a_style_that_works_on_some_images_those_alone_pass():
    rng, works = np.random.default_rng(0), np.arange(400) % 5 > 0
    controls = shifts(rng, np.ones(100), 0)
    verdicts = judged(shifts(rng, np.ones(400), works), controls, works)
    assert verdicts.took_style[works].mean() > 0.95
    assert verdicts.took_style[~works].mean() < 0.1


def test_unrelated_photos_fail_a_threshold_that_was_set_on_others():
    painted = torch.stack(list(map(FILTERS["paint"], PHOTOS)))
    least = structure_threshold(painted[:68], PHOTOS[:68])
    others = [structure_similarity(painted[68:], PHOTOS[68:].roll(n, 0)) for n in range(68)]
    assert (others[0] >= least).all()
    assert (torch.cat(others[1:]) >= least).float().mean() < 0.03


def test_on_the_trained_stand_in_a_working_lora_passes_and_an_idle_one_stops_the_run(tmp_path):
    settings = ["resolution=64", "curate.held_out=2", "curate.picks.photos=40", "loras.steps=40"]
    settings += ["triplets.denoise=0.75"]  # As in `sd15`, so that the palette has an effect.
    run(tmp_path / "run", "--until=triplets", *settings, recipe=TINTS)
    counts = read_counts(tmp_path / "run", "triplets")["styles"]["violet"]
    assert counts["kept"] >= 32
    assert 0 < counts["min_structure"] < 0.6
    idle = ["styles.violet.lora_scale=0", "--discard-stale"]
    message = refused(tmp_path / "run", "--until=triplets", *settings, *idle, recipe=TINTS)
    assert "violet: 0 of 40 passed" in message
    assert set(read_json(tmp_path / "run/triplets/rejected.json")["rejected"].values()) == {
        "no_style"
    }
    assert (tmp_path / "run/triplets/verdicts.jpg").exists()


def test_a_picture_takes_a_palettes_mean_and_covariance():
    style = 0.3 + 0.4 * to_tensor(picture(2))
    content = to_tensor(picture(1))[None]
    moved, half = (towards_palette(content, mean_palette([style]), s)[0] for s in (1, 0.5))
    assert_close(moved.mean((1, 2)), style.mean((1, 2)))
    assert_close(moved.flatten(1).cov(), style.flatten(1).cov(), atol=2e-4, rtol=0)
    assert_close(half, (moved + content[0]) / 2)
    grey = towards_palette(content, mean_palette([FILTERS["mono"](style)]), 1)
    assert grey.std(1).max() < 1e-3


def test_renderings_start_in_the_examples_colours_under_a_trigger(tmp_path, monkeypatch):
    (tmp_path / "red").mkdir()
    for number in range(3):
        red = picture(50 + number).point([*[250] * 256, *range(256), *[10] * 256])
        red.save(tmp_path / f"red/{number}.png")
    settings = [f"styles={tmp_path / 'red'}", f"curate.source={fill_folder(tmp_path / 'in', 9)}"]
    draws, prompts, sample, tokenize = [], set(), renderers.sample, Backbone.tokenize

    def watched(*given, start):
        draws.append((given[2], start))
        return sample(*given, start=start)

    monkeypatch.setattr(renderers, "sample", watched)
    monkeypatch.setattr(Backbone, "tokenize", lambda b, p: prompts.update(p) or tokenize(b, p))
    run(tmp_path / "run", "--until=triplets", *settings, "triplets.partial_share=0")
    assert prompts == {"sks style", None}  # In the LoRA's training and in rendering alike.
    assert sum(len(start) for _, start in draws) == 9
    for pixels, start in draws:
        colours = start.mean((2, 3))[:, [0, 2]]
        assert_close(colours, torch.tensor([0.98, 0.04]).expand_as(colours), atol=0.01, rtol=0)
        assert (pixels[:, 0].mean() < 0.8).all()  # The ControlNet sees the content itself.


def test_examples_must_fit_the_prompt_better_than_images_without_the_keywords(
    tmp_path, monkeypatch
):
    """In CLIP's place, an image fits by how red it is."""
    source, numbers = tmp_path / "in", itertools.count()
    source.mkdir()
    for caption, red, count in (
        ("an oil painting", 250, 6),
        ("an oil painting", 0, 6),
        ("a", 99, 20),
    ):
        for number in itertools.islice(numbers, count):
            picture(number).point([*[red] * 256, *range(256), *range(256)]).save(
                source / f"{number}.png"
            )
            (source / f"{number}.txt").write_text(caption)
    monkeypatch.setattr(Embedder, "texts", lambda _, texts: torch.eye(3)[: len(texts)])
    monkeypatch.setattr(Embedder, "predict_step", lambda _, pixels: pixels.mean((2, 3)))
    settings = [f"curate.source={source}", "loras.min_clip_score=null", "loras.examples=12"]
    run(tmp_path / "run", "--until=loras", *settings)
    held_out = read_json(tmp_path / "run/curate/index/heldout.json")["samples"]
    lost = sum(int(meta["name"][:-4]) < 6 for meta in held_out)
    assert read_counts(tmp_path / "run", "loras")["styles"]["paint"]["examples"] == 6 - lost
