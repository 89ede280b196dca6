"""Which pictures an evaluation makes. Each protocol shows every content in every style."""

from abc import ABC, abstractmethod
from functools import cached_property
from pathlib import Path
from typing import Any

from PIL import Image

from scadapter.configs.evaluation import FoldersConfig
from scadapter.configs.triplets import ORIGINAL
from scadapter.data.datasets.renderings import Renderings
from scadapter.data.imaging.images import load_image
from scadapter.data.imaging.results import JOINT
from scadapter.data.storage.shards import HELD_OUT
from scadapter.models.inference.input_images import InputImage
from scadapter.pipelines.evaluation.inputs import folders_of_test_split, plan_grid
from scadapter.pipelines.evaluation.scoring import square
from scadapter.pipelines.runtime.context import Context


class EvaluationProtocol(ABC):
    name: str
    contents: list[Any]
    styles: list[str]  # Their names.

    @abstractmethod
    def content(self, row: int) -> InputImage: ...

    @abstractmethod
    def references(self, row: int) -> list[InputImage]: ...

    @abstractmethod
    def paths(self, row: int) -> list[Path]: ...

    def seed_name(self, row: int) -> object:
        return self.contents[row]

    def results(self, row: int, count: int | None = None) -> list[Image.Image]:
        return [load_image(path).image for path in self.paths(row)[:count]]


class HeldOutStyles(EvaluationProtocol):
    """Each held-out image takes each style from another one's rendering, or its own reference."""

    name = "held-out"

    def __init__(self, context: Context) -> None:
        self.shards, self.folder = context.shards("triplets"), context.folder / "images"
        self.renderings, self.side = Renderings(self.shards, HELD_OUT), context.recipe.resolution
        self.contents = self.renderings.contents[: context.recipe.evaluate.contents]
        self.styles = context.recipe.style_names

    def rendering(self, content: str, style: str) -> Image.Image:
        return self.shards.read(self.renderings.get(content, style).sample_id).image()

    def content(self, row: int) -> InputImage:
        return InputImage(self.rendering(self.contents[row], ORIGINAL), self.side)

    def references(self, row: int) -> list[InputImage]:
        everyone = self.renderings.contents
        others = everyone[row + 1 :] + everyone[:row]

        def reference(number: int, style: str) -> Image.Image:
            if own := self.renderings.get(self.contents[row], style).reference:
                return self.shards.read(own).image()
            return self.rendering(others[number % len(others)], style)

        return [InputImage(reference(*one), self.side) for one in enumerate(self.styles)]

    def paths(self, row: int) -> list[Path]:
        return [self.folder / f"{self.contents[row]}{JOINT}{style}.png" for style in self.styles]


class FolderPairs(EvaluationProtocol):
    """The paper's protocols. As in StyleID's, both images are cut to their centre squares."""

    def __init__(self, context: Context, name: str, folders: FoldersConfig) -> None:
        self.grid = plan_grid(folders, context.folder / name)
        self.name, self.side, self.contents = name, context.recipe.resolution, self.grid.contents
        self.styles = [path.stem for path in self.grid.styles]

    def picture(self, path: Path) -> InputImage:
        return InputImage(square(path, self.side), self.side)

    def content(self, row: int) -> InputImage:
        return self.picture(self.contents[row])

    def references(self, row: int) -> list[InputImage]:
        return self._references

    def paths(self, row: int) -> list[Path]:
        return self.grid.results[row]

    def seed_name(self, row: int) -> object:
        return self.name, row

    @cached_property
    def _references(self) -> list[InputImage]:
        return list(map(self.picture, self.grid.styles))


def protocols_of(context: Context) -> list[EvaluationProtocol]:
    """The first is on the run's own held-out images."""
    given = [FolderPairs(context, *one) for one in context.recipe.evaluate.protocols.items()]
    if context.recipe.data == "pairs":
        return [FolderPairs(context, "test", folders_of_test_split(context.run)), *given]
    return [HeldOutStyles(context), *given]
