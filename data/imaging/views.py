"""Geometric views of an image. Colour is style, so nothing else is augmented."""

import os
import random
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from scadapter.data.imaging.buckets import Buckets
from scadapter.data.seeds import derive_seed

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # Its import would go to the network.
import albumentations


class View(NamedTuple):
    pixels: np.ndarray  # (H, W, 3), uint8
    time_ids: tuple[int, ...]  # SDXL's conditioning: full height, width; crop top, left; H, W.


@dataclass(frozen=True)
class Views:
    buckets: Buckets
    seed: int
    count: int = 1
    zoom: float = 1.0

    def take(self, image: Image.Image, meta: dict[str, Any], number: int) -> View:
        """View `number` of a sample. All renderings of one content get the same crop and flip."""
        width, height = self.buckets.nearest(meta["width"], meta["height"])
        seed = derive_seed(self.seed, "view", meta.get("content", meta["key"]), number)
        rng = np.random.default_rng(seed)
        scale = max(width / image.width, height / image.height)
        scale *= rng.uniform(1, self.zoom) if number else 1
        cover = (max(width, round(image.width * scale)), max(height, round(image.height * scale)))
        # The flip comes first, so that the crop's corner is that of the picture that is seen.
        steps = [albumentations.CenterCrop(height, width)]
        if number:
            steps = [albumentations.HorizontalFlip(), albumentations.RandomCrop(height, width)]
        transform = albumentations.Compose(steps)
        transform.set_random_state(rng, random.Random(seed))
        result = transform(image=np.asarray(image.resize(cover, Image.Resampling.LANCZOS)))
        left, top, *_ = steps[-1].params["crop_coords"]
        earlier_top, earlier_left = meta.get("crop", (0, 0))  # A rendering is a crop already.
        corner = (top + round(earlier_top * scale), left + round(earlier_left * scale))
        time_ids = (meta["full_height"], meta["full_width"], *corner, height, width)
        return View(np.ascontiguousarray(result["image"]), time_ids)
