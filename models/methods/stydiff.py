"""StyDiff's networks (Fig. 2): features at four scales, their fusion, and the trained module."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, silu

from scadapter.configs.documents import validate
from scadapter.configs.export import ExportConfig
from scadapter.configs.schema import StyDiff
from scadapter.models.adain import EPSILON, adain, channel_statistics
from scadapter.models.feature_maps import FeatureMaps, Scale
from scadapter.models.gram import gram_root, match_gram
from scadapter.models.residuals import ResidualAdapter, skip_channels
from scadapter.models.steering import Description, ImageEncoder

_BLOCKS = 2  # At each of the UNet's resolutions.


class Fusion(NamedTuple):
    measure: Callable[[Tensor], Tensor]  # Its results may be blended.
    apply: Callable[[Tensor, Tensor, float], Tensor]


FUSIONS = {"adain": Fusion(channel_statistics, adain), "gram": Fusion(gram_root, match_gram)}


class Encoder(ImageEncoder):
    """A content is kept as its maps (Eq. 4). Of a style, only statistics are, and no layout."""

    def __init__(self, location: str, settings: StyDiff) -> None:
        super().__init__()
        self.features, self.fusion = FeatureMaps(location), FUSIONS[settings.fusion]

    def forward(self, pixels: Tensor, content: bool, style: bool) -> Description:
        described = {"pixels": pixels} if content else {}
        for number, maps in enumerate(self.features(pixels)):
            if content:
                described[f"maps{number}"] = maps
            if style:
                described[f"statistics{number}"] = self.fusion.measure(maps)
        return described


def maps_of(content: Description) -> list[Tensor]:
    return [maps for key, maps in content.items() if key.startswith("maps")]


def _convolution(width: int, stride: int) -> nn.Conv2d:
    """Padded with zeros, it could find the border, and would learn to draw a frame there."""
    return nn.Conv2d(width, width, 3, stride, 1, padding_mode="replicate")


class _Block(nn.Module):
    """It normalises nothing, since the statistics are the style."""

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

    gains: Tensor

    def __init__(self, pipe: Any, scales: Sequence[Scale], settings: StyDiff) -> None:
        super().__init__()
        self.cell, self.fusion = pipe.vae_scale_factor, FUSIONS[settings.fusion]
        width = settings.width
        # Each takes in all that a map has for one cell of the latents.
        patches = [max(1, self.cell // scale.stride) for scale in scales]
        self.stems = nn.ModuleList(
            nn.Conv2d(scale.channels, width, patch, patch)
            for scale, patch in zip(scales, patches, strict=True)
        )
        self.register_buffer("gains", torch.ones(len(scales)))
        self.levels = nn.ModuleList(
            _Level(width, channels, halves=number > 0)
            for number, channels in enumerate(skip_channels(pipe.unet))
        )

    def calibrate(self, maps: Sequence[Tensor]) -> None:
        """Bring each scale to a mean square of 1. Encoders' values differ a hundredfold in size."""
        self.gains.copy_(torch.stack([(one.square().mean() + EPSILON).rsqrt() for one in maps]))

    def fuse(self, content: Description, style: Description, omega: float = 1.0) -> list[Tensor]:
        """Eq. 5 at each scale: the condition A(X_s, X_i)."""
        return [
            self.fusion.apply(content[f"maps{number}"], style[f"statistics{number}"], omega)
            for number in range(len(self.stems))
        ]

    def forward(self, content: Description, style: Description, omega: float = 1.0) -> list[Tensor]:
        size, parts = [side // self.cell for side in content["pixels"].shape[-2:]], []
        fused = self.fuse(content, style, omega)
        for stem, gain, maps in zip(self.stems, self.gains, fused, strict=True):
            fitting = [side * stem.stride[0] for side in size]  # type: ignore[index]
            if list(maps.shape[-2:]) != fitting:
                maps = interpolate(maps, fitting, mode="bilinear")
            parts.append(gain * stem(maps))
        values, residuals = sum(parts) / len(parts) ** 0.5, []
        level: Any
        for level in self.levels:
            values = level.blocks(level.enter(values))
            residuals += [layer(values) for layer in level.exits]
        return residuals


def build_encoder(config: ExportConfig) -> Encoder:
    return Encoder(config.models.location("encoder"), validate(StyDiff, config.options))


def build_adapter(config: ExportConfig, pipe: Any, encoder: Encoder) -> Conditioner:
    return Conditioner(pipe, encoder.features.scales, validate(StyDiff, config.options))
