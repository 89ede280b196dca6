"""`make test-trained`: what the demos' adapters do to images that they have not seen."""

import itertools
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

from scadapter import SCAdapterPipeline
from scadapter.data.imaging.filters import FILTERS
from scadapter.data.imaging.images import find_images
from scadapter.data.imaging.pixels import to_image, to_tensor
from scadapter.data.storage.files import read_json
from scadapter.models.metrics.plain import structure_similarity
from scadapter.pipelines.evaluation.inputs import folders_of_test_split, plan_grid
from scadapter.pipelines.evaluation.scoring import square
from scadapter.pipelines.standins import DEMO
from tests.support.pictures import distance
from tests.support.runs import cli

pytestmark = pytest.mark.trained
RUN = Path(__file__).parents[1] / "runs/demo"
SEEN = set(read_json(DEMO / "trained_on.json"))
PHOTOS = [square(path, 128) for path in find_images(DEMO / "photos") if path.name not in SEEN]
LOOKS = ("warm", "cold", "dark", "faded")


@pytest.fixture(scope="module")
def pipe():
    return SCAdapterPipeline.from_pretrained(RUN / "export")


def styled(photo, look):
    return to_image(FILTERS[look](to_tensor(photo)))


def position(image, start, end):
    """How far along the straight line from `start` (0) to `end` (1) `image` lies."""
    image, start, end = (np.asarray(one, float) for one in (image, start, end))
    return ((image - start) * (end - start)).sum() / np.square(end - start).sum()


def test_most_held_out_transfers_land_on_the_right_look():
    assert read_json(RUN / "evaluate/metrics.json")["right_look"]["value"] > 0.8


def test_unseen_paintings_are_matched_better_than_by_colour_transfer():
    scores = read_json(RUN / "evaluate/metrics.json")
    for name in ("resnet_gm_drop", "found"):
        score = scores[f"artistic/{name}"]
        assert score["value"] > 1.25 * score["colour_transfer"]
    assert scores["artistic/edges"]["value"] > 0.85


@pytest.mark.parametrize("look", LOOKS)
def test_omega_moves_steadily_from_the_content_to_the_references_look(pipe, look):
    contents, reference = PHOTOS[:4], styled(PHOTOS[-1], look)
    sweep = [pipe(contents, reference, omega=omega).images for omega in (0, 0.25, 0.5, 0.75, 1)]
    own_looks = pipe(contents, [[content] for content in contents], omega=0).images
    for content, own, *results in zip(contents, own_looks, *sweep, strict=True):
        assert distance(results[0], own) < 0.01
        assert position(results[1], own, styled(content, look)) > 0
        positions = [position(result, content, styled(content, look)) for result in results]
        assert abs(positions[0]) < 0.15
        assert all(later > earlier - 0.02 for earlier, later in itertools.pairwise(positions))
        assert positions[1] < positions[-1]
        assert positions[-1] > 0.6


@pytest.mark.parametrize("looks", list(itertools.combinations(LOOKS[:3], 2)))
def test_an_even_blend_lies_between_its_references_in_either_order(pipe, looks):
    contents, references = PHOTOS[:4], list(map(styled, PHOTOS[-2:], looks, strict=True))
    blends = (references[0], references[1], references, references[::-1])
    for one, other, blend, swapped in zip(*(pipe(contents, b).images for b in blends), strict=True):
        assert distance(blend, swapped) < 0.01
        assert 0 < position(blend, one, other) < 1
        assert min(distance(blend, one), distance(blend, other)) > 5
        assert max(distance(blend, one), distance(blend, other)) < distance(one, other)


