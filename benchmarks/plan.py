"""The sizes and the pictures that both sides of a benchmark are given."""

from typing import NamedTuple

from PIL import Image

from benchmarks.measuring import ON_GPU
from scadapter.configs.recipe import Recipe
from scadapter.data.imaging.images import find_images
from scadapter.pipelines.evaluation.scoring import square
from scadapter.pipelines.standins import DEMO

PHOTOS = find_images(DEMO / "photos")
PROMPT = "an oil painting"


class Plan(NamedTuple):
    side: int  # Of a sampled picture.
    batch: int
    fitted: int  # The extractor's images.
    runs: int
    compiled: bool

    @classmethod
    def of(cls, recipe: Recipe, runs: int, compiled: bool) -> Plan:
        if ON_GPU:
            return cls(recipe.resolution, recipe.trainer.batch_size, 64, runs, compiled)
        return cls(min(recipe.resolution, 256), 1, 4, runs, compiled)

    @property
    def pair(self) -> list[Image.Image]:
        """A content and a style."""
        return photos(2, self.side)


def photos(count: int, side: int) -> list[Image.Image]:
    return [square(path, side) for path in PHOTOS[:count]]
