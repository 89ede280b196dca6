"""Render each picked and held-out image in each style, and score every rendering.

Some picks are also rendered as controls, which show what the renderer does without the style.
"""

import contextlib
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from scadapter.configs.schema import ORIGINAL
from scadapter.data.captions import subject
from scadapter.data.files import atomic
from scadapter.data.filters import FILTERS
from scadapter.data.grouping import in_batches
from scadapter.data.images import to_jpeg
from scadapter.data.pixels import to_image, to_tensor
from scadapter.data.seeds import derive_rng, derive_seed
from scadapter.data.shards import (
    CONTROLS,
    HELD_OUT,
    PALETTE_ONLY,
    RENDERINGS,
    Meta,
    Place,
    Record,
    bucket_name,
)
from scadapter.data.views import Views
from scadapter.models.backbone import Backbone, Text
from scadapter.models.extractors import Clip
from scadapter.models.metrics.plain import structure_similarity
from scadapter.models.palette import towards_palette
from scadapter.models.sampling import Draw, sample, seeded
from scadapter.pipelines.running.context import Context
from scadapter.pipelines.stages.calibration import CALIBRATION_IMAGES, PALETTE_ONLY_IMAGES
from scadapter.pipelines.stages.loras import PreparedStyle, read_style, style_prompt
from scadapter.pipelines.stages.picks import read_picks
from scadapter.pipelines.stages.screening import screen, shifts_path
from scadapter.pipelines.trainers import Predictor


class Unit(NamedTuple):
    """One shard: some images in one style."""

    name: str
    group: str
    style: str
    samples: list[tuple[Place, Meta]]

    @property
    def is_control(self) -> bool:
        return self.group in (CONTROLS, PALETTE_ONLY)


def work(context: Context) -> None:
    shards, renderer = context.shards(), Renderer(context)
    for unit in context.pending(_units(context), lambda u: shards.is_written(u.name), "shards"):
        records = renderer.render(unit)
        if renderer.shifts:
            with atomic(shifts_path(context.folder, unit.name)) as partial:
                np.save(partial, np.stack([renderer.shifts[one.meta["key"]] for one in records]))
        shards.write(unit.name, records)


def finish(context: Context) -> dict[str, Any]:
    units, groups = _units(context), (RENDERINGS, HELD_OUT, CONTROLS, PALETTE_ONLY)
    names = {group: [unit.name for unit in units if unit.group == group] for group in groups}
    context.shards().write_catalogue(names, context.buckets)
    return screen(context)


def _units(context: Context) -> list[Unit]:
    recipe, picks = context.recipe, read_picks(context)
    measured = [name for name, style in recipe.styles.items() if not style.filter]
    measured = measured if recipe.triplets.keep.min_style is None else []
    groups = {
        RENDERINGS: (recipe.looks, picks),
        HELD_OUT: (recipe.looks, list(context.shards("curate").scan([HELD_OUT]))),
        CONTROLS: (measured, picks[:CALIBRATION_IMAGES]),
        PALETTE_ONLY: (measured, picks[:PALETTE_ONLY_IMAGES]),
    }
    return [
        Unit(f"{group}-{style}-{number:04d}", group, style, samples)
        for group, (styles, members) in groups.items()
        for style in styles
        for number, samples in enumerate(in_batches(members, recipe.triplets.shard_size))
    ]


