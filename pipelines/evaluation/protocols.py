"""Which pictures an evaluation makes. Each protocol shows every content in every style."""

from functools import cached_property
from pathlib import Path
from typing import Any

from PIL import Image

from scadapter.configs.schema import ORIGINAL, Folders
from scadapter.data.images import load_image
from scadapter.data.renderings import Renderings
from scadapter.data.results import JOINT
from scadapter.data.shards import HELD_OUT
from scadapter.models.pictures import Picture
from scadapter.pipelines.evaluation.inputs import plan_grid
from scadapter.pipelines.evaluation.scoring import square
from scadapter.pipelines.running.context import Context
from scadapter.pipelines.stages.pairs import testing_folders


class Protocol:
    name: str
    contents: list[Any]
    styles: list[str]  # Their names.

    def content(self, row: int) -> Picture:
        raise NotImplementedError

    def references(self, row: int) -> list[Picture]:
        raise NotImplementedError

    def paths(self, row: int) -> list[Path]:
        raise NotImplementedError

    def seed_name(self, row: int) -> object:
        return self.contents[row]

    def results(self, row: int, count: int | None = None) -> list[Image.Image]:
        return [load_image(path).image for path in self.paths(row)[:count]]


class HeldOutLooks(Protocol):
    """Each held-out image takes each look from a rendering of another held-out image."""

    name = "held-out"

    def __init__(self, context: Context) -> None:
        self.shards, self.folder = context.shards("triplets"), context.folder / "images"
        self.renderings, self.side = Renderings(self.shards, HELD_OUT), context.recipe.resolution
        self.contents = self.renderings.contents[: context.recipe.evaluate.contents]
        self.styles = context.recipe.looks

    def rendering(self, content: str, look: str) -> Image.Image:
        return self.shards.read(self.renderings.get(content, look).place).image()

    def content(self, row: int) -> Picture:
        return Picture(self.rendering(self.contents[row], ORIGINAL), self.side)

    def references(self, row: int) -> list[Picture]:
        everyone = self.renderings.contents
        others = everyone[row + 1 :] + everyone[:row]
        return [
            Picture(self.rendering(others[number % len(others)], look), self.side)
            for number, look in enumerate(self.styles)
        ]

    def paths(self, row: int) -> list[Path]:
        return [self.folder / f"{self.contents[row]}{JOINT}{look}.png" for look in self.styles]


class FolderPairs(Protocol):
    """The paper's protocols. As in StyleID's, both images are cut to their centre squares."""

    def __init__(self, context: Context, name: str, folders: Folders) -> None:
        self.grid = plan_grid(folders, context.folder / name)
        self.name, self.side, self.contents = name, context.recipe.resolution, self.grid.contents
        self.styles = [path.stem for path in self.grid.styles]

    def picture(self, path: Path) -> Picture:
        return Picture(square(path, self.side), self.side)

    def content(self, row: int) -> Picture:
        return self.picture(self.contents[row])

    def references(self, row: int) -> list[Picture]:
        return self._references

    def paths(self, row: int) -> list[Path]:
        return self.grid.results[row]

    def seed_name(self, row: int) -> object:
        return self.name, row

    @cached_property
    def _references(self) -> list[Picture]:
        return list(map(self.picture, self.grid.styles))


def protocols_of(context: Context) -> list[Protocol]:
    """The first is on the run's own held-out images."""
    given = [FolderPairs(context, *one) for one in context.recipe.evaluate.protocols.items()]
    if context.recipe.data == "pairs":
        return [FolderPairs(context, "test", testing_folders(context.run)), *given]
    return [HeldOutLooks(context), *given]
