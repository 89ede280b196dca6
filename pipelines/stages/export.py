"""Write the small folder that users load and share."""

from typing import Any

from safetensors.torch import load_file

from scadapter.configs.export import CONFIG, WEIGHTS, ExportConfig
from scadapter.configs.schema import Models
from scadapter.models import hub
from scadapter.models.export import CARD, write_export
from scadapter.pipelines.cards import model_card
from scadapter.pipelines.methods import module_class
from scadapter.pipelines.running.context import Context
from scadapter.pipelines.running.graph import EXPORT
from scadapter.pipelines.running.inputs import needed_models
from scadapter.pipelines.stages import adapter


def finish(context: Context) -> dict[str, Any]:
    recipe, folder = context.recipe, context.folder
    trained = load_file(context.run / "adapter" / adapter.WEIGHTS)
    weights, own_settings = module_class(recipe.method).exported(context, trained)
    needed = needed_models(recipe, [EXPORT]).items()
    config = ExportConfig(
        method=recipe.method,
        models=Models(**{role: hub.pinned(place, hub.LAYOUTS[role]) for role, place in needed}),
        resolution=recipe.resolution,
        sampling=recipe.sampling,
        presets=recipe.presets,
        **own_settings,
    )
    write_export(folder, config, weights, {CARD: model_card(context, config).encode()})
    context.tracker.artifact([folder / name for name in (WEIGHTS, CONFIG, CARD)])
    return {"tensors": len(weights), "bytes": (folder / WEIGHTS).stat().st_size}
