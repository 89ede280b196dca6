"""StyDiff's networks (Fig. 2): features at four scales, their fusion, and the trained module."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, interpolate, silu

from scadapter.models.diffusion.adapters import ImageEncoder, ImageFeatures
from scadapter.models.diffusion.residuals import ResidualAdapter, skip_channels
from scadapter.models.layers.adain import adain, channel_statistics
from scadapter.models.layers.gram import gram_root, match_gram
from scadapter.models.stydiff.config import StyDiffConfig
from scadapter.models.stydiff.feature_maps import FeatureMaps, Scale

_BLOCKS = 2  # At each of the UNet's resolutions.
_CALIBRATED_SIDE = 64  # Larger maps are thinned out to about this.


class Fusion(NamedTuple):
    measure: Callable[[Tensor], Tensor]  # Its results may be blended.
    apply: Callable[[Tensor, Tensor, float], Tensor]


FUSIONS = {"adain": Fusion(channel_statistics, adain), "gram": Fusion(gram_root, match_gram)}


class MultiScaleEncoder(ImageEncoder):
    """Eq. 4. Of a content it keeps the maps. Of a style it keeps only statistics, and no layout."""

    def __init__(self, features: FeatureMaps, settings: StyDiffConfig) -> None:
        super().__init__()
        self.features, self.settings, self.fusion = features, settings, FUSIONS[settings.fusion]

    def forward(self, pixels: Tensor, content: bool, style: bool) -> ImageFeatures:
        encoded = {"pixels": pixels} if content else {}
        for number, maps in enumerate(self.features(pixels)):
            if content:
                encoded[f"maps{number}"] = maps
            if style:
                encoded[f"statistics{number}"] = self.fusion.measure(maps)
        return encoded


def maps_of(content: ImageFeatures) -> list[Tensor]:
    return [maps for key, maps in content.items() if key.startswith("maps")]


def _convolution(width: int, stride: int) -> nn.Conv2d:
    """Padded with zeros, it could find the border, and would learn to draw a frame there."""
    return nn.Conv2d(width, width, 3, stride, 1, padding_mode="replicate")


class _Stem(nn.Module):
    """Projects one scale's maps onto the latents' grid, a patch for each cell."""

    mean: Tensor
    whitening: Tensor

    def __init__(self, scale: Scale, cell: int, width: int) -> None:
        super().__init__()
        self.patch = max(1, cell // scale.stride)
        self.project = nn.Conv2d(scale.channels, width, self.patch, self.patch)
        self.register_buffer("mean", torch.zeros(scale.channels, 1, 1))
        self.register_buffer("whitening", torch.zeros(scale.channels, scale.channels, 1, 1))

    def calibrate(self, maps: Tensor) -> None:
        """Fix a whitening from sample maps, so that any encoder's come out at one size."""
        step = max(1, maps.shape[-1] // _CALIBRATED_SIDE)
        cells = torch.cat(list(maps[..., ::step, ::step]), 1)[None]
        self.mean.copy_(cells[0].mean((1, 2), keepdim=True))
        self.whitening.copy_(gram_root(cells - self.mean, -0.5, ridge=0.5)[0, ..., None, None])

    def forward(self, maps: Tensor, size: Sequence[int]) -> Tensor:
        fitting = [side * self.patch for side in size]
        if list(maps.shape[-2:]) != fitting:
            maps = interpolate(maps, fitting, mode="bilinear")
        return self.project(conv2d(maps - self.mean, self.whitening))


class _Block(nn.Module):
    """A residual block without normalisation, since the statistics are the style."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.second = _convolution(width, 1), nn.Conv2d(width, width, 1)

    def forward(self, values: Tensor) -> Tensor:
        return values + self.second(silu(self.first(values)))


class _Level(nn.Module):
    def __init__(self, width: int, channels: Sequence[int], halves: bool) -> None:
        super().__init__()
        self.enter = _convolution(width, 2) if halves else nn.Identity()
        self.blocks = nn.Sequential(*(_Block(width) for _ in range(_BLOCKS)))
        self.exits = nn.ModuleList(nn.Conv2d(width, count, 1) for count in channels)
        for weight in self.exits.parameters():  # So training starts from the plain backbone.
            nn.init.zeros_(weight)


class Conditioner(ResidualAdapter):
    """The multi-scale module. It sees no timestep, so it runs once for a picture."""

    def __init__(self, pipe: Any, scales: Sequence[Scale], settings: StyDiffConfig) -> None:
        super().__init__()
        self.cell, self.fusion = pipe.vae_scale_factor, FUSIONS[settings.fusion]
        self.stems = nn.ModuleList(_Stem(scale, self.cell, settings.width) for scale in scales)
        self.levels = nn.ModuleList(
            _Level(settings.width, channels, halves=number > 0)
            for number, channels in enumerate(skip_channels(pipe.unet))
        )

    def calibrate(self, maps: Sequence[Tensor]) -> None:
        stem: Any
        for stem, one in zip(self.stems, maps, strict=True):
            stem.calibrate(one)

    def fuse(
        self, content: ImageFeatures, style: ImageFeatures, omega: float = 1.0
    ) -> list[Tensor]:
        """Eq. 5 at each scale: the condition A(X_s, X_i)."""
        return [
            self.fusion.apply(content[f"maps{number}"], style[f"statistics{number}"], omega)
            for number in range(len(self.stems))
        ]

    def forward(
        self, content: ImageFeatures, style: ImageFeatures, omega: float = 1.0
    ) -> list[Tensor]:
        size = [side // self.cell for side in content["pixels"].shape[-2:]]
        fused = self.fuse(content, style, omega)
        parts = [stem(maps, size) for stem, maps in zip(self.stems, fused, strict=True)]
        values, residuals = sum(parts) / len(parts) ** 0.5, []
        level: Any
        for level in self.levels:
            values = level.blocks(level.enter(values))
            residuals += [layer(values) for layer in level.exits]
        return residuals
