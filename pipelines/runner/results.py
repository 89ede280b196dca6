"""Whether the results of a stage that has finished are still there. Scratch space gets purged."""

from pathlib import Path

from scadapter.configs.export import CONFIG, WEIGHTS
from scadapter.configs.recipe import Recipe
from scadapter.data.storage.shards import CATALOGUE, Shards
from scadapter.pipelines.runtime.run_files import (
    PICKS,
    PROJECTOR,
    PROJECTORS,
    REJECTED,
    REPORT,
    TRAINED,
    has_style,
)

_FILES = {
    "curate": (CATALOGUE,),
    "pairs": (CATALOGUE, "splits.json"),
    "triplets": (CATALOGUE, REJECTED),
    "encode": (CATALOGUE, PROJECTOR),
    "extractor": (PROJECTORS,),
    "adapter": (TRAINED,),
    "export": (WEIGHTS, CONFIG),
    "evaluate": ("metrics.json",),
}


def find_lost(recipe: Recipe, folder: Path) -> list[str]:
    """The names of what later stages or the user need, and what is gone or cut short."""
    if folder.name == "loras":
        return [name for name in recipe.styles if not has_style(folder / name)]
    picks = (PICKS,) * (folder.name == "curate" and recipe.data == "triplets")
    lost = [name for name in (*_FILES[folder.name], *picks) if not (folder / name).exists()]
    if folder.name == "evaluate" and not folder.with_name(REPORT).exists():
        lost.append(REPORT)
    if CATALOGUE in _FILES[folder.name] and CATALOGUE not in lost:
        lost += [f"{name}.tar" for name in Shards(folder, recipe.storage).lost()]
    return lost
