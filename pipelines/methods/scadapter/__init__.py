"""SCAdapter's record."""

from typing import Any

from scadapter.configs.extensions import Method, Weights
from scadapter.configs.recipe import Recipe
from scadapter.models.diffusion.costs import SampleCost, UnitCosts
lazy from scadapter.models.scadapter.adapter import SCAdapter
lazy from scadapter.models.scadapter.extractors import BASIS, PROJECTOR
lazy from scadapter.models.scadapter.loading import load_clip_encoder
lazy from scadapter.pipelines.methods.scadapter.module import SCAdapterModule, read_extractors
lazy from scadapter.pipelines.runtime.context import Context


def export_with_extractors(context: Context, weights: Weights) -> tuple[Weights, dict[str, Any]]:
    extractors = read_extractors(context)
    weights = weights | {PROJECTOR: extractors.tuned}
    config: dict[str, Any] = {"content_source": extractors.source}
    if extractors.basis is not None:
        weights[BASIS], config["patch_statistics"] = extractors.basis, extractors.basis.shape[1]
    return weights, config


def _export(context: Context, weights: Weights) -> tuple[Weights, dict[str, Any]]:
    hidden = len(weights["style_tokenizer.inner.bias"])  # A warm start may have widened it.
    network = context.recipe.adapter.network.model_copy(update={"hidden_size": hidden})
    weights, config = export_with_extractors(context, weights)
    return weights, config | {"network": network}


def _cost(recipe: Recipe, unit: UnitCosts) -> SampleCost:
    adapter = SCAdapter(
        unit.meta_unet,
        unit.embedding_size,
        recipe.adapter.network,
        recipe.extractor.patch_statistics,
    )
    parameters = sum(weight.numel() for weight in adapter.parameters())
    settings, layers = recipe.adapter, adapter.content.layers + adapter.style.layers
    whole = unit.training_from(layers) + settings.controlnet * unit.controlnet
    step = whole * (1 - settings.crop_probability * (1 - unit.cropped))
    return SampleCost(step * (1 + settings.consistency_probability), 0, parameters)


METHOD = Method(
    title="SCAdapter",
    data="triplets",
    models=("clip",),
    encoder=lambda config: load_clip_encoder(config),
    adapter=lambda config, pipe, encoder: SCAdapter(
        pipe.unet, encoder.size, config.network, config.patch_statistics
    ),
    module=lambda context: SCAdapterModule(context),
    rehearsal=lambda context: SCAdapterModule(context, has_data=False),
    cost=_cost,
    export=_export,
    has_extractors=True,
    warm_starts=True,
)
