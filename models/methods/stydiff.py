"""StyDiff's networks (Fig. 2): features at four scales, their fusion, and the trained module."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, silu

from scadapter.configs.documents import validate
from scadapter.configs.errors import UserError
from scadapter.configs.export import ExportConfig
from scadapter.configs.methods import StyDiff
from scadapter.models.adain import EPSILON, FUSIONS, blend
from scadapter.models.feature_maps import FeatureMaps, Scale
from scadapter.models.residuals import ResidualAdapter, as_kwargs, skip_channels
from scadapter.models.steering import Description, ImageEncoder, Wish

_BLOCKS = 2  # At each of the UNet's resolutions.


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


class _Block(nn.Module):
    """It normalises nothing, since the statistics are the style."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.second = nn.Conv2d(width, width, 3, 1, 1), nn.Conv2d(width, width, 1)

    def forward(self, values: Tensor) -> Tensor:
        return values + self.second(silu(self.first(values)))


class _Level(nn.Module):
    def __init__(self, width: int, channels: Sequence[int], halves: bool) -> None:
        super().__init__()
        self.enter = nn.Conv2d(width, width, 3, 2, 1) if halves else nn.Identity()
        self.blocks = nn.Sequential(*(_Block(width) for _ in range(_BLOCKS)))
        self.exits = nn.ModuleList(nn.Conv2d(width, count, 1) for count in channels)
        for weight in self.exits.parameters():  # So training starts from the plain backbone.
            nn.init.zeros_(weight)


class Conditioner(ResidualAdapter):
    """The multi-scale module. It sees no timestep, so it runs once for a picture."""

    gains: Tensor

    def __init__(self, pipe: Any, scales: Sequence[Scale], settings: StyDiff) -> None:
        super().__init__()
        self.cell, self.fusion, width = (
            pipe.vae_scale_factor,
            FUSIONS[settings.fusion],
            settings.width,
        )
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
        """A residual for each of the UNet's skip connections, and last for its middle."""
        size, parts = [side // self.cell for side in content["pixels"].shape[-2:]], []
        for stem, maps in zip(self.stems, self.fuse(content, style, omega), strict=True):
            fitting = [side * stem.stride[0] for side in size]  # type: ignore[index]
            if list(maps.shape[-2:]) != fitting:
                maps = interpolate(maps, fitting, mode="bilinear")
            parts.append(stem(maps))
        values, residuals = (
            sum(gain * part for gain, part in zip(self.gains, parts, strict=True)) / 2,
            [],
        )
        level: Any
        for level in self.levels:
            values = level.blocks(level.enter(values))
            residuals += [layer(values) for layer in level.exits]
        return residuals

    def steer(self, wish: Wish, guided: bool) -> dict[str, Any]:
        """Both halves of a guided batch get the condition, so guidance acts on the prompt."""
        if not all(wish.contents):
            raise UserError("StyDiff needs a content image.")
        rows = []
        for content, styles in zip(wish.contents, wish.styles, strict=True):
            style = {key: blend([one[key] for one in styles], wish.weights) for key in styles[0]}
            rows.append(self(content, style, wish.omega * wish.style_strength))
        columns = zip(*rows, strict=True)
        return as_kwargs([wish.content_strength * torch.cat(one * (1 + guided)) for one in columns])


def build_encoder(config: ExportConfig) -> Encoder:
    return Encoder(config.models.location("encoder"), validate(StyDiff, config.options))


def build_adapter(config: ExportConfig, pipe: Any, encoder: Encoder) -> Conditioner:
    return Conditioner(pipe, encoder.features.scales, validate(StyDiff, config.options))
