"""Write the small folder that users load and share."""

from typing import Any

from safetensors.torch import load_file

from scadapter.configs.export import CONFIG, WEIGHTS, ExportConfig
from scadapter.configs.frozen_models import ModelsConfig
from scadapter.configs.registry import find_method
from scadapter.models.loading import hub
from scadapter.models.loading.export import CARD, write_export
from scadapter.pipelines.reporting.model_card import model_card
from scadapter.pipelines.runtime.context import Context
from scadapter.pipelines.stages import adapter


def finish(context: Context) -> dict[str, Any]:
    recipe, folder = context.recipe, context.folder
    trained = load_file(context.run / "adapter" / adapter.WEIGHTS)
    config, export = ExportConfig.from_recipe(recipe), find_method(recipe.method).export
    weights, own = export(context, trained) if export else (trained, {})
    needed = {
        role: location for role, location in recipe.models if location and role in hub.LAYOUTS
    }
    pinned = {role: hub.pinned(location, hub.LAYOUTS[role]) for role, location in needed.items()}
    config = config.model_copy(update={"models": ModelsConfig(**pinned)} | own)
    write_export(folder, config, weights, {CARD: model_card(context, config).encode()})
    context.tracker.artifact([folder / name for name in (WEIGHTS, CONFIG, CARD)])
    return {"tensors": len(weights), "bytes": (folder / WEIGHTS).stat().st_size}
