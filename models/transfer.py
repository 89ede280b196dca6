"""Style transfer, from prepared pictures to finished ones."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor

from scadapter.configs.schema import Preset
from scadapter.data.pixels import to_image, to_tensor
from scadapter.models.adain import adain, blend, channel_statistics
from scadapter.models.backbone import Backbone
from scadapter.models.controls import Controls
from scadapter.models.detail import keep_detail
from scadapter.models.few_steps import few_step_lora
from scadapter.models.masks import holding
from scadapter.models.pictures import Picture
from scadapter.models.sampling import Draw, sample, seeded
from scadapter.models.steering import Description, ImageEncoder, StyleAdapter, Wish

_WHOLE_PIXELS = 768 * 768  # No picture of up to this area is cut into tiles.


class Row(NamedTuple):
    """One picture to be made."""

    content: Picture | None
    styles: Sequence[Picture]
    generator: torch.Generator
    size: tuple[int, int]  # The result's.
    working_size: tuple[int, int]
    prompt: str = ""
    negative_prompt: str = ""
    mask: Image.Image | None = None


@dataclass(frozen=True)
class Transfer:
    backbone: Backbone
    adapter: StyleAdapter
    encoder: ImageEncoder
    preset: Preset
    controls: Controls
    weights: Sequence[float]
    scheduler: Any = None
    progress: dict[str, Any] = field(default_factory=lambda: {"disable": True})
    options: dict[str, Any] = field(default_factory=dict)

    def steer(self, rows: Sequence[Row], guided: bool) -> dict[str, Any]:
        omega, *strengths = (
            getattr(self.controls, key) for key in ("omega", "content_strength", "style_strength")
        )
        contents = [self._describe(row.content, True, omega < 1) for row in rows]
        styles = [[self._describe(style, False, True) for style in row.styles] for row in rows]
        return self.adapter.steer(Wish(contents, styles, self.weights, omega, *strengths), guided)

    def sample(self, rows: Sequence[Row], steering: dict[str, Any] | None = None) -> Tensor:
        """For rows of one working size. Either all or none of them have a content, or a mask."""
        backbone, preset, options = self.backbone, self.preset, dict(self.options)
        generators = [row.generator for row in rows]
        if not rows[0].content:
            preset = preset.model_copy(update={"start": "noise", "control": "none"})
        with _tiling(backbone.pipe.vae, rows[0].working_size), few_step_lora(backbone, preset.lora):
            if rows[0].mask:
                options["callback_on_step_end"] = self._holding(rows)
            draw = Draw(
                torch.stack([self._first_picture(row) for row in rows]),
                backbone.encode_text([row.prompt for row in rows]),
                generators,
                None if preset.start == "noise" else preset.denoise,
                steering or self.steer(rows, preset.guidance > 1),
                backbone.encode_text([row.negative_prompt or None for row in rows]),
                self.scheduler,
                self.progress,
                options,
            )
            return sample(backbone, preset, draw)

    def finish(self, row: Row, pixels: Tensor) -> Image.Image:
        detailed = self.preset.keep_detail
        full = row.content.full() if row.content and (detailed or row.mask) else None
        if row.content and full and detailed:
            image = keep_detail(full, row.content.pixels, pixels.cpu())
        else:
            image = to_image(pixels).resize(row.size, Image.Resampling.LANCZOS)
        return Image.composite(image, full, row.mask) if full and row.mask else image

    def _describe(self, picture: Picture | None, content: bool, style: bool) -> Description:
        if not picture:
            return {}
        device = self.backbone.device
        described = picture.recall(
            (self.encoder, content, style),
            lambda pixels: self.encoder(pixels.to(device), content, style),
        )
        return {key: value.to(device) for key, value in described.items()}

    def _first_picture(self, row: Row) -> Tensor:
        if not row.content:
            return torch.zeros(3, *row.working_size[::-1])
        if self.preset.start != "adain":
            return row.content.pixels
        return latent_adain(
            self.backbone, row.content, row.styles, self.weights, self.controls.omega
        )

    def _holding(self, rows: Sequence[Row]) -> Any:
        original = torch.cat([_latents(self.backbone, row.content) for row in rows if row.content])
        small = [row.mask.resize(row.working_size).convert("RGB") for row in rows if row.mask]
        masks = torch.stack([to_tensor(mask)[:1] for mask in small])
        # Generators of their own, so that a mask does not change the noise that a seed gives.
        seeds = seeded([row.generator.initial_seed() ^ 1 for row in rows])
        return holding(original, masks, seeds, self.options.get("callback_on_step_end"))


def latent_adain(
    backbone: Backbone,
    content: Picture,
    styles: Sequence[Picture],
    weights: Sequence[float] = (1.0,),
    omega: float = 1.0,
) -> Tensor:
    """The content, with the mean and deviation of the styles' latents: pixels (3, H, W)."""

    def measure(pixels: Tensor) -> Tensor:
        return channel_statistics(backbone.encode(pixels))

    latents = _latents(backbone, content)
    statistics = [style.recall((backbone.pipe.vae, "statistics"), measure) for style in styles]
    shifted = adain(latents, blend(statistics, weights).to(latents), omega)
    return backbone.decode(shifted)[0].clamp(0, 1).cpu()


def _latents(backbone: Backbone, picture: Picture) -> Tensor:
    return picture.recall((backbone.pipe.vae, "latents"), backbone.encode).to(backbone.device)


@contextlib.contextmanager
def _tiling(vae: Any, size: tuple[int, int]) -> Iterator[None]:
    """The VAE's attention takes memory by the square of the area."""
    earlier = vae.use_tiling
    most = max(_WHOLE_PIXELS, 2 * vae.tile_sample_min_size**2)
    vae.use_tiling = earlier or size[0] * size[1] > most
    try:
        yield
    finally:
        vae.use_tiling = earlier
