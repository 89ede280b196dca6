"""Render each picked and held-out image in each style, and score every rendering.

Some picks are also rendered as controls, which show what the renderer does without the style.
"""

import contextlib
import itertools
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from scadapter.configs.errors import UserError
from scadapter.configs.registry import find_renderer
from scadapter.configs.triplets import CALIBRATION_IMAGES, ORIGINAL, PALETTE_ONLY_IMAGES
from scadapter.data.datasets.captions import subject
from scadapter.data.grouping import in_batches
from scadapter.data.imaging.images import to_jpeg
from scadapter.data.imaging.pixels import to_image, to_tensor
from scadapter.data.imaging.views import Views
from scadapter.data.seeds import derive_rng, derive_seed
from scadapter.data.storage.files import atomic
from scadapter.data.storage.shards import (
    CONTROLS,
    HELD_OUT,
    PALETTE_ONLY,
    REFERENCES,
    RENDERINGS,
    Meta,
    Record,
    SampleId,
    addition_of,
    bucket_name,
    references_of,
)
from scadapter.models.diffusion.backbone import Backbone
from scadapter.models.diffusion.renderers import PreparedStyle, RenderRequest
from scadapter.models.metrics.plain import structure_similarity
from scadapter.models.scadapter.clip import Clip
from scadapter.models.scadapter.loading import load_clip
from scadapter.pipelines.runtime.context import Context
from scadapter.pipelines.runtime.stage_outputs import read_media, read_style
from scadapter.pipelines.runtime.trainers import Predictor
from scadapter.pipelines.stages.curate.picks import read_picks
from scadapter.pipelines.stages.triplets import ready_made
from scadapter.pipelines.stages.triplets.references import (
    Samples,
    describe_reference,
    reference_pixels,
    with_references,
)
from scadapter.pipelines.stages.triplets.screening import screen, shifts_path

type RenderBatch = tuple[Tensor, list[Meta], Tensor | None]  # Contents, and a teacher's references.


class RenderUnit(NamedTuple):
    """One shard: some images in one style."""

    name: str
    group: str
    style: str
    samples: Samples

    @property
    def reference_shards(self) -> list[str]:
        """A teacher's shard has a second one beside it."""
        return [references_of(self.name)] if "painting" in self.samples[0][1] else []


def work(context: Context) -> None:
    if context.recipe.triplets.source:
        return ready_made.work(context)
    shards, renderer = context.shards(), ShardRenderer(context)

    def is_done(unit: RenderUnit) -> bool:
        keys = sorted(f"{_name(meta)}-{unit.style}" for _, meta in unit.samples)
        return all(shards.holds(name, keys) for name in (unit.name, *unit.reference_shards))

    for unit in context.pending(_units(context), is_done, "shards"):
        records = renderer.render(unit)
        if renderer.shifts:
            with atomic(shifts_path(context.folder, unit.name)) as partial:
                np.save(partial, np.stack([renderer.shifts[one.meta["key"]] for one in records]))
        for name in unit.reference_shards:
            shards.write(name, (renderer.references[one.meta["key"]] for one in records))
        shards.write(unit.name, records)
    return None


def finish(context: Context) -> dict[str, Any]:
    if context.recipe.triplets.source:
        return ready_made.finish(context)
    units, groups = _units(context), (RENDERINGS, HELD_OUT, CONTROLS, PALETTE_ONLY)
    names = {group: [unit.name for unit in units if unit.group == group] for group in groups}
    names[REFERENCES] = [*unit.reference_shards for unit in units]
    context.shards().write_catalogue(names, context.buckets)
    return screen(context)


def _units(context: Context) -> list[RenderUnit]:
    recipe, picks, media = context.recipe, read_picks(context), read_media(context.run)
    measured = [name for name, style in recipe.styles.items() if style.uses_lora]
    measured = measured if recipe.triplets.keep.min_style is None else []
    first = [pick for pick in picks if _addition(pick) == _addition(picks[0])]
    groups = {
        RENDERINGS: (recipe.style_names, picks),
        HELD_OUT: (recipe.style_names, list(context.shards("curate").scan([HELD_OUT]))),
        CONTROLS: (measured, first[:CALIBRATION_IMAGES]),
        PALETTE_ONLY: (measured, first[:PALETTE_ONLY_IMAGES]),
    }

    def samples_of(group: str, name: str) -> Samples:
        members, style = groups[group][1], recipe.styles.get(name)
        if not (style and style.uses_reference):
            return members
        if group == HELD_OUT:  # Their references are held out too.
            return with_references(members, members, 1, recipe.seed)
        samples, seed = [], derive_seed(recipe.seed, name)
        for addition, contents in itertools.groupby(members, _addition):
            known = [pick for pick in picks if _addition(pick) <= addition]
            paintings = [pick for pick in known if media[pick[1]["key"]] == "painting"]
            pool = paintings if len(paintings) > 1 else known
            samples += with_references(list(contents), pool, style.renderings, seed)
        return samples

    size = recipe.triplets.shard_size
    return [
        RenderUnit(f"{group}-{style}-{number:04d}", group, style, samples)
        for group, (styles, _) in groups.items()
        for style in styles
        for number, samples in enumerate(in_batches(samples_of(group, style), size, _addition))
    ]


def _addition(sample: tuple[SampleId, Meta]) -> int:
    """Picks that came later have shards of their own, so the earlier ones stay as they are."""
    return addition_of(sample[0].shard)


