"""An export's model card. It is made to be published, so it names no folder of this machine."""

import re
from pathlib import PurePath
from typing import Any

from scadapter.configs.export import ExportConfig
from scadapter.configs.keys import without
from scadapter.configs.loading import dump_recipe
from scadapter.configs.locations import STANDIN
from scadapter.configs.recipe import Recipe
from scadapter.configs.registry import find_method, find_renderer
from scadapter.models.loading.licences import licence_of
from scadapter.pipelines.evaluation.held_out import EXTRACTORS
from scadapter.pipelines.reporting.templates import render_template
from scadapter.pipelines.reporting.verdict import judge_adapter
from scadapter.pipelines.runtime.context import Context
from scadapter.pipelines.runtime.run_files import read_counts


def model_card(
    context: Context,
    config: ExportConfig,
    trained: dict[str, Any],
    scores: dict[str, Any] | None = None,
) -> str:
    """`trained` has the counts of `adapter`. `evaluate` writes it again, with its `scores`."""
    recipe = context.recipe
    stages = {"curate", "pairs", "loras", "triplets"}.intersection(recipe.stages)
    counts = {stage: read_counts(context.run, stage) for stage in stages} | {"adapter": trained}
    borrowed = {role: location for role, location in config.models if location}
    borrowed |= {"vdvae, in training": recipe.models.vdvae} if recipe.models.vdvae else {}
    borrowed |= {"teacher, in training": recipe.models.teacher} if recipe.models.teacher else {}
    borrowed |= {f"LoRA for {name}": one.lora for name, one in recipe.styles.items() if one.lora}
    borrowed |= {
        f"LoRA of {name}": one.lora for name, one in config.all_presets.items() if one.lora
    }
    borrowed |= {"starting weights": recipe.adapter.init} if recipe.adapter.init else {}
    return render_template(
        "model_card.md",
        recipe=recipe,
        backbone=_public(config.models.backbone),
        on_hub=not config.models.backbone.startswith(("/", STANDIN)),
        title=find_method(recipe.method).title,
        renderers={n: find_renderer(s.renderer_name).title for n, s in recipe.styles.items()},
        sources={stage: list(map(_public, one.weights)) for stage, one in recipe.sources.items()},
        ready_made=recipe.triplets.source and _public(recipe.triplets.source),
        models=[
            (role, _public(location), licence_of(location)) for role, location in borrowed.items()
        ],
        counts=counts,
        verdict=judge_adapter(recipe, context.run, trained["steps"]),
        scores={
            name: one
            for name, one in (scores or {}).items()
            if one["value"] is not None and one["protocol"] != EXTRACTORS
        },
        settings=_public_recipe(recipe),
    )


def _public(location: str) -> str:
    """A location that may be published. A path or a private URL keeps only its last part."""
    if re.match(r"/|(?!hf://)\w+://", location):
        return f".../{PurePath(location).name}"
    return location


def _public_recipe(recipe: Recipe) -> str:
    def hide(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: hide(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return list(map(hide, value))
        return _public(value) if isinstance(value, str) else value

    return dump_recipe(hide(without(recipe.document(), ("wandb", "storage", "trainer"))))
