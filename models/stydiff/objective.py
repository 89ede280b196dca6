"""StyDiff's objective (Eq. 6-9). Nothing is drawn here: noise and timesteps are arguments.

Each term takes lists of layers (B, C, side, side), and returns a value for each sample.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from scadapter.data.datasets.pairs import PairBatch
from scadapter.models.diffusion.adapters import ImageFeatures
from scadapter.models.diffusion.backbone import Backbone
from scadapter.models.diffusion.noising import NoisedBatch, denoising_loss, predict_clean
from scadapter.models.diffusion.residuals import as_kwargs
from scadapter.models.layers.adain import adain, channel_statistics
from scadapter.models.stydiff.config import StyDiffConfig
from scadapter.models.stydiff.networks import Conditioner, MultiScaleEncoder, maps_of
from scadapter.models.stydiff.vdvae import Vdvae

Latents = Sequence[Tensor]


def distance(first: Iterable[Tensor], second: Iterable[Tensor]) -> Tensor:
    """The mean squared difference. With the paper's sums, the terms would differ much in size."""
    layers = [(a - b).square().flatten(1).mean(1) for a, b in zip(first, second, strict=True)]
    return torch.stack(layers).mean(0)


def content_loss(output: Latents, content: Latents) -> Tensor:
    """Eq. 6."""
    return distance(content, output)


def style_loss(output: Latents, style: Latents, aligned: bool = False) -> Tensor:
    """Eq. 7, on each channel's mean and deviation. `aligned`, as printed, rewards a copy."""
    if aligned:
        return distance(style, output)
    return distance(map(channel_statistics, style), map(channel_statistics, output))


def element_loss(output: Latents, content: Latents, style: Latents) -> Tensor:
    """Eq. 9, with its AdaIN taken on the latents."""
    return distance(map(adain, content, map(channel_statistics, style), strict=True), output)


def texture_loss(output: Latents, statistics: Latents, gains: Tensor) -> Tensor:
    """Not the paper's: Eq. 7 on the encoder's maps, each brought to a like size by its gain."""
    ours = map(torch.mul, gains, map(channel_statistics, output), strict=True)
    return distance(map(torch.mul, gains, statistics, strict=True), ours)


class StyDiffObjective(NamedTuple):
    """The terms of one batch. It is no `nn.Module`, so no trainer saves the frozen models."""

    backbone: Backbone
    encoder: MultiScaleEncoder
    vdvae: Vdvae
    settings: StyDiffConfig
    gains: Tensor  # They bring each scale of the encoder to a mean square of 1.

    def __call__(
        self,
        adapter: Conditioner,
        batch: PairBatch,
        noised_content: NoisedBatch | None,
        noised_target: NoisedBatch | None,
    ) -> dict[str, Tensor]:
        """Each sample's value of the terms on X_output, and of Eq. 8. None leaves either out."""
        has_texture = self.settings.texture > 0
        content = self._encode(batch.content, True, bool(noised_target))
        style = self._encode(batch.style, has_texture and self.settings.fusion != "adain", True)
        statistics = [key for key in style if key.startswith("statistics")]
        terms: dict[str, Tensor] = {}
        if noised_content:  # X_output is the clean picture that the UNet predicts from it.
            residuals = as_kwargs(adapter(content, style))
            output = self.backbone.decode(predict_clean(self.backbone, noised_content, residuals))
            terms |= self.on_latents(output, batch)
            if has_texture:
                edge = output.shape[-1] // 12  # Or a patterned frame would satisfy the term.
                ours = maps_of(self._encode(output[..., edge:-edge, edge:-edge], True, False))
                theirs = [*map(channel_statistics, maps_of(style))] or [
                    style[k] for k in statistics
                ]
                terms["texture"] = texture_loss(ours, theirs, self.gains)
        if noised_target:  # Eq. 8. If the target were always the content, style would not matter.
            own = {key: batch.of_target(content[key], style[key]) for key in statistics}
            if batch.shuffled is not None:
                own = self._encode(batch.shuffled, False, True)
            residuals = as_kwargs(adapter(self._encode(batch.recoloured, True, False), own))
            terms["diffusion"] = denoising_loss(self.backbone, noised_target, residuals)
        return terms

    def on_latents(self, output: Tensor, batch: PairBatch) -> dict[str, Tensor]:
        """Eq. 6, 7 and 9. Output and content are cropped alike, so Eq. 6 compares like places."""
        corners, layers = batch.draws["corners"], self.settings.layers
        ours = self.vdvae.two_scales(output, corners, layers)
        both = torch.cat([batch.content, batch.style])
        given = self.vdvae.two_scales(both, corners.repeat(2, 1, 1), layers)
        content, style = zip(*(layer.chunk(2) for layer in given), strict=True)
        return {
            "content": content_loss(ours, content),
            "style": style_loss(ours, style, self.settings.style_loss == "aligned"),
            "element": element_loss(ours, content, style),
        }

    def _encode(self, pixels: Tensor, content: bool, style: bool) -> ImageFeatures:
        dtype = self.backbone.dtype
        with torch.autocast(pixels.device.type, torch.bfloat16, dtype == torch.bfloat16):
            return self.encoder(pixels, content, style)


def total_loss(terms: Mapping[str, Tensor], weights: Mapping[str, float]) -> Tensor:
    """L_total. A term that is left out counts as 0."""
    return torch.stack([weights[name] * term for name, term in terms.items()]).sum(0)