class ShardRenderer(Predictor):
    """Renders a shard with its style's renderer, and scores each rendering."""

    unit: RenderUnit
    prepared: PreparedStyle | None
    scale_lora: Callable[[float], None] | None
    shifts: dict[str, np.ndarray]  # By key, how far CLIP moved for each of the unit's renderings.
    references: dict[str, Record]  # By key, what a teacher made each of them after.

    @cached_property
    def backbone(self) -> Backbone:
        return self.context.load_backbone()

    @cached_property
    def clip(self) -> Clip:
        return load_clip(self.context.recipe.models.location("clip"), self.context.dist.device)

    def render(self, unit: RenderUnit) -> list[Record]:
        context, source = self.context, self.context.shards("curate")
        views = Views(context.buckets, context.recipe.seed)

        def kind(one: tuple[SampleId, Meta]) -> tuple[str, float]:
            return bucket_name(one[1], views.buckets), self._strength(unit, one[1])

        def load(samples: list[tuple[SampleId, Meta]]) -> RenderBatch:
            pixels, metas, references = [], [], []
            for sample_id, meta in samples:
                view = views.take(source.read(sample_id).image(), meta, 0)
                pixels.append(to_tensor(view.pixels))
                metas.append(_describe(meta, unit.style, self._strength(unit, meta), view.time_ids))
                if unit.reference_shards:
                    painting = source.read(meta["painting"])
                    metas[-1]["reference"] = painting.meta["key"]
                    share = context.recipe.styles[unit.style].vary_references
                    references.append(
                        reference_pixels(painting, metas[-1]["key"], share, context.recipe)
                    )
            return torch.stack(pixels), metas, torch.stack(references) if references else None

        with contextlib.ExitStack() as stack:
            self.unit, self.prepared, self.scale_lora, self.shifts = unit, None, None, {}
            self.references = {}
            if unit.style != ORIGINAL and context.recipe.styles[unit.style].uses_lora:
                self.prepared = _prepared_style(context, unit)
                if lora := self.prepared.lora:
                    self.scale_lora = stack.enter_context(self.backbone.lora(lora, str(lora)))
            batches = in_batches(unit.samples, context.recipe.trainer.batch_size, kind)
            records = [record for batch in self.over(batches, load) for record in batch]
        return sorted(records, key=lambda record: record.meta["key"])

    def predict_step(self, batch: RenderBatch) -> list[Record]:
        pixels, metas, references = batch
        for meta, reference in zip(metas, () if references is None else references, strict=False):
            described = describe_reference(meta, self.context.recipe.resolution)
            self.references[meta["key"]] = Record(described, "jpg", to_jpeg(to_image(reference)))
        results, scores = pixels, {}
        if self.unit.style != ORIGINAL:
            results = self._stylize(*batch)
            if self.prepared:
                shifts = (self.clip.embed_images(results) - self.clip.embed_images(pixels)).cpu()
                scores["style_score"] = shifts @ self.prepared.direction
                keys = [meta["key"] for meta in metas]
                self.shifts.update(zip(keys, shifts.half().numpy(), strict=True))
            scores["structure_score"] = structure_similarity(pixels, results)
        return [
            Record(
                meta | {name: round(values[row].item(), 4) for name, values in scores.items()},
                "jpg",
                to_jpeg(to_image(results[row])),
            )
            for row, meta in enumerate(metas)
        ]

    def _stylize(self, pixels: Tensor, metas: list[Meta], references: Tensor | None) -> Tensor:
        recipe, strength = self.context.recipe, metas[0]["strength"]
        style = recipe.styles[self.unit.style]
        renderer = find_renderer(style.renderer_name)
        if self.scale_lora:
            self.scale_lora(style.lora_scale * strength)
        seeds = [derive_seed(recipe.seed, "render", meta["key"]) for meta in metas]
        captions, settings = [m["caption"] for m in metas], renderer.settings(**style.options)
        given = pixels.clone(), strength, seeds, captions, settings, style, recipe
        request = RenderRequest(*given, lambda: self.backbone, self.prepared, references)
        results = renderer.render(request)
        if results.shape != pixels.shape or not results.isfinite().all():
            raise UserError(
                f"The renderer {style.renderer_name} must give finite pixels, in the shape that it "
                f"is given: {list(pixels.shape)}. It gave {list(results.shape)}."
            )
        return results.to(pixels)

    def _strength(self, unit: RenderUnit, meta: Meta) -> float:
        settings = self.context.recipe.triplets
        rng = derive_rng(self.context.recipe.seed, "strength", _name(meta), unit.style)
        if (
            unit.group in (HELD_OUT, CONTROLS)
            or unit.style == ORIGINAL
            or rng.random() >= settings.partial_share
        ):
            return 1.0
        return float(rng.choice(settings.partial_strengths))


def _prepared_style(context: Context, unit: RenderUnit) -> PreparedStyle:
    """A control has neither the LoRA nor a prompt that describes the style.

    It keeps a trigger, which means nothing without the LoRA. One kind also keeps the palette.
    """
    prepared = read_style(context, unit.style)
    if unit.group not in (CONTROLS, PALETTE_ONLY):
        return prepared
    prompt = "" if context.recipe.styles[unit.style].prompt else prepared.prompt
    palette = prepared.palette if unit.group == PALETTE_ONLY else None
    return prepared._replace(lora=None, prompt=prompt, palette=palette)


def _name(source: Meta) -> str:
    """A content's key, with a number if a teacher shows it more than once."""
    return f"{source['key']}+{source['number']}" if source.get("number") else source["key"]


def _describe(source: Meta, style: str, strength: float, time_ids: tuple[int, ...]) -> Meta:
    """The caption loses its medium, which is not that of the rendering."""
    *_, top, left, height, width = time_ids
    return {key: value for key, value in source.items() if key not in ("number", "painting")} | {
        "key": f"{_name(source)}-{style}",
        "content": source["key"],
        "style": style,
        "strength": strength,
        "caption": subject(source["caption"]),
        "width": width,
        "height": height,
        "crop": [top, left],
    }
