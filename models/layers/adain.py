"""AdaIN (StyDiff's Eq. 5): giving feature maps a style's means and deviations."""

from collections.abc import Sequence

import torch
from torch import Tensor

EPSILON = 1e-5


def channel_statistics(maps: Tensor) -> Tensor:
    """Each channel's mean, and then its deviation: from (B, C, H, W) to (B, 2, C, 1, 1)."""
    mean = maps.mean((-2, -1), keepdim=True)  # On a CPU, var_mean takes several times as long.
    variance = (maps - mean).square().mean((-2, -1), keepdim=True)
    return torch.stack([mean, (variance + EPSILON).sqrt()], 1)


def adain(maps: Tensor, statistics: Tensor, omega: float = 1.0) -> Tensor:
    """`maps`, with their own statistics moved a share `omega` of the way to `statistics`."""
    own = channel_statistics(maps)
    mean, std = (own + omega * (statistics - own)).unbind(1)
    gain = std.clamp(min=0) / own[:, 1]  # Beyond omega = 1, a channel must not turn over.
    return torch.addcmul(mean - own[:, 0] * gain, maps, gain)


def blend(statistics: Sequence[Tensor], weights: Sequence[float]) -> Tensor:
    return torch.stack([w * one for w, one in zip(weights, statistics, strict=True)]).sum(0)
