"""The folders of images that a recipe's evaluation reads."""

from collections import Counter
from pathlib import Path

from scadapter.configs.errors import UserError
from scadapter.configs.evaluation import DEFAULT_METRICS, MAX_PAIRS, EvaluateConfig, FoldersConfig
from scadapter.configs.locations import local_path
from scadapter.configs.recipe import Recipe
from scadapter.data.imaging.images import find_images
from scadapter.data.imaging.results import ResultGrid

MAX_IMAGES = 10_000  # The silhouette takes time by the square of this.


def check_protocols(settings: EvaluateConfig) -> None:
    """Check the protocols' folders at the start of a run, and not after days of training."""
    for name, folders in settings.protocols.items():
        try:
            plan_grid(folders, Path(name).absolute())
        except UserError as error:
            raise UserError(f"evaluate.{name}: {error}") from None
    if settings.clusters:
        labelled(settings.clusters)


def protocol_images(settings: EvaluateConfig) -> list[Path]:
    """Every image that the protocols score a run on."""
    grids = [plan_grid(one, Path(name).absolute()) for name, one in settings.protocols.items()]
    classified = labelled(settings.clusters) if settings.clusters else {}
    return [*[*(grid.contents + grid.styles) for grid in grids], *classified]


def plan_grid(folders: FoldersConfig, results: Path) -> ResultGrid:
    content, style = (local_path(given) or Path(given) for _, given in folders)
    return ResultGrid.planned(content, style, results, MAX_PAIRS)


def labelled(location: str) -> dict[Path, str]:
    """Each image with its class, which is the subfolder of `location` in which it lies."""
    folder = local_path(location) or Path(location)
    images = find_images(folder)
    classes = {
        image: image.relative_to(folder).parts[0] for image in images if image.parent != folder
    }
    counts = Counter(classes.values())
    if len(classes) < len(images) or len(counts) < 2 or min(counts.values()) < 2:
        raise UserError(
            f"evaluate.clusters: {folder} must hold a folder for each style and no loose images: "
            "at least 2 styles, with at least 2 images each."
        )
    if len(images) > MAX_IMAGES:
        raise UserError(f"evaluate.clusters: {folder} holds over {MAX_IMAGES:,} images.")
    return classes


def folders_of_test_split(run: Path) -> FoldersConfig:
    """The test images as plain files, on which any other method can be run too."""
    return FoldersConfig(
        **{role: str(run / "pairs" / "test" / role) for role in ("content", "style")}
    )


def unused_metrics(recipe: Recipe) -> str | None:
    """What to tell a user who has chosen metrics, and given no images to take them on."""
    if recipe.takes_metrics or recipe.evaluate.metrics == DEFAULT_METRICS:
        return None
    return (
        "evaluate.metrics are not computed, since there is no protocol to take them on. Set "
        "evaluate.artistic.content and evaluate.artistic.style to two folders of images."
    )
