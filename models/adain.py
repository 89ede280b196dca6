"""Giving feature maps a style's statistics: by AdaIN (StyDiff's Eq. 5), or by Gram matrices."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

EPSILON = 1e-5
_RIDGE = 1e-3  # Of the mean eigenvalue. A small map has fewer cells than channels.


def channel_statistics(maps: Tensor) -> Tensor:
    """Each channel's mean, and then its deviation: from (B, C, H, W) to (B, 2, C, 1, 1)."""
    mean = maps.mean((-2, -1), keepdim=True)  # On a CPU, var_mean takes several times as long.
    variance = (maps - mean).square().mean((-2, -1), keepdim=True)
    return torch.stack([mean, (variance + EPSILON).sqrt()], 1)


def adain(maps: Tensor, statistics: Tensor, omega: float = 1.0) -> Tensor:
    """`maps`, with their own statistics moved a share `omega` of the way to `statistics`."""
    own = channel_statistics(maps)
    mean, spread = (own + omega * (statistics - own)).unbind(1)
    gain = spread / own[:, 1]
    return torch.addcmul(mean - own[:, 0] * gain, maps, gain)


def blend(statistics: Sequence[Tensor], weights: Sequence[float]) -> Tensor:
    return torch.stack([w * one for w, one in zip(weights, statistics, strict=True)]).sum(0)


def gram(maps: Tensor) -> Tensor:
    """The mean product of each two channels: from (B, C, H, W) to (B, C, C)."""
    rows = maps.flatten(2)
    return rows @ rows.mT / rows.shape[-1]


def gram_root(maps: Tensor, power: float = 0.5) -> Tensor:
    """A power of the Gram matrix. In fp64, since no autocast touches that."""
    values, vectors = torch.linalg.eigh(gram(maps.double()))
    values = values.clamp(min=0) + _RIDGE * values.mean(-1, keepdim=True) + EPSILON**2
    return (vectors * values[:, None] ** power @ vectors.mT).to(maps.dtype)


def match_gram(maps: Tensor, root: Tensor, omega: float = 1.0) -> Tensor:
    """`maps`, whitened and then coloured so that their Gram matrix is the square of `root`."""
    matched = root @ gram_root(maps, -0.5) @ maps.flatten(2)
    return maps.lerp(matched.unflatten(2, maps.shape[2:]), omega)


class Fusion(NamedTuple):
    measure: Callable[[Tensor], Tensor]  # Its results may be blended.
    apply: Callable[[Tensor, Tensor, float], Tensor]


FUSIONS = {"adain": Fusion(channel_statistics, adain), "gram": Fusion(gram_root, match_gram)}
