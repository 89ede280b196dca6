"""Studies: the painter's paintings, drawn again by a program in dabs, strokes, facets or lines.

The paintings that may be shipped are mostly smooth old masters. These add bolder handling.
"""

import math
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFilter, ImageOps

from scadapter.data.imaging.filters import sketch
from scadapter.data.imaging.images import find_images, load_image
from scadapter.data.imaging.pixels import to_image, to_tensor
from scadapter.data.imaging.variations import vary_style
from scadapter.data.seeds import derive_rng
from scadapter.pipelines.standins import PAINTER

SIDE, COUNT = 160, 140
_CANVAS = 2 * SIDE  # Marks are drawn larger, so that their edges come out smooth.
_INK = (25, 20, 25)


def write_studies(out: Path) -> None:
    paintings, folder = find_images(PAINTER / "paintings"), out / PAINTER.name / "studies"
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(COUNT):
        rng, path = derive_rng("study", number), paintings[number * len(paintings) // COUNT]
        painting = to_tensor(ImageOps.fit(load_image(path).image, (_CANVAS, _CANVAS)))
        model = to_image(vary_style(painting[None], torch.Generator().manual_seed(number))[0])
        manner = (_dabs, _strokes, _facets, _print, _strokes, _facets, _drawing)[number % 7]
        study = manner(model, rng).resize((SIDE, SIDE), Image.Resampling.LANCZOS)
        study.save(folder / f"{manner.__name__[1:]}-{path.name}", quality=85, optimize=True)


def _colour(
    model: Image.Image, point: np.ndarray, jitter: float, rng: np.random.Generator
) -> tuple[int, ...]:
    """The model's colour at `point`, off by some light and some hue."""
    x, y = point.clip(0, _CANVAS - 1).astype(int).tolist()
    colour = np.array(model.getpixel((x, y))) + jitter * (rng.normal() + 0.6 * rng.normal(size=3))
    return tuple(colour.clip(0, 255).astype(int).tolist())


def _curves(
    canvas: Image.Image,
    model: Image.Image,
    rng: np.random.Generator,
    width: float,
    length: float,
    cover: float,
) -> Image.Image:
    """Marks that follow a smooth field of directions, until they would `cover` the canvas."""
    draw, jitter, scatter = ImageDraw.Draw(canvas), rng.uniform(10, 40), rng.uniform() ** 2
    waves, base = rng.normal(0, rng.uniform(0.004, 0.03), (3, 2)), rng.uniform(0, math.pi)
    for _ in range(int(cover * _CANVAS**2 / (width * length))):
        points, turn = [rng.uniform(0, _CANVAS, 2)], base + scatter * rng.normal()
        for _ in range(4):
            angle = turn + np.sin(waves @ points[-1] + [0, 2, 4]).sum()
            points.append(points[-1] + length / 4 * np.array([math.cos(angle), math.sin(angle)]))
        colour, thickness = _colour(model, points[2], jitter, rng), width * rng.uniform(0.6, 1.4)
        draw.line(np.ravel(points).tolist(), colour, round(thickness), "curve")
    return canvas


def _dabs(model: Image.Image, rng: np.random.Generator) -> Image.Image:
    width = rng.uniform(3, 10)
    return _curves(model.copy(), model, rng, width, width * rng.uniform(1, 3), rng.uniform(0.6, 2))


def _strokes(model: Image.Image, rng: np.random.Generator) -> Image.Image:
    width, length = 2 ** rng.uniform(1, 3.6), rng.uniform(20, 80)
    return _curves(model.copy(), model, rng, width, length, rng.uniform(0.7, 2))


def _drawing(model: Image.Image, rng: np.random.Generator) -> Image.Image:
    paper = tuple((rng.uniform(200, 250) - rng.uniform(0, 20) * np.arange(3)).astype(int).tolist())
    canvas = Image.blend(Image.new("RGB", model.size, paper), model, rng.uniform(0, 0.4))
    ink = Image.blend(model, Image.new("RGB", model.size, _INK), rng.uniform(0.2, 1))
    _curves(canvas, ink, rng, rng.uniform(1.5, 3), rng.uniform(20, 140), rng.uniform(0.03, 0.25))
    return _outlined(canvas, model, rng)


def _facets(model: Image.Image, rng: np.random.Generator) -> Image.Image:
    canvas, size, jitter = model.copy(), 2 ** rng.uniform(3.5, 6), rng.uniform(15, 55)
    draw, corners = ImageDraw.Draw(canvas, "RGBA"), int(rng.choice([3, 3, 4, 4, 16]))
    opacity, line, tilt = rng.integers(140, 256), rng.choice([0, 0, 1, 2, 4]), rng.choice([0.1, 3])
    for _ in range(int(1.5 * (_CANVAS / size) ** 2)):
        centre, radii = rng.uniform(0, _CANVAS, 2), size * rng.uniform(0.2, 1.3, 2)
        angles = math.tau * (np.arange(corners) + 0.5) / corners + tilt * rng.normal()
        points = centre + radii * np.stack([np.cos(angles), np.sin(angles)], 1)
        fill = (*_colour(model, centre, jitter, rng), int(opacity))
        draw.polygon(points.ravel().tolist(), fill, _INK if line else None, int(line))
    return canvas


def _print(model: Image.Image, rng: np.random.Generator) -> Image.Image:
    """A few flat colours within dark lines."""
    smooth = model.filter(ImageFilter.GaussianBlur(rng.uniform(1, 4)))
    flat = smooth.quantize(int(rng.integers(3, 9))).convert("RGB")
    return _outlined(flat, flat, rng)


def _outlined(canvas: Image.Image, model: Image.Image, rng: np.random.Generator) -> Image.Image:
    return to_image(to_tensor(canvas) * sketch(to_tensor(model), rng.uniform(2, 10)))