def test_a_mask_keeps_its_pixels_and_a_batch_changes_no_picture(pipe):
    mask, reference = Image.new("L", (128, 128), 255), styled(PHOTOS[-1], "cold")
    ImageDraw.Draw(mask).ellipse((32, 32, 96, 96), 0)
    kept, batch = np.asarray(mask) == 0, pipe(PHOTOS[:3], reference, mask=mask).images
    for content, result in zip(PHOTOS, batch, strict=False):
        assert (np.asarray(result)[kept] == np.asarray(content)[kept]).all()
        assert (
            position(result, content, Image.composite(styled(content, "cold"), content, mask)) > 0.5
        )
        alone = pipe(content, reference, mask=mask).images[0]
        assert np.abs(np.asarray(result, int) - np.asarray(alone)).max() <= 1


def test_real_weights_tell_a_transfer_from_a_copy_and_from_a_double_exposure(tmp_path):
    contents, styles = PHOTOS[:3], list(map(styled, PHOTOS[-4:], LOOKS, strict=True))
    files = {f"content/{n}": image for n, image in enumerate(contents)}
    files |= {f"style/{n}": image for n, image in enumerate(styles)}
    for (row, content), (column, style) in itertools.product(
        enumerate(contents), enumerate(styles)
    ):
        results = {"copy": content, "true": styled(content, LOOKS[column])}
        results["ghost"] = Image.blend(results["true"], style, 0.5)
        files |= {f"{kind}/{row}_stylized_{column}": image for kind, image in results.items()}
    for name, image in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        image.save(tmp_path / f"{name}.png")
    scores = {}
    for kind in results:
        folders = [f"--{role}={tmp_path / role}" for role in ("content", "style")]
        out = tmp_path / f"{kind}.json"
        cli(
            "evaluate",
            *folders,
            f"--stylized={tmp_path / kind}",
            f"--out={out}",
            "--metrics=gm,leak",
            "--size=128",
        )
        scores[kind] = {name: one["value"] for name, one in read_json(out).items()}
    print(scores)
    assert scores["true"]["gm"] < 0.9 * scores["copy"]["gm"]
    assert scores["ghost"]["leak"] > 10 + scores["true"]["leak"]


def test_stydiff_lowers_gm_and_keeps_the_scene_with_no_ghost():
    run = RUN.with_name("stydiff-demo")
    assert read_json(run / "evaluate/metrics.json")["test/gm_drop"]["value"] > 0.27
    grid = plan_grid(folders_of_test_split(run), run / "evaluate/test")
    contents, styles, *rows = (
        torch.stack([to_tensor(square(path, 96)) for path in paths])
        for paths in (grid.contents, grid.styles, *grid.results)
    )
    for number, results in enumerate(rows):
        scenes = [structure_similarity(results, one.expand_as(results)) for one in contents]
        assert (torch.stack(scenes).argmax(0) == number).all()

    def ghost(rows):
        """How much more the results' edges follow their own style's than the next one's."""
        own, other = (
            torch.cat([structure_similarity(results, given) for results in rows]).mean()
            for given in (styles, styles.roll(1, 0))
        )
        return own - other

    doubled = [0.75 * results + 0.25 * styles for results in rows]
    print(f"ghost: {ghost(rows):.3f}; with a quarter of the style laid over: {ghost(doubled):.3f}")
    assert ghost(rows) < 0.05 < ghost(doubled)


def test_stydiffs_strength_moves_steadily_to_the_styles_colours():
    run = RUN.with_name("stydiff-demo")
    pipe = SCAdapterPipeline.from_pretrained(run / "export")
    styles = [square(path, 96) for path in find_images(run / "pairs/test/style")]

    def gap(strength):
        results = pipe(
            PHOTOS[: len(styles)], [[one] for one in styles], style_strength=strength
        ).images
        colours = [[np.asarray(one).mean((0, 1)) for one in images] for images in (results, styles)]
        return np.abs(np.subtract(*colours)).mean()

    gaps = list(map(gap, (0, 0.25, 0.5, 0.75, 1)))
    assert gaps == sorted(gaps, reverse=True)
    assert gaps[-1] < gaps[0] / 2
