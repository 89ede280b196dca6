"""Looks made by image filters: the paper's "other style transfer methods".

Every function maps pixels (3, H, W) in [0, 1] to the same.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torchvision.transforms.v2.functional import gaussian_blur, rgb_to_grayscale

Colour = tuple[float, float, float]


def grade(
    pixels: Tensor,
    tint: Colour = (0.0, 0.0, 0.0),
    saturation: float = 1.0,
    black: float = 0.0,
    white: float = 1.0,
) -> Tensor:
    """Scale the saturation, bend each channel's mid-tones by `tint` stops, then set the range."""
    grey = rgb_to_grayscale(pixels)
    pixels = (grey + saturation * (pixels - grey)).clamp(0, 1)
    gain = 2 ** torch.tensor(tint).view(3, 1, 1)
    pixels = gain * pixels / (1 + (gain - 1) * pixels)
    return black + (white - black) * pixels


def sketch(pixels: Tensor, pressure: float = 2.5) -> Tensor:
    """Pencil lines on white, where the picture is darker than its surroundings."""
    grey = rgb_to_grayscale(pixels) + 0.05
    lines = (grey / gaussian_blur(grey, [13, 13], [2.5, 2.5])).clamp(0, 1) ** pressure
    return lines.expand(3, -1, -1)


FILTERS: dict[str, Callable[[Tensor], Tensor]] = {
    "warm": partial(grade, tint=(1.7, 0.1, -1.9), saturation=0.6),
    "cold": partial(grade, tint=(-1.6, 0.1, 1.9), saturation=0.5),
    "dark": partial(grade, tint=(-1.0, -1.0, -0.8), saturation=0.7, white=0.45),
    "sketch": sketch,
    "violet": partial(grade, tint=(0.9, -1.7, 1.4), saturation=0.4),
    "moss": partial(grade, tint=(-1.4, 0.9, -1.2), saturation=0.3),
    "faded": partial(grade, tint=(0.5, 0.4, 0.3), saturation=0.7, black=0.5),
}
