"""Render each picked and held-out image in each style, and score every rendering."""

import contextlib
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from scadapter.configs.schema import ORIGINAL
from scadapter.data.captions import subject
from scadapter.data.filters import FILTERS
from scadapter.data.grouping import in_batches
from scadapter.data.images import to_jpeg
from scadapter.data.pixels import to_image, to_tensor
from scadapter.data.seeds import derive_rng, derive_seed
from scadapter.data.shards import HELD_OUT, RENDERINGS, Meta, Place, Record, bucket_name
from scadapter.data.views import Views
from scadapter.models.backbone import Backbone
from scadapter.models.extractors import Clip
from scadapter.models.metrics.plain import structure_similarity
from scadapter.models.sampling import Draw, sample, seeded
from scadapter.pipelines.running.context import Context
from scadapter.pipelines.stages.loras import read_style, style_prompt
from scadapter.pipelines.stages.picks import read_picks
from scadapter.pipelines.stages.screening import screen
from scadapter.pipelines.trainers import Predictor


class Unit(NamedTuple):
    """One shard: some images in one style."""

    name: str
    group: str
    style: str
    samples: list[tuple[Place, Meta]]


def work(context: Context) -> None:
    shards, renderer = context.shards(), Renderer(context)
    for unit in context.pending(_units(context), lambda u: shards.is_written(u.name), "shards"):
        shards.write(unit.name, renderer.render(unit))


def finish(context: Context) -> dict[str, Any]:
    units = _units(context)
    groups = {g: [unit.name for unit in units if unit.group == g] for g in (RENDERINGS, HELD_OUT)}
    context.shards().write_catalogue(groups, context.buckets)
    return screen(context)


def _units(context: Context) -> list[Unit]:
    source = context.shards("curate")
    groups = {RENDERINGS: read_picks(context), HELD_OUT: list(source.scan([HELD_OUT]))}
    return [
        Unit(f"{group}-{style}-{number:04d}", group, style, samples)
        for group, members in groups.items()
        for style in context.recipe.looks
        for number, samples in enumerate(in_batches(members, context.recipe.triplets.shard_size))
    ]


class Renderer(Predictor):
    """LoRA + img2img + ControlNet, or an image filter."""

    look: str
    direction: Tensor
    scale_lora: Callable[[float], None] | None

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
            self.look, self.scale_lora = unit.style, None
            if unit.style != ORIGINAL:
                lora, self.direction = read_style(context.run, unit.style)
                if lora:
                    self.scale_lora = stack.enter_context(self.backbone.lora(lora, str(lora)))
            batches = in_batches(unit.samples, context.recipe.trainer.batch_size, kind)
            records = [record for batch in self.over(batches, load) for record in batch]
        return sorted(records, key=lambda record: record.meta["key"])

    def predict_step(self, batch: tuple[Tensor, list[Meta]]) -> list[Record]:
        pixels, metas = batch
        results = pixels
        if self.look != ORIGINAL:
            results = self._stylise(pixels, metas)
            shift = self.clip.embed_images(results) - self.clip.embed_images(pixels)
            structures = structure_similarity(pixels, results).tolist()
            gains = (shift.cpu() @ self.direction).tolist()
            metas = [
                meta | {"structure_score": round(structure, 4), "style_score": round(gain, 4)}
                for meta, structure, gain in zip(metas, structures, gains, strict=True)
            ]
        pairs = zip(metas, results, strict=True)
        return [Record(meta, "jpg", to_jpeg(to_image(result))) for meta, result in pairs]

    def _stylise(self, pixels: Tensor, metas: list[Meta]) -> Tensor:
        """A partial strength scales all that carries the style: the LoRA and the prompt."""
        recipe, strength = self.context.recipe, metas[0]["strength"]
        style = recipe.styles[self.look]
        if style.filter:
            filtered = torch.stack([FILTERS[style.filter](image) for image in pixels.cpu()])
            return pixels.lerp(filtered.to(pixels), strength)
        if self.scale_lora:
            self.scale_lora(style.lora_scale * strength)
        captions = [meta["caption"] for meta in metas]
        text = self.backbone.encode_text([style_prompt(style, caption) for caption in captions])
        if strength < 1:
            text = self.backbone.encode_text(captions).towards(text, strength)
        seeds = [derive_seed(recipe.seed, "render", meta["key"]) for meta in metas]
        denoise = recipe.triplets.denoise if style.denoise is None else style.denoise
        draw = Draw(pixels, text, seeded(seeds), denoise)
        return sample(self.backbone, recipe.triplets.sampling, draw)

    def _strength(self, unit: Unit, meta: Meta) -> float:
        settings = self.context.recipe.triplets
        rng = derive_rng(self.context.recipe.seed, "strength", meta["key"], unit.style)
        if (
            unit.group == HELD_OUT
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
