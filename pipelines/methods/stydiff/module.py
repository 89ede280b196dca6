"""StyDiff's Lightning module: it noises each pair, and hands it to the objective."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from scadapter.configs.locations import local_path
from scadapter.data.datasets.pairs import Pair, PairBatch
from scadapter.models.diffusion.backbone import encode_moments
from scadapter.models.diffusion.noising import NoisedBatch
from scadapter.models.layers.adain import EPSILON
from scadapter.models.loading.weight_files import locate_model
from scadapter.models.stydiff.config import STYDIFF_TERMS
from scadapter.models.stydiff.loading import build_vdvae, load_feature_maps, load_vdvae
from scadapter.models.stydiff.networks import Conditioner, MultiScaleEncoder
from scadapter.models.stydiff.objective import StyDiffObjective, total_loss
from scadapter.pipelines.runtime.context import Context
from scadapter.pipelines.training.pair_module import PairModule

_CALIBRATION = 8  # Pairs.
_COMPARED = 128  # Pairs that give the learning score.


class StyDiffModule(PairModule):
    terms = STYDIFF_TERMS
    adapter: Conditioner
    encoder: MultiScaleEncoder
    reference_term = "diffusion"

    def __init__(self, context: Context, has_data: bool = True) -> None:
        super().__init__(context, has_data)
        recipe, backbone, location = (
            context.recipe,
            self.backbone,
            context.recipe.models.location("vdvae"),
        )
        backbone.prepare_decoding_gradients(bool(recipe.trainer.gradient_checkpointing))
        first = self.load(0, range(_CALIBRATION)) if has_data else self.load_blank(1)
        maps = self.encoder.features(torch.cat([first.content, first.style]).to(backbone.device))
        self.adapter.calibrate(maps)
        gains = torch.stack([(one.square().mean() + EPSILON).rsqrt() for one in maps])
        if context.has_weights:
            vdvae = load_vdvae(locate_model("vdvae", location)).to(backbone.device)
        else:
            vdvae = build_vdvae(local_path(location))
        self.objective = StyDiffObjective(backbone, self.encoder, vdvae, recipe.options, gains)
        tokens = backbone.tokenize([""]) if has_data else backbone.blank_tokens(1)
        self._text = backbone.encode_tokens(tokens)

    @staticmethod
    def build_encoder(context: Context) -> MultiScaleEncoder:
        features = load_feature_maps(context.recipe.models.location("encoder"), context.has_weights)
        return MultiScaleEncoder(features, context.recipe.options)

    @cached_property
    def _compared(self) -> set[Pair]:
        return set(self.validation_samples[:_COMPARED])

    def validation_group(self, sample: Pair) -> object:
        return sample in self._compared

    def load_shuffled(self, samples: list[Pair]) -> PairBatch | None:
        """Each target is given the statistics of its pair's other image."""
        if samples[0] not in self._compared:
            return None
        batch = self.load_validation(samples)
        return batch._replace(shuffled=batch.of_target(batch.style, batch.content))

    def sample_losses(self, adapter: Any, batch: PairBatch, training: bool) -> dict[str, Tensor]:
        settings, backbone, vae = self.objective.settings, self.backbone, self.backbone.pipe.vae
        names = [name for name, weight in settings.weights.items() if weight or not training]
        names = names if batch.shuffled is None else [self.reference_term]
        moments, text = encode_moments(vae, batch.content), self._text.repeated(len(batch.content))
        content = target = None
        if names != ["diffusion"]:
            time = settings.min_noise + (1 - settings.min_noise) * batch.draws["time"]
            content = NoisedBatch.drawn(backbone, moments, batch.draws | {"time": time}, text)
        if "diffusion" in names:
            if len(rows := batch.style_targets):
                moments = moments.index_copy(0, rows, encode_moments(vae, batch.style[rows]))
            weighting = self.settings.noise_shift, self.settings.snr_gamma
            target = NoisedBatch.drawn(backbone, moments, batch.target_draws, text, *weighting)
        terms = self.objective(adapter, batch, content, target)
        return {name: terms[name] for name in names if name in terms}

    def total(self, losses: dict[str, Tensor]) -> Tensor:
        return total_loss(losses, self.objective.settings.weights)
