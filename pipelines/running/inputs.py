"""The files and frozen models that stages read from outside the run."""

import logging
from collections.abc import Iterable
from pathlib import Path

from scadapter.configs.errors import UserError
from scadapter.configs.locations import local_path
from scadapter.configs.recipe import Recipe
from scadapter.data.images import find_images
from scadapter.models import hub
from scadapter.models.export import locate_start
from scadapter.models.metrics import catalogue
from scadapter.models.weight_files import WeightFile
from scadapter.pipelines.running.graph import Stage
lazy from scadapter.models.vdvae import load_vdvae

log = logging.getLogger(__name__)
WARM = ("extractor", "adapter")  # The stages that read adapter.init.


def needed_models(recipe: Recipe, stages: Iterable[Stage]) -> dict[str, str]:
    """Each model's location by its role, as in `models.<role>`."""
    roles = dict.fromkeys(role for stage in stages for role in stage.models)
    return {role: getattr(recipe.models, role) for role in roles if getattr(recipe.models, role)}


def locate_model(role: str, location: str, download: bool = True) -> Path:
    """A folder, or for a role that has no layout, one file."""
    if role in hub.LAYOUTS:
        return hub.locate(location, hub.LAYOUTS[role], download)
    return WeightFile(location).locate(download)


def check_vdvae(recipe: Recipe, path: Path) -> None:
    """Loaded once before any job is queued: a proxy's error page would pass for the file."""
    if recipe.stydiff.layers > (count := len(load_vdvae(path).decoder.plan)):
        raise UserError(f"models.vdvae has {count} layers. Lower stydiff.layers.")


def count_examples(name: str, location: str) -> int:
    count = len(find_images(local_path(location) or Path(location)))
    if not count:
        raise UserError(f"styles.{name}.examples: {location} is not a folder of images.")
    return count


def fetch_models(recipe: Recipe, stages: Iterable[Stage]) -> dict[str, Path]:
    stages = list(stages)
    needed = needed_models(recipe, stages)
    paths = {location: locate_model(role, location) for role, location in needed.items()}
    if "vdvae" in needed and recipe.method == "stydiff":
        check_vdvae(recipe, paths[needed["vdvae"]])
    if any(stage.name == "loras" for stage in stages):
        loras = [style.lora for style in recipe.styles.values() if style.lora]
        paths |= {lora: hub.locate_file(lora) for lora in loras}
    if any(stage.name == "export" for stage in stages):
        few_step = (preset.lora for preset in (recipe.sampling, *recipe.presets.values()))
        paths |= {lora: hub.locate_file(lora) for lora in few_step if lora}
    if recipe.takes_metrics and any(stage.name == "evaluate" for stage in stages):
        paths |= fetch_metric_weights(recipe)
    if recipe.adapter.init and any(stage.name in WARM for stage in stages):
        paths[recipe.adapter.init] = locate_start(recipe.adapter.init)
    return paths


def fetch_metric_weights(recipe: Recipe) -> dict[str, Path]:
    """Those that can be had. The metrics of the others will be reported as not computed."""
    files, failures = catalogue.locate_weights(recipe.evaluate.metrics)
    for name, reason in failures.items():
        needing = [m for m in recipe.evaluate.metrics if name in catalogue.METRICS[m].weights]
        log.warning("There will be no %s. %s", " or ".join(needing), reason)
    return {catalogue.WEIGHTS[name].name: path for name, path in files.items()}
