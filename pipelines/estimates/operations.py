"""What a recipe will cost in disk and in operations, counted from its models' configs."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.utils.flop_counter import FlopCounterMode

from scadapter.configs.recipe import Recipe
from scadapter.configs.registry import find_method
from scadapter.configs.sampling import SamplingConfig
from scadapter.configs.triplets import CALIBRATION_IMAGES, PALETTE_ONLY_IMAGES, StyleConfig
from scadapter.models.diffusion.caching import unet_blocks
from scadapter.models.diffusion.costs import UnitCosts
from scadapter.models.diffusion.weightless import build_unet, build_vae
from scadapter.models.scadapter.loading import build_vision_tower, clip_architecture
from scadapter.models.teachers.renderer import TeacherConfig

ASSUMED_RATE = 150e12  # A GPU's operations a second, for turning a count into hours.
PLAIN_STEPS, PLAIN_EPOCHS = 50, 10
PLAIN_SAMPLING = {"steps": PLAIN_STEPS, "cache_interval": 1}
_JPEG_BYTES_PER_PIXEL = 0.55  # Photos at quality 95, without chroma subsampling.
_TYPICAL_ASPECT = 1.4
_RECORD_BYTES = 8000  # A sample's metadata, tar headers and index entry.
_PATCH_BYTES = 6 * 2  # For each of CLIP's channels.


class Cost(NamedTuple):
    operations: float
    disk: float


def measure_models(recipe: Recipe) -> UnitCosts:
    """Count each model's operations on the meta device, which needs no weights."""
    models, side = recipe.models, recipe.resolution
    with torch.device("meta"):
        unet, vae = build_unet(models), build_vae(models)
        pixels = torch.zeros(1, 3, side, side)
        latents = vae.encode(pixels).latent_dist.mean
        text = torch.zeros(1, 77, unet.config.cross_attention_dim)
        added = None
        if unet.config.addition_embed_type:
            pooled = (
                unet.add_embedding.linear_1.in_features - 6 * unet.config.addition_time_embed_dim
            )
            added = {"text_embeds": torch.zeros(1, pooled), "time_ids": torch.zeros(1, 6)}
        with torch.no_grad(), FlopCounterMode(display=False) as counter:
            unet(latents, torch.zeros(1), text, added_cond_kwargs=added)
        whole, counts = counter.get_total_flops(), counter.get_flop_counts()
        corner = latents[..., : (latents.shape[-2] + 1) // 2, : (latents.shape[-1] + 1) // 2]
        diffusion = (
            whole,
            _count(lambda: vae.encode(pixels)),
            _count(lambda: vae.decode(latents)),
            {n: sum(counts[f"{type(unet).__name__}.{n}"].values()) for n in unet_blocks(unet)},
            _count(lambda: unet(corner, torch.zeros(1), text, added_cond_kwargs=added)) / whole,
            unet,
        )
        if recipe.data != "triplets":
            return UnitCosts(*diffusion)
        embedding, vision = clip_architecture(models.location("clip"))
        visual = build_vision_tower(models.location("clip"))
        return UnitCosts(
            *diffusion,
            _count(lambda: visual(torch.zeros(1, 3, *visual.image_size))),
            embedding,
            2 * 2 * latents.numel()
            + (2 * 4 + _PATCH_BYTES * bool(recipe.extractor.patch_statistics))
            * vision.get("width", embedding),
        )


def _count(compute: Callable[[], object]) -> float:
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        compute()
    return counter.get_total_flops()


def sampling_cost(
    unit: UnitCosts, sampling: SamplingConfig, denoise: float = 1.0, same_halves: bool = False
) -> float:
    """The operations for one picture. With `same_halves`, the ControlNet runs on one branch."""
    steps, branches = int(denoise * sampling.steps), 1 + (sampling.guidance > 1)
    whole = sum(sampling.is_whole(step, steps) for step in range(steps))
    control = unit.controlnet * (sampling.control != "none") * (1 if same_halves else branches)
    reusing = (steps - whole) * unit.shallow * branches
    return whole * (unit.unet * branches + control) + reusing + unit.vae_decode


def recipe_costs(
    recipe: Recipe, unit: UnitCosts, images: dict[str, int], ready_made: int = 0
) -> dict[str, Cost]:
    """Each stage's cost. `images` has the count of each source, by the stage that reads it."""
    if recipe.data == "pairs":
        return pair_costs(recipe, unit, images)
    return stage_costs(recipe, unit, images["curate"], ready_made=ready_made)


def stage_costs(
    recipe: Recipe, unit: UnitCosts, images: int, plain: bool = False, ready_made: int = 0
) -> dict[str, Cost]:
    """Each stage's cost for a method that trains on triplets, from a source of `images` images.

    The `plain` way has no cache and no crops. It renders in 50 whole steps, and trains the
    projector by 10 live epochs.
    """
    if plain:
        uncropped = recipe.adapter.model_copy(update={"crop_probability": 0})
        recipe = recipe.model_copy(update={"adapter": uncropped})
    picks, settings = recipe.curate.picks, recipe.adapter
    contents = min(images, picks.photos + picks.paintings) + recipe.curate.held_out
    styles, renderings = recipe.styles.values(), contents * len(recipe.style_names)
    teachers = [style for style in styles if style.uses_reference]
    # Each of these is stored with its reference.
    renderings += contents * sum(2 * style.renderings - 1 for style in teachers)
    renderings = 3 * ready_made or renderings
    taught = sum(style.renderings * _teaching_cost(recipe, style, unit) for style in teachers)
    picture = _picture_bytes(recipe)
    trained = sum(bool(style.examples or style.keywords or style.imitate) for style in styles)
    controls = min(contents, CALIBRATION_IMAGES) + min(contents, PALETTE_ONLY_IMAGES)
    controls *= recipe.triplets.keep.min_style is None
    steps = recipe.triplets.sampling.model_copy(update=PLAIN_SAMPLING if plain else {})
    rendering = sum(
        sampling_cost(unit, steps, style.denoise or recipe.triplets.denoise) + unit.encoding
        for style in styles
        if style.uses_lora
    )
    cached = (renderings + images * recipe.encode.training_set) * recipe.encode.views * (not plain)
    encoded = (plain or settings.features == "live") * (1 + settings.consistency_probability)
    results = min(recipe.evaluate.contents, recipe.curate.held_out) * len(recipe.style_names)
    preset = recipe.evaluation_preset
    return {
        "curate": Cost(contents * unit.clip * picks.zero_shot, images * picture * _TYPICAL_ASPECT),
        "loras": Cost(trained * recipe.loras.steps * recipe.loras.batch_size * unit.training, 0),
        "triplets": Cost(
            (contents + controls) * rendering + contents * taught, renderings * picture
        ),
        "encode": Cost(cached * unit.encoding, cached * (unit.cached_view_bytes + _RECORD_BYTES)),
        "extractor": Cost(plain * renderings * unit.clip * (1 + PLAIN_EPOCHS), 0),
        **_training_costs(recipe, unit, encoded * unit.encoding, 0),
        "evaluate": Cost(
            results * sampling_cost(unit, preset, same_halves=unit.has_same_halves and not plain),
            results * 3 * picture,
        ),
    }


def _teaching_cost(recipe: Recipe, style: StyleConfig, unit: UnitCosts) -> float:
    """StyleID inverts a reference and samples once. A teacher network is too small to count.

    It inverts the content once for its renderings in a batch. A partial one is in another batch.
    """
    if recipe.models.teacher or style.renderer != "teacher":
        return 0
    steps = TeacherConfig(**style.options).steps
    partial, batch = recipe.triplets.partial_share, recipe.trainer.batch_size
    # Of the renderings at full strength, the share that are their content's first.
    first = 1 / max(1, style.renderings * (1 - partial))
    inversions = 1 + partial + (1 - partial) * (first + (1 - first) / batch)
    return inversions * (steps * unit.unet + unit.vae_encode) + steps * unit.unet + unit.vae_decode


def pair_costs(recipe: Recipe, unit: UnitCosts, images: dict[str, int]) -> dict[str, Cost]:
    """Each stage's cost for a method that trains on pairs. `images` has each source's count."""
    pairs, picture = recipe.pairs, _picture_bytes(recipe)
    results, preset = pairs.test_contents * pairs.test_styles, recipe.evaluation_preset
    denoise = 1.0 if preset.start == "noise" else preset.denoise
    return {stage: Cost(0, n * picture * _TYPICAL_ASPECT) for stage, n in images.items()} | {
        **_training_costs(recipe, unit, 0, pairs.validation),
        "evaluate": Cost(results * sampling_cost(unit, preset, denoise), results * 3 * picture),
    }


def _training_costs(
    recipe: Recipe, unit: UnitCosts, encoding: float, validated: int
) -> dict[str, Cost]:
    """The costs of `adapter` and `export`, with `encoding` more operations for each sample."""
    settings, one = recipe.adapter, find_method(recipe.method).cost(recipe, unit)
    operations = settings.steps * settings.global_batch_size * (one.training + encoding)
    operations += math.ceil(settings.steps / settings.validate_every) * validated * one.validation
    copies, size = (
        (settings.keep_checkpoints + 1) * (4 if settings.ema_decay else 3) + 1,
        4 * one.parameters,
    )
    return {"adapter": Cost(operations, size * copies), "export": Cost(0, size)}


def _picture_bytes(recipe: Recipe) -> float:
    return _JPEG_BYTES_PER_PIXEL * recipe.resolution**2 + _RECORD_BYTES


def share_of_plain(recipe: Recipe, unit: UnitCosts, images: int) -> float:
    """The whole recipe's operations, cache included, over those of the plain way."""
    ours, plain = (
        sum(cost.operations for cost in stage_costs(recipe, unit, images, plain).values())
        for plain in (False, True)
    )
    return ours / plain
