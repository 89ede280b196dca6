"""StyDiff's record."""

import functools
from pathlib import Path

from scadapter.configs.documents import validate
from scadapter.configs.errors import UserError
from scadapter.configs.export import ExportConfig
from scadapter.configs.extensions import Method
from scadapter.configs.recipe import Recipe
from scadapter.models.diffusion.costs import TRAINING_FACTOR, SampleCost, UnitCosts
from scadapter.models.loading.weight_files import locate_model
from scadapter.models.stydiff.config import StyDiffConfig
lazy from scadapter.models.stydiff.loading import load_feature_maps, load_vdvae
lazy from scadapter.models.stydiff.networks import Conditioner, MultiScaleEncoder
lazy from scadapter.pipelines.methods.stydiff.module import StyDiffModule


def _encoder(config: ExportConfig) -> MultiScaleEncoder:
    features = load_feature_maps(config.models.location("encoder"))
    return MultiScaleEncoder(features, validate(StyDiffConfig, config.options))


def _check_vdvae(recipe: Recipe) -> None:
    """Load the VDVAE before any job is queued: a proxy's error page would pass for the file."""
    path = locate_model("vdvae", recipe.models.location("vdvae"))
    if recipe.options.layers > (count := _count_layers(path, path.stat().st_mtime_ns)):
        raise UserError(f"models.vdvae has {count} layers. Lower stydiff.layers.")


@functools.cache
def _count_layers(path: Path, modified: int) -> int:
    return len(load_vdvae(path).decoder.plan)


def _cost(recipe: Recipe, unit: UnitCosts) -> SampleCost:
    """The content is encoded, and half of the styles. Both UNet passes and a decoding train."""
    frozen, trained = 1.5 * unit.vae_encode, 2 * unit.unet + unit.vae_decode
    # The residuals enter with the skip connections, so no gradient goes below the up blocks.
    training = 2 * unit.training_from(["up_blocks.0.resnets"]) + TRAINING_FACTOR * unit.vae_decode
    return SampleCost(frozen + training, frozen + trained)


METHOD = Method(
    title="StyDiff",
    data="pairs",
    models=("encoder", "vdvae"),
    settings=StyDiffConfig,
    encoder=_encoder,
    adapter=lambda config, pipe, encoder: Conditioner(
        pipe, encoder.features.scales, encoder.settings
    ),
    module=lambda context: StyDiffModule(context),
    rehearsal=lambda context: StyDiffModule(context, has_data=False),
    cost=_cost,
    check_models=_check_vdvae,
)
