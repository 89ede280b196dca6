"""StyDiff's Lightning module: it noises each pair, and hands it to the objective."""

from typing import Any

import torch
from torch import Tensor

from scadapter.data.datasets.pairs import PairBatch
from scadapter.models.diffusion.backbone import encode_moments
from scadapter.models.diffusion.noising import NoisedBatch
from scadapter.models.layers.adain import EPSILON
from scadapter.models.loading.weight_files import locate_model
from scadapter.models.stydiff.config import STYDIFF_TERMS
from scadapter.models.stydiff.loading import load_vdvae
from scadapter.models.stydiff.networks import Conditioner, MultiScaleEncoder
from scadapter.models.stydiff.objective import StyDiffObjective, total_loss
from scadapter.pipelines.runtime.context import Context
from scadapter.pipelines.training.pair_module import PairModule

_CALIBRATION = 8  # Pairs.


class StyDiffModule(PairModule):
    terms = STYDIFF_TERMS
    adapter: Conditioner
    encoder: MultiScaleEncoder

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        recipe, backbone, first = context.recipe, self.backbone, self.load(0, range(_CALIBRATION))
        backbone.prepare_decoding_gradients(recipe.trainer.gradient_checkpointing)
        maps = self.encoder.features(torch.cat([first.content, first.style]).to(backbone.device))
        self.adapter.calibrate(maps)
        gains = torch.stack([(one.square().mean() + EPSILON).rsqrt() for one in maps])
        vdvae = load_vdvae(locate_model("vdvae", recipe.models.location("vdvae"))).to(
            backbone.device
        )
        self.objective = StyDiffObjective(backbone, self.encoder, vdvae, recipe.options, gains)
        self._text = backbone.encode_text([""])

    def sample_losses(self, adapter: Any, batch: PairBatch, training: bool) -> dict[str, Tensor]:
        settings, backbone, vae = self.objective.settings, self.backbone, self.backbone.pipe.vae
        names = [name for name, weight in settings.weights.items() if weight or not training]
        moments, text = encode_moments(vae, batch.content), self._text.repeated(len(batch.content))
        content = target = None
        if names != ["diffusion"]:
            time = settings.min_noise + (1 - settings.min_noise) * batch.draws["time"]
            content = NoisedBatch.drawn(backbone, moments, batch.draws | {"time": time}, text)
        if "diffusion" in names:
            if len(rows := batch.style_targets):
                moments = moments.index_copy(0, rows, encode_moments(vae, batch.style[rows]))
            shift = self.settings.noise_shift
            target = NoisedBatch.drawn(backbone, moments, batch.target_draws, text, shift)
        terms = self.objective(adapter, batch, content, target)
        return {name: terms[name] for name in names if name in terms}

    def total(self, losses: dict[str, Tensor]) -> Tensor:
        return total_loss(losses, self.objective.settings.weights)
