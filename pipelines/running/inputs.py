"""The files and frozen models that stages read from outside the run."""

import hashlib
import logging
import os
from collections.abc import Callable, Iterable
from pathlib import Path

from scadapter.configs.errors import UserError
from scadapter.configs.export import WEIGHTS
from scadapter.configs.locations import local_path
from scadapter.configs.schema import Curate, Recipe
from scadapter.data.images import find_images, walk_files
from scadapter.data.sources.folder import source_files
from scadapter.models import hub
from scadapter.models.export import locate_start
from scadapter.models.metrics import catalogue
from scadapter.models.weight_files import WeightFile
from scadapter.pipelines.running.graph import Stage

log = logging.getLogger(__name__)
_SAMPLE = 4096  # Bytes.
_WARM = ("extractor", "adapter")  # The stages that read adapter.init.


def needed_models(recipe: Recipe, stages: Iterable[Stage]) -> dict[str, str]:
    """Each model's location by its role, as in `models.<role>`."""
    roles = dict.fromkeys(role for stage in stages for role in stage.models)
    return {role: getattr(recipe.models, role) for role in roles if getattr(recipe.models, role)}


def locate_model(role: str, location: str, download: bool = True) -> Path:
    """A folder, or for a role that has no layout, one file."""
    if role in hub.LAYOUTS:
        return hub.locate(location, hub.LAYOUTS[role], download)
    return WeightFile(location).locate(download)


def count_examples(name: str, location: str) -> int:
    count = len(find_images(local_path(location) or Path(location)))
    if not count:
        raise UserError(f"styles.{name}.examples: {location} is not a folder of images.")
    return count


def fetch_models(recipe: Recipe, stages: Iterable[Stage]) -> dict[str, Path]:
    stages = list(stages)
    needed = needed_models(recipe, stages).items()
    paths = {location: locate_model(role, location) for role, location in needed}
    if any(stage.name == "loras" for stage in stages):
        loras = [style.lora for style in recipe.styles.values() if style.lora]
        paths |= {lora: hub.locate_file(lora) for lora in loras}
    if any(stage.name == "export" for stage in stages):
        few_step = (preset.lora for preset in (recipe.sampling, *recipe.presets.values()))
        paths |= {lora: hub.locate_file(lora) for lora in few_step if lora}
    if recipe.takes_metrics and any(stage.name == "evaluate" for stage in stages):
        paths |= fetch_metric_weights(recipe)
    if recipe.adapter.init and any(stage.name in _WARM for stage in stages):
        paths[recipe.adapter.init] = locate_start(recipe.adapter.init)
    return paths


def fetch_metric_weights(recipe: Recipe) -> dict[str, Path]:
    """Those that can be had. The metrics of the others will be reported as not computed."""
    files, failures = catalogue.locate_weights(recipe.evaluate.metrics)
    for name, reason in failures.items():
        needing = [m for m in recipe.evaluate.metrics if name in catalogue.METRICS[m].weights]
        log.warning("There will be no %s. %s", " or ".join(needing), reason)
    return {catalogue.WEIGHTS[name].name: path for name, path in files.items()}


def signatures(recipe: Recipe, stage: Stage) -> dict[str, str]:
    """What the stage's inputs hold now, under the keys that name them.

    Inputs that are not at hand are left out: a finished stage does not need its source any more.
    """
    found: dict[str, str | None] = {}
    for role, location in needed_models(recipe, [stage]).items():
        found[f"models.{role}"] = _model_signature(role, location)
    if stage.name in recipe.sources:
        found[f"{stage.name}.source"] = _source_signature(recipe.sources[stage.name])
    if stage.name == "loras":
        for name, style in recipe.styles.items():
            for key, given in (("lora", style.lora), ("examples", style.examples)):
                if given and (path := local_path(given)):
                    found[f"styles.{name}.{key}"] = _digest(
                        [path], source_files if key == "examples" else walk_files
                    )
    if stage.name in _WARM and (path := local_path(recipe.adapter.init or "")):
        found["adapter.init"] = _digest([path / WEIGHTS if path.is_dir() else path])
    if stage.name == "evaluate":
        if path := local_path(recipe.evaluate.clusters or ""):
            found["evaluate.clusters"] = _digest([path], source_files)
        for name, folders in recipe.evaluate.protocols.items():
            for key, given in folders:
                found[f"evaluate.{name}.{key}"] = _digest(
                    [local_path(given) or Path(given)], source_files
                )
    return {key: value for key, value in found.items() if value}


def _model_signature(role: str, location: str) -> str | None:
    if path := local_path(location):
        return _digest([path])
    try:
        path = locate_model(role, location, download=False)
    except UserError:
        return None
    return path.name if path.is_dir() else _digest([path])  # A folder is named after its commit.


def _source_signature(settings: Curate) -> str | None:
    if not local_path(settings.source):
        return None
    from scadapter.data.sources.source import find_source

    try:
        return _digest(map(Path, find_source(settings).files), source_files)
    except UserError:
        return None


def _digest(
    paths: Iterable[Path], listing: Callable[[Path], Iterable[str]] = walk_files
) -> str | None:
    """Of names, sizes and each file's middle. Times are left out, since copying changes them."""
    digest, count = hashlib.sha256(), 0
    for path in paths:
        for name in listing(path) if path.is_dir() else [""]:
            try:
                with (path / name).open("rb") as file:
                    size = file.seek(0, os.SEEK_END)
                    # Caption tables are read whole: one word may be all that changed.
                    whole = name.lower().endswith((".csv", ".jsonl"))
                    file.seek(0 if whole else max(0, size - _SAMPLE) // 2)
                    digest.update(os.fsencode(f"{name}\0{size}\0"))
                    digest.update(file.read(-1 if whole else _SAMPLE))
                    count += 1
            except OSError:
                continue
    return f"{count} files, {digest.hexdigest()[:16]}" if count else None
