"""A small feed-forward teacher, after Ghiasi et al. (arXiv 1705.06830).

One network sums up the reference in a code, which holds no layout and so no object. The code sets
the gains and offsets of a second network, which paints over the content's luminance.
"""

import itertools
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, layer_norm, silu
from torchvision.transforms.v2.functional import rgb_to_grayscale

from scadapter.models.layers.adain import adain, channel_statistics
from scadapter.models.layers.gram import gram

CODE = 64
_HIDDEN, _WIDTH, _NOISE = 128, 72, 4


def _conv(inputs: int, outputs: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, stride, 1)


class _StyledConv(nn.Module):
    """A convolution whose channels then take the means and deviations that the style gives."""

    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        super().__init__()
        self.conv = _conv(inputs, outputs, stride)
        self.statistics = nn.Linear(_HIDDEN, 2 * outputs)

    def forward(self, maps: Tensor, style: Tensor) -> Tensor:
        mean, log_std = self.statistics(style)[..., None, None].chunk(2, 1)
        return silu(adain(self.conv(maps), torch.stack([mean, log_std.exp()], 1)))


class Teacher(nn.Module):
    def __init__(self, padding: Literal["reflect", "zeros"] = "reflect") -> None:
        """It trains faster with zeros for `padding`, which leave a band along a picture's edge."""
        super().__init__()
        widths = (3, 16, 32, 64, 64)
        self.encoder = nn.ModuleList(
            _conv(*pair, stride=2 if number else 1)
            for number, pair in enumerate(itertools.pairwise(widths))
        )
        summed_up = 2 * sum(widths) + 9
        self.code = nn.Sequential(nn.Linear(summed_up, 192), nn.SiLU(), nn.Linear(192, CODE))
        self.style = nn.Sequential(nn.Linear(CODE, _HIDDEN), nn.SiLU())
        self.down = nn.ModuleList(
            [_StyledConv(1, 16), _StyledConv(16, 32, 2), _StyledConv(32, _WIDTH - _NOISE, 2)]
        )
        self.middle = nn.ModuleList(_StyledConv(_WIDTH, _WIDTH) for _ in range(6))
        self.up = nn.ModuleList([_StyledConv(_WIDTH + 32, 32), _StyledConv(32 + 16, 16)])
        self.pixels, self.colour = _conv(16, 3), nn.Linear(_HIDDEN, 3)
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d):
                layer.padding_mode = padding

    def describe(self, references: Tensor) -> Tensor:
        """The code of each reference: from (B, 3, H, W) in [0, 1] to (B, CODE)."""
        maps = references * 4 - 2
        parts = [channel_statistics(maps), gram(maps - maps.mean((2, 3), keepdim=True))]
        for layer in self.encoder:
            maps = silu(layer(maps))
            parts.append(channel_statistics(maps))
        return layer_norm(self.code(torch.cat([part.flatten(1) for part in parts], 1)), [CODE])

    @staticmethod
    def noise_shape(contents: Tensor) -> tuple[int, ...]:
        return len(contents), _NOISE, contents.shape[2] // 4, contents.shape[3] // 4

    def forward(self, contents: Tensor, codes: Tensor, noise: Tensor) -> Tensor:
        """The `contents` in the styles of the `codes`. Flat areas get strokes from the `noise`."""
        style, maps, skips = self.style(codes), rgb_to_grayscale(contents) * 4 - 2, []
        for layer in self.down:
            skips.append(maps := layer(maps, style))
        maps = torch.cat([skips.pop(), noise.to(maps)], 1)
        for first, second in itertools.batched(self.middle, 2, strict=True):
            maps = maps + second(first(maps, style), style)
        for layer in self.up:
            maps = layer(torch.cat([interpolate(maps, scale_factor=2), skips.pop()], 1), style)
        return (self.pixels(maps) + self.colour(style)[..., None, None]).float().sigmoid()
