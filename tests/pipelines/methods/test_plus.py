"""`plus` on tiny models: the teacher's triplets, the descriptor and the ControlNet in training."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from torch.testing import assert_close

from scadapter import SCAdapterPipeline
from scadapter.configs.loading import change_recipe, load_recipe
from scadapter.configs.sampling import SamplingConfig
from scadapter.data.datasets import controls
from scadapter.data.datasets.renderings import Renderings
from scadapter.data.imaging.pixels import to_image, to_tensor
from scadapter.data.seeds import derive_seed
from scadapter.data.storage.files import read_json
from scadapter.data.storage.shards import HELD_OUT, RENDERINGS
from scadapter.models.diffusion.sampling import make_control_images, sample, seeded
from scadapter.models.inference import transfer
from scadapter.models.inference.input_images import InputImage
from scadapter.models.inference.requests import Request
from scadapter.models.layers.palette import mean_palette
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
        assert_close(part.control.float().expand_as(pixels), make_control_images(pixels, "canny"))
    plain = batch._replace(consistency=batch.consistency._replace(control=None))
    ours, theirs = (module.sample_losses(module.adapter, one, True) for one in (batch, plain))
    assert (ours["consistency"] != theirs["consistency"]).all()


def test_cached_edges_are_those_of_each_view_and_need_no_picture(plus):
    dataset = build_module(context_of(plus, "adapter")).batches
    reader, views = dataset.control, range(dataset.styled.views.count)
    originals = [row.sample_id for row in dataset.renderings.rows if row.style == "original"]
    cached, found = (
        torch.stack([one.of_original(sample, view) for sample in originals for view in views])
        for one in (reader._replace(styled=None), reader._replace(cache=None))
    )
    assert len(views) > 1 and cached.any()
    assert torch.equal(cached, found)


def test_a_cache_without_edges_gives_the_same_control_images(plus, monkeypatch):
    module = build_module(context_of(plus, "adapter"))
    expected = module.load(0, range(4)).vanilla.control
    monkeypatch.setattr(controls, "EDGES", "absent")
    assert torch.equal(module.load(0, range(4)).vanilla.control, expected)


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
        transfer, "sample", lambda *a, **k: given.append((a[2], k["start_latents"])) or a[2]
    )
    content = pipe.prepare(picture(0))
    pipe(content, picture(1), control=control)
    ((seen, start),) = given
    assert torch.equal(seen[0], content.pixels)
    reference = pipe.backbone.encode(pipe.prepare(picture(1)).pixels[None])
    assert_close(start.mean((2, 3)), reference.mean((2, 3)))


def test_the_start_is_its_latents_with_each_pictures_own_noise(plus):
    backbone, seen = SCAdapterPipeline.from_pretrained(plus / "export").backbone, []
    backbone.unet.register_forward_pre_hook(lambda _, given: seen.append(given[:2]))
    settings, latents = SamplingConfig(steps=4, guidance=1), torch.rand(2, 4, 8, 8)
    given = torch.zeros(2, 3, 32, 32), backbone.encode_text(["", ""]), seeded([1, 2])
    sample(backbone, settings, *given, 0.5, start_latents=latents)
    noise = torch.cat([torch.randn(1, 4, 8, 8, generator=one) for one in seeded([1, 2])])
    assert len(seen) == 2
    assert_close(seen[0][0], backbone.noise_schedule.add_noise(latents, noise, seen[0][1]))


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
    recipe = load_recipe(
        str(plus / "config.yaml"),
        ["models.teacher=null", "triplets.partial_share=0", "trainer.batch_size=1"],
    )
    unit = operations.measure_models(recipe)
    each = 3 * 2 * unit.unet + 2 * unit.vae_encode + unit.vae_decode
    assert operations.stage_costs(recipe, unit, 99)["triplets"].operations == (9 + 3) * 2 * each
    # In large batches, the two renderings of a content share its inversion.
    shared = change_recipe(recipe, {"trainer": {"batch_size": 10**9}}, plus)
    each -= (2 * unit.unet + unit.vae_encode) / 2
    assert operations.stage_costs(shared, unit, 99)["triplets"].operations == pytest.approx(
        (9 + 3) * 2 * each
    )


def test_the_plus_recipes_cost_under_a_quarter_of_the_papers_plain_way():
    def total(name, plain):
        recipe = load_recipe(name)
        costs = operations.stage_costs(recipe, operations.measure_models(recipe), 10**6, plain)
        return sum(cost.operations for cost in costs.values())

    for name in ("sd15", "sdxl"):
        assert 0.2 < total(f"{name}-plus", False) / total(name, True) < 0.25


def test_other_weights_are_no_teacher(smoke, tmp_path):
    given = "styles.any.renderer=teacher", f"models.teacher={smoke}/export/adapter.safetensors"
    assert "is not a teacher network" in refused(tmp_path, *given)
    assert "for renderer=teacher" in refused(tmp_path, "styles.warm.renderings=2")


def test_the_teacher_gets_its_share_of_both_terms_and_most_steps_are_crops(plus):
    def steps(*settings):
        given = "adapter.steps=1000", "adapter.consistency_probability=1", *settings
        schedule = build_module(context_of(plus, "adapter", *given)).schedule
        return [schedule.samples(step, range(1)) for step in range(1000)]

    taken = steps()
    assert sum(bool(one.vanilla[0].reference) for one in taken) == 700
    assert sum(bool(one.consistency[0].reference) for one in taken) == 700
    assert 930 < sum(bool(one.crop) for one in taken) < 970
    assert not any(one.vanilla[0].reference for one in steps("adapter.teacher_share=0"))


def test_no_gradient_goes_below_the_up_blocks(plus):
    module, needs = build_module(context_of(plus, "adapter")), []
    unet = module.backbone.unet
    for block in (unet.mid_block, unet.up_blocks[-1]):
        block.register_forward_hook(lambda *given: needs.append(given[-1].requires_grad))
    module.training_step(module.load(0, range(2))._replace(consistency=None))
    assert needs == [False, True]


def test_it_trains_the_same_weights_without_the_sources_cache(plus, tmp_path):
    settings = f"models.teacher={TEACHER}", "encode.training_set=false", "--until=adapter"
    out = plus_run(tmp_path, *settings)
    assert not list(out.glob("encode/train-*"))
    assert weight_gap(out, plus) == 0
    assert "training_set=true" in refused(out, "adapter.rendering_share=0.5", recipe=out)


def test_a_result_moves_to_the_palette_of_its_references_within_the_mask(plus, monkeypatch):
    monkeypatch.setattr(transfer, "sample", lambda _, __, pixels, *a, **k: pixels)
    pipe, content = SCAdapterPipeline.from_pretrained(plus / "export"), picture(0).resize((32, 32))
    colours = np.array([[200, 40, 40], [40, 40, 200]])
    red, blue = (Image.new("RGB", (32, 32), tuple(colour)) for colour in colours.tolist())
    left = Image.new("L", (32, 32))
    left.paste(255, (0, 0, 16, 32))
    own = np.asarray(content, float)

    def draw(*styles, **options):
        return np.asarray(pipe(content, list(styles), **options).images[0], float)

    for result, colour, share in (
        (draw(red), colours[0], 0.5),
        (draw(red, omega=0.5), colours[0], 0.25),
        (draw(red, style_strength=0), colours[0], 0),
        (draw(red, style_strength=3), colours[0], 0.5),
        (draw(red, blue, weights=[3, 1]), [0.75, 0.25] @ colours, 0.5),
    ):
        assert np.abs(result - own - share * (colour - own)).max() <= 1
    masked = draw(red, mask=left)
    assert np.abs(masked - draw(red))[:, :16].max() <= 1
    assert (masked == own)[:, 16:].all()


def test_what_a_mask_keeps_does_not_count_towards_the_palette():
    noise = torch.rand(2, 3, 16, 16, generator=seeded([0])[0])
    mask = to_image(torch.arange(16).ge(8).float().expand(3, 16, 16)).convert("L")
    style = InputImage(to_image(0.4 + 0.2 * noise[0]), 16)
    request = Request(None, [style], None, (16, 16), (16, 16), mask=mask)
    pixels = torch.cat([torch.zeros(3, 16, 8), noise[1, ..., 8:]], 2)
    inside = transfer.match_palette(request, pixels, [1], 1)[..., 8:]
    assert_close(mean_palette([inside]), mean_palette([style.pixels]), atol=1e-3, rtol=0)
