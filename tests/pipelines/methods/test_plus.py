"""`plus` on tiny models: the teacher's triplets, the descriptor and the ControlNet in training."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from torch.testing import assert_close

from scadapter import SCAdapterPipeline
from scadapter.configs.loading import load_recipe
from scadapter.data.datasets.renderings import Renderings
from scadapter.data.imaging.pixels import to_image, to_tensor
from scadapter.data.seeds import derive_seed
from scadapter.data.storage.files import read_json
from scadapter.data.storage.shards import HELD_OUT, RENDERINGS
from scadapter.models.diffusion.sampling import make_control_images, seeded
from scadapter.models.inference import transfer
from scadapter.models.teachers.renderer import load_teacher
from scadapter.pipelines.estimates import operations
from scadapter.pipelines.runtime.stage_outputs import read_media
from scadapter.pipelines.stages.adapter import build_module
from scadapter.pipelines.standins import PAINTER
from tests.support.pictures import distance, picture
from tests.support.runs import context_of, refused, run, weight_gap

RECIPE = """
extends: [{}, plus]
styles:
  violet: null
  paint: null
  anime: null
  paintings: {{renderings: 2, options: {{steps: 2}}}}
curate: {{picks: {{paintings: 3}}}}
"""
TEACHER = str(PAINTER / "teacher.safetensors")


def plus_run(folder, *settings, base="smoke"):
    (folder / "plus.yaml").write_text(RECIPE.format(base))
    run(folder / "run", *settings, recipe=folder / "plus.yaml")
    return folder / "run"


@pytest.fixture(scope="module")
def plus(tmp_path_factory):
    return plus_run(tmp_path_factory.mktemp("plus"), f"models.teacher={TEACHER}")


def taught(folder, group=RENDERINGS):
    shards = context_of(folder, "triplets").shards()
    table = Renderings(shards, group)
    return shards, table, [row for row in table.rows if row.style == "paintings"]


def test_each_pick_is_shown_after_other_paintings_and_no_held_out_image_after_a_pick(plus):
    media, (shards, _, rows) = read_media(plus), taught(plus)
    assert sorted(row.content for row in rows) == sorted([*media] * 2)
    pairs = {(row.content, shards.read(row.sample_id).meta["reference"]) for row in rows}
    assert len(pairs) == len(rows)
    assert all(media[painting] == "painting" and painting != key for key, painting in pairs)
    _, table, rows = taught(plus, HELD_OUT)
    for row in rows:
        assert shards.read(row.sample_id).meta["reference"] in {*table.contents} - {row.content}


def test_a_triplets_target_is_the_teachers_work_on_its_own_content_and_reference(plus):
    (shards, table, rows), teacher = taught(plus), load_teacher(TEACHER)
    gaps = []
    for row in (row for row in rows if row.strength == 1):
        *images, _ = table.triplet(row, 0)
        content, reference, target = (shards.read(one).image() for one in images)
        pixels, key = to_tensor(content)[None], shards.read(row.sample_id).meta["key"]
        (generator,) = seeded([derive_seed(0, "render", key)])
        noise = torch.randn(teacher.noise_shape(pixels), generator=generator)
        result = teacher(pixels, teacher.describe(to_tensor(reference)[None]), noise)
        gaps.append(distance(to_image(result[0]), target) / distance(content, target))
    assert np.mean(gaps) < 0.2


def test_the_controlnet_sees_the_content_in_both_terms_and_changes_the_loss(plus):
    settings = "adapter.consistency_probability=1", "adapter.rendering_share=1", "encode.views=1"
    module = build_module(context_of(plus, "adapter", *settings))
    shards, table, _ = taught(plus)
    batch = module.load(0, range(4))
    for part in batch.by_term.values():
        originals = [table.get(key[:16], "original").sample_id for key in part.keys]
        pixels = torch.stack([to_tensor(shards.read(one).image()) for one in originals])
        assert_close(part.control, make_control_images(pixels, "canny"))
    plain = batch._replace(consistency=batch.consistency._replace(control=None))
    ours, theirs = (module.sample_losses(module.adapter, one, True) for one in (batch, plain))
    assert (ours["consistency"] != theirs["consistency"]).all()


def test_the_export_describes_a_reference_as_training_did_and_needs_no_teacher(plus):
    module, (shards, _, rows) = build_module(context_of(plus, "adapter")), taught(plus)
    cached = module.encoders.features_of_each([module.batches.styled.read(rows[0].reference, 0)[0]])
    pixels = to_tensor(shards.read(rows[0].reference).image())[None]
    encoded = SCAdapterPipeline.from_pretrained(plus / "export").image_encoder(pixels, False, True)
    descriptor = module.objective.extractors.descriptor(cached)
    assert descriptor.shape == (1, 12 + 128)
    assert_close(encoded["descriptor"], descriptor, atol=0.02 * descriptor.abs().max(), rtol=0)
    assert read_json(plus / "export/config.json")["models"]["teacher"] is None


def test_blends_masks_and_omega_work_with_the_descriptor(plus, monkeypatch):
    pipe, (content, *styles) = (
        SCAdapterPipeline.from_pretrained(plus / "export"),
        map(picture, range(3)),
    )

    def draw(*given, **options):
        return pipe(content, *given, **options).images[0]

    assert (
        distance(draw(styles), draw(styles[::-1])) < 0.01 < distance(draw(styles), draw(styles[0]))
    )
    assert distance(draw(styles, weights=[1, 0]), draw(styles[0])) < 0.01
    assert distance(draw(styles[0], omega=0), draw(styles[1], omega=0)) < 0.01
    assert distance(draw(styles, mask=Image.new("L", content.size)), content) == 0
    assert pipe(style=styles, prompt="a").images[0].size == (32, 32)
    depths, sample = [], transfer.sample
    monkeypatch.setattr(transfer, "sample", lambda *a, **k: depths.append(a[5]) or sample(*a, **k))
    for omega in (0, 0.5, 1):
        draw(styles, omega=omega)
    assert depths == [0, 0.5, 1]


@pytest.mark.parametrize("control", ["canny", "grey"])
def test_the_controlnet_reads_the_content_and_not_the_recoloured_start(plus, control, monkeypatch):
    pipe, given = SCAdapterPipeline.from_pretrained(plus / "export"), []
    monkeypatch.setattr(
        transfer, "sample", lambda *a, **k: given.append((a[2], k["start"])) or a[2]
    )
    content = pipe.prepare(picture(0))
    pipe(content, picture(1), control=control)
    ((seen, start),) = given
    assert torch.equal(seen[0], content.pixels)
    assert not torch.equal(seen, start)


def test_live_features_train_the_same_weights(plus, tmp_path):
    out = shutil.copytree(
        plus, tmp_path / "run", ignore=shutil.ignore_patterns("adapter", "e[xv][pa]*")
    )
    run(out, "--only=adapter", "adapter.features=live", recipe=out / "config.yaml")
    assert weight_gap(out, plus) < 1e-4


def test_a_warm_start_keeps_the_basis_and_refuses_another_descriptor(plus, tmp_path):
    start = f"adapter.init={plus / 'export'}", "adapter.steps=1", "--until=export"
    out = plus_run(tmp_path, *start, "seed=1")
    assert weight_gap(out, plus, "extractor/projectors.safetensors") == 0
    other = "extractor.patch_statistics=4", "--discard-stale"
    assert "patch_statistics=128" in refused(out, *other, recipe=out / "config.yaml")


@pytest.mark.parametrize("settings", [[], ["method=ip-adapter"]])
def test_styleid_teaches_on_sdxl_with_buckets(settings, tmp_path):
    out = plus_run(tmp_path, "adapter.steps=2", *settings, base="smoke-xl")
    shards, table, rows = taught(out)
    content, reference, target = (shards.read(one).image() for one in table.triplet(rows[0], 0)[:3])
    assert (target.size, reference.size) == (content.size, (32, 32))
    assert distance(target, content) > 1
    assert read_json(out / "evaluate/metrics.json")["right_look"]["n"] == 6


def test_styleids_renderings_are_counted_in_the_cost(plus):
    recipe = load_recipe(str(plus / "config.yaml"), ["models.teacher=null"])
    unit = operations.measure_models(recipe)
    each = 3 * 2 * unit.unet + 2 * unit.vae_encode + unit.vae_decode
    assert operations.stage_costs(recipe, unit, 99)["triplets"].operations == (9 + 3) * 2 * each


def test_other_weights_are_no_teacher(smoke, tmp_path):
    given = "styles.any.renderer=teacher", f"models.teacher={smoke}/export/adapter.safetensors"
    assert "is not a teacher network" in refused(tmp_path, *given)
    assert "for renderer=teacher" in refused(tmp_path, "styles.warm.renderings=2")
