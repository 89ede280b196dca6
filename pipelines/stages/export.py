"""Write the small folder that users load and share."""

from typing import Any

from safetensors.torch import load_file, save_file

from scadapter.configs.schema import Models
from scadapter.data.files import atomic, write_bytes, write_json
from scadapter.models import hub
from scadapter.models.export import CONFIG, PROJECTOR, WEIGHTS, ExportConfig
from scadapter.pipelines.running.context import Context
from scadapter.pipelines.running.graph import find_stage
from scadapter.pipelines.running.inputs import needed_models
from scadapter.pipelines.running.records import read_counts
from scadapter.pipelines.stages import adapter
from scadapter.pipelines.stages.extractor import read_extractors
from scadapter.pipelines.templates import render_template

CARD = "README.md"


def finish(context: Context) -> dict[str, Any]:
    recipe, folder = context.recipe, context.folder
    weights = load_file(context.run / "adapter" / adapter.WEIGHTS)
    weights[PROJECTOR] = read_extractors(context.run).tuned
    with atomic(folder / WEIGHTS) as partial:
        save_file(weights, partial, {"format": "pt"})
    needed = needed_models(recipe, [find_stage("export")]).items()
    models = {role: hub.pinned(location, hub.LAYOUTS[role]) for role, location in needed}
    config = ExportConfig(
        models=Models(**models),
        resolution=recipe.resolution,
        network=recipe.adapter.network,
        sampling=recipe.sampling,
        presets=recipe.presets,
    )
    write_json(folder / CONFIG, config.model_dump(mode="json"))
    counts = {stage: read_counts(context.run, stage) for stage in ("curate", "loras", "adapter")}
    card = render_template("model_card.md", recipe=recipe, models=models, counts=counts)
    write_bytes(folder / CARD, card.encode())
    context.tracker.artifact([folder / name for name in (WEIGHTS, CONFIG, CARD)])
    return {"tensors": len(weights), "bytes": (folder / WEIGHTS).stat().st_size}