class Renderer(Predictor):
    """LoRA + img2img + ControlNet, or an image filter."""

    unit: Unit
    prepared: PreparedStyle | None  # None where no diffusion is used.
    scale_lora: Callable[[float], None] | None
    shifts: dict[str, np.ndarray]  # By key, how far CLIP moved for each of the unit's renderings.

    @cached_property
    def backbone(self) -> Backbone:
        return self.context.load_backbone()

    @cached_property
    def clip(self) -> Clip:
        return Clip(self.context.recipe.models.location("clip"), self.context.team.device)

    def render(self, unit: Unit) -> list[Record]:
        context, source = self.context, self.context.shards("curate")
        views = Views(context.buckets, context.recipe.seed)

        def kind(one: tuple[Place, Meta]) -> tuple[str, float]:
            return bucket_name(one[1], views.buckets), self._strength(unit, one[1])

        def load(samples: list[tuple[Place, Meta]]) -> tuple[Tensor, list[Meta]]:
            pixels, metas = [], []
            for place, meta in samples:
                view = views.take(source.read(place).image(), meta, 0)
                pixels.append(to_tensor(view.pixels))
                metas.append(_describe(meta, unit.style, self._strength(unit, meta), view.frame))
            return torch.stack(pixels), metas

        with contextlib.ExitStack() as stack:
            self.unit, self.prepared, self.scale_lora, self.shifts = unit, None, None, {}
            if unit.style != ORIGINAL and not context.recipe.styles[unit.style].filter:
                self.prepared = read_style(context, unit.style)
                if (lora := self.prepared.lora) and not unit.is_control:
                    self.scale_lora = stack.enter_context(self.backbone.lora(lora, str(lora)))
            batches = in_batches(unit.samples, context.recipe.trainer.batch_size, kind)
            records = [record for batch in self.over(batches, load) for record in batch]
        return sorted(records, key=lambda record: record.meta["key"])

    def predict_step(self, batch: tuple[Tensor, list[Meta]]) -> list[Record]:
        pixels, metas = batch
        results, scores = pixels, {}
        if self.prepared:
            results = self._diffuse(self.prepared, pixels, metas)
            shifts = (self.clip.embed_images(results) - self.clip.embed_images(pixels)).cpu()
            scores["style_score"] = shifts @ self.prepared.direction
            self.shifts.update(zip([m["key"] for m in metas], shifts.half().numpy(), strict=True))
        elif self.unit.style != ORIGINAL:
            apply = FILTERS[str(self.context.recipe.styles[self.unit.style].filter)]
            filtered = torch.stack([apply(image) for image in pixels.cpu()])
            results = pixels.lerp(filtered.to(pixels), metas[0]["strength"])
        if self.unit.style != ORIGINAL:
            scores["structure_score"] = structure_similarity(pixels, results)
        return [
            Record(
                meta | {name: round(values[row].item(), 4) for name, values in scores.items()},
                "jpg",
                to_jpeg(to_image(results[row])),
            )
            for row, meta in enumerate(metas)
        ]

    def _diffuse(self, prepared: PreparedStyle, pixels: Tensor, metas: list[Meta]) -> Tensor:
        """A partial strength scales all that carries the style: LoRA, prompt and palette.

        Both kinds of control have the rendering's noise, and neither the LoRA nor a prompt that
        describes the style. They keep a trigger, which means nothing without the LoRA.
        """
        recipe, strength = self.context.recipe, metas[0]["strength"]
        style, words = recipe.styles[self.unit.style], recipe.style_words
        if self.scale_lora:
            self.scale_lora(style.lora_scale * strength)

        def encode(prompt: str) -> Text:
            prompts = [style_prompt(prompt, meta["caption"], words) for meta in metas]
            return self.backbone.encode_text(prompts)

        text = encode("" if self.unit.is_control and style.prompt else prepared.prompt)
        if strength < 1:
            text = encode("").towards(text, strength)
        seeds = [derive_seed(recipe.seed, "render", meta["key"]) for meta in metas]
        denoise = recipe.triplets.denoise if style.denoise is None else style.denoise
        # Noise hardly touches a picture's mean colour, so img2img would keep the content's.
        palette = None if self.unit.group == CONTROLS else prepared.palette
        start = None if palette is None else towards_palette(pixels, palette, strength)
        draw = Draw(pixels, text, seeded(seeds), denoise, start=start)
        return sample(self.backbone, recipe.triplets.sampling, draw)

    def _strength(self, unit: Unit, meta: Meta) -> float:
        settings = self.context.recipe.triplets
        rng = derive_rng(self.context.recipe.seed, "strength", meta["key"], unit.style)
        if (
            unit.group in (HELD_OUT, CONTROLS)
            or unit.style == ORIGINAL
            or rng.random() >= settings.partial_share
        ):
            return 1.0
        return float(rng.choice(settings.partial_strengths))


def _describe(source: Meta, style: str, strength: float, frame: tuple[int, ...]) -> Meta:
    """The caption loses its medium, which is not that of the rendering."""
    *_, top, left, height, width = frame
    return source | {
        "key": f"{source['key']}-{style}",
        "content": source["key"],
        "style": style,
        "strength": strength,
        "caption": subject(source["caption"]),
        "width": width,
        "height": height,
        "crop": [top, left],
    }
