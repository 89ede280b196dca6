"""Gram matrices, and giving feature maps those of a style."""

import torch
from torch import Tensor

_RIDGE = 1e-3  # Of the mean eigenvalue. A small map has fewer cells than channels.
_FLOOR = 1e-10  # For a blank picture.


def gram(maps: Tensor) -> Tensor:
    """The mean product of each two channels: from (B, C, H, W) to (B, C, C)."""
    rows = maps.flatten(2)
    return rows @ rows.mT / rows.shape[-1]


def gram_root(maps: Tensor, power: float = 0.5, ridge: float = _RIDGE) -> Tensor:
    """A power of the Gram matrix. It is computed in fp64, which autocast leaves alone."""
    values, vectors = torch.linalg.eigh(gram(maps.double()))
    values = values.clamp(min=0) + ridge * values.mean(-1, keepdim=True) + _FLOOR
    return (vectors * values[:, None] ** power @ vectors.mT).to(maps.dtype)


def match_gram(maps: Tensor, root: Tensor, omega: float = 1.0) -> Tensor:
    """`maps`, whitened and then coloured so that their Gram matrix is the square of `root`."""
    matched = root @ gram_root(maps, -0.5) @ maps.flatten(2)
    return maps.lerp(matched.unflatten(2, maps.shape[2:]), omega)
