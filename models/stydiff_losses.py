"""StyDiff's terms on a VDVAE's latents. Its diffusion term (Eq. 8) is `losses.denoising_loss`.

Each argument is a list of layers (B, C, side, side), and each result has a value for each sample.
"""

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from scadapter.models.adain import adain, channel_statistics

Latents = Sequence[Tensor]


def distance(first: Iterable[Tensor], second: Iterable[Tensor]) -> Tensor:
    """Means in the place of the paper's sums, so that terms of equal weight are of like size."""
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


def texture_loss(output: Latents, style: Latents, gains: Tensor) -> Tensor:
    """Not the paper's: Eq. 7 on the encoder's maps, each brought to a like size by its gain."""
    ours, theirs = (
        [gain * channel_statistics(maps) for gain, maps in zip(gains, layers, strict=True)]
        for layers in (output, style)
    )
    return distance(theirs, ours)


def total_loss(terms: Mapping[str, Tensor], weights: Mapping[str, float]) -> Tensor:
    """L_total. A term that is left out counts as 0."""
    return torch.stack([weights[name] * term for name, term in terms.items()]).sum(0)
