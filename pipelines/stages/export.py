"""Write the small folder that users load and share."""

from pathlib import Path
from typing import Any

from safetensors.torch import load_file

from scadapter.configs.export import CONFIG, WEIGHTS, ExportConfig
from scadapter.configs.extensions import Weights
from scadapter.configs.frozen_models import ModelsConfig
from scadapter.configs.registry import find_method
from scadapter.models.loading import hub
from scadapter.models.loading.export import CARD, write_export
from scadapter.pipelines.reporting.model_card import model_card
from scadapter.pipelines.runtime.context import Context
from scadapter.pipelines.runtime.run_files import TRAINED, read_counts


def finish(context: Context) -> dict[str, Any]:
    folder, trained = context.folder, load_file(context.run / "adapter" / TRAINED)
    count = write(context, trained, read_counts(context.run, "adapter"), folder, overwrite=True)
    context.tracker.artifact([folder / name for name in (WEIGHTS, CONFIG, CARD)])
    return {"tensors": count, "bytes": (folder / WEIGHTS).stat().st_size}


def write(
    context: Context,
    trained: Weights,
    counts: dict[str, Any],
    folder: Path,
    overwrite: bool = False,
) -> int:
    """`counts` are those of `adapter` at the step of these weights. Returns the tensors' number."""
    recipe = context.recipe
    config, export = ExportConfig.from_recipe(recipe), find_method(recipe.method).export
    weights, own = export(context, trained) if export else (trained, {})
    needed = {
        role: location for role, location in recipe.models if location and role in hub.LAYOUTS
    }
    pinned = {role: hub.pinned(location, hub.LAYOUTS[role]) for role, location in needed.items()}
    config = config.model_copy(update={"models": ModelsConfig(**pinned)} | own)
    card = {CARD: model_card(context, config, counts).encode()}
    write_export(folder, config, weights, card, overwrite)
    return len(weights)
