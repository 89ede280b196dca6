"""A style's palette, and moving a picture's colours towards it.

A palette is (3, 4): the square root of the covariance of RGB, and beside it the mean colour.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from scadapter.models.layers.gram import gram_root

_RIDGE = 0.01  # Or the faint colour noise of a grey picture would be raised to full colour.


def mean_palette(images: Iterable[Tensor]) -> Tensor:
    """The mean of the palettes of `images`, each (3, H, W) in [0, 1]."""
    palettes = []
    for pixels in images:
        mean = pixels.mean((1, 2), keepdim=True)
        palettes.append(torch.cat([gram_root((pixels - mean)[None], ridge=0)[0], mean[..., 0]], 1))
    return torch.stack(palettes).mean(0)


def towards_palette(
    pixels: Tensor, palette: Tensor, strength: float, ridge: float = _RIDGE
) -> Tensor:
    """`pixels` (B, 3, H, W), with their colours moved a share `strength` of the way."""
    root, mean = palette.to(pixels).split([3, 1], 1)
    centred = pixels - pixels.mean((2, 3), keepdim=True)
    moved = root @ gram_root(centred, -0.5, ridge) @ centred.flatten(2) + mean
    return pixels.lerp(moved.view(pixels.shape).clamp(0, 1), strength)
