"""Styles made by image filters: the paper's "other style transfer methods".

Every function maps pixels (3, H, W) in [0, 1] to the same.
"""

import itertools
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, pad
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


def paint(pixels: Tensor, reach: int = 2) -> Tensor:
    """Flat dabs with hard edges: each pixel takes the mean of the calmest square beside it."""
    height, width = pixels.shape[-2:]
    padded = pad(pixels, [reach] * 4, mode="replicate")
    mean, square = (avg_pool2d(part, reach + 1, 1) for part in (padded, padded**2))
    both = torch.cat([mean, (square - mean**2).sum(0, keepdim=True)])
    starts = itertools.product((0, reach), repeat=2)
    corners = torch.stack([both[:, y : y + height, x : x + width] for y, x in starts])
    return corners[:, :3].take_along_dim(corners[:, 3:].argmin(0, keepdim=True), 0)[0]


def comic(pixels: Tensor) -> Tensor:
    return grade(paint(pixels), (0.8, 0.8, 0.6), saturation=1.5) * sketch(pixels, 1.5)


def haze(pixels: Tensor) -> Tensor:
    blurred = gaussian_blur(pixels, [7, 7], [1.2, 1.2])
    return grade(blurred, (-0.2, 0.1, 0.4), saturation=0.4, black=0.35, white=0.8)


def vivid(pixels: Tensor) -> Tensor:
    sharp = pixels + 1.5 * (pixels - gaussian_blur(pixels, [7, 7], [1.5, 1.5]))
    return grade((1.3 * sharp - 0.15).clamp(0, 1), saturation=1.8)


def recolour(pixels: Tensor, rng: np.random.Generator) -> Tensor:
    """Another style with the same strokes. Half have other hues, and half other tones."""
    if rng.integers(2):
        pixels = pixels[rng.permutation(3).tolist()]
    if rng.integers(2):
        contrast, light = rng.uniform((0.6, -0.2), (1.6, 0.2)).tolist()
        pixels = (pixels.mean().lerp(pixels, contrast) + light).clamp(0, 1)
    return pixels


def restyle(pixels: Tensor, rng: np.random.Generator) -> Tensor:
    """The same scene in other colours and tones, and softer or sharper."""
    detail = pixels - gaussian_blur(pixels, [7, 7], [1.2, 1.2])
    pixels = (pixels + rng.uniform(-0.8, 1) * detail).clamp(0, 1)[rng.permutation(3).tolist()]
    red, green, blue = (rng.uniform(-1, 1) + rng.uniform(-1, 1, 3)).tolist()
    saturation, black, white = rng.uniform((0, 0, 0.6), (1.5, 0.3, 1)).tolist()
    return grade(pixels, (red, green, blue), saturation, black, white)


FILTERS: dict[str, Callable[[Tensor], Tensor]] = {
    "warm": partial(grade, tint=(1.7, 0.1, -1.9), saturation=0.6),
    "cold": partial(grade, tint=(-1.6, 0.1, 1.9), saturation=0.5),
    "dark": partial(grade, tint=(-1.0, -1.0, -0.8), saturation=0.7, white=0.45),
    "sketch": sketch,
    "violet": partial(grade, tint=(0.9, -1.7, 1.4), saturation=0.4),
    "moss": partial(grade, tint=(-1.4, 0.9, -1.2), saturation=0.3),
    "faded": partial(grade, tint=(0.5, 0.4, 0.3), saturation=0.7, black=0.5),
    "mono": partial(grade, saturation=0.0),
    "sepia": partial(grade, tint=(0.7, 0.1, -0.8), saturation=0.0, black=0.15, white=0.85),
    "paint": paint,
    "varnish": lambda pixels: grade(paint(pixels), (-0.3, -1.0, -2.0), 0.6, 0.05, 0.7),
    "comic": comic,
    "haze": haze,
    "vivid": vivid,
}
