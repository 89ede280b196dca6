"""The files and frozen models that stages read from outside the run."""

import logging
from collections.abc import Iterable, Mapping
from pathlib import Path

from scadapter.configs.errors import UserError
from scadapter.configs.export import ExportConfig
from scadapter.configs.locations import local_path
from scadapter.configs.recipe import Recipe
from scadapter.configs.registry import find_method
from scadapter.data.imaging.images import find_images
from scadapter.models.loading import hub
from scadapter.models.loading.export import locate_start
from scadapter.models.loading.layouts import locate_pipeline
from scadapter.models.loading.weight_files import locate_model
from scadapter.models.metrics import catalogue
from scadapter.pipelines.runner.planning import ADAPTER, Stage

log = logging.getLogger(__name__)
WARM = ("extractor", "adapter")  # The stages that read adapter.init.


def needed_models(recipe: Recipe, stages: Iterable[Stage]) -> dict[str, str]:
    """Each model's location by its role, as in `models.<role>`."""
    roles = dict.fromkeys(role for stage in stages for role in stage.models)
    return {role: getattr(recipe.models, role) for role in roles if getattr(recipe.models, role)}


def count_examples(name: str, location: str) -> int:
    count = len(find_images(local_path(location) or Path(location)))
    if not count:
        raise UserError(f"styles.{name}.examples: {location} is not a folder of images.")
    return count


def check_online(recipe: Recipe, stages: Iterable[Stage], environment: Mapping[str, str]) -> None:
    """Refuse a source on the hub, for `stages` that would run with the hub switched off."""
    is_offline = environment.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE")
    for name in recipe.sources.keys() & {stage.name for stage in stages} if is_offline else ():
        if any(location.startswith("hf://") for location in recipe.sources[name].weights):
            raise UserError(
                f"{name}.source is on the hub, and {name} would run with HF_HUB_OFFLINE set. Unset "
                f'it, or give stages.{name} of the cluster file env: {{HF_HUB_OFFLINE: "0"}}.'
            )


def fetch_models(recipe: Recipe, stages: Iterable[Stage]) -> dict[str, Path]:
    stages = list(stages)
    needed = needed_models(recipe, stages)
    paths = {location: locate_model(role, location) for role, location in needed.items()}
    if "backbone" in needed:
        locate_pipeline(recipe.models)
    if ADAPTER in stages:
        find_method(recipe.method).check_models(recipe)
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


def fetch_for_export(config: ExportConfig) -> dict[str, Path]:
    """Download all that stylizing with an export can need."""
    roles = {role: location for role, location in config.models if location and role in hub.LAYOUTS}
    paths = {location: locate_model(role, location) for role, location in roles.items()}
    locate_pipeline(config.models)
    few_step = filter(None, (preset.lora for preset in config.all_presets.values()))
    return paths | {lora: hub.locate_file(lora) for lora in few_step}


def fetch_metric_weights(recipe: Recipe) -> dict[str, Path]:
    """Download the metrics' weights. A metric that lacks one is reported as not computed."""
    paths, failures = catalogue.locate_weights(recipe.evaluate.metrics)
    for reason in dict.fromkeys(failures.values()):
        lacking = [metric for metric in failures if failures[metric] == reason]
        log.warning("There will be no %s. %s", " or ".join(lacking), reason)
    return {file.name: path for file, path in paths.items()}
