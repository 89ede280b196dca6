"""StyDiff's Lightning module: the four terms (Eq. 6-9)."""

from typing import Any, Self

import torch
from torch import Tensor

from scadapter.configs.schema import STYDIFF_TERMS
from scadapter.data.pairs import PairBatch
from scadapter.models import stydiff_losses as terms
from scadapter.models.adain import EPSILON
from scadapter.models.backbone import Backbone, encode_moments
from scadapter.models.losses import Noised, denoising_loss, predict_clean
from scadapter.models.methods.stydiff import Conditioner, Encoder, maps_of
from scadapter.models.residuals import as_kwargs
from scadapter.models.steering import Description
from scadapter.models.vdvae import load_vdvae
from scadapter.pipelines.running.context import Context
from scadapter.pipelines.running.inputs import locate_model
from scadapter.pipelines.training.pair_module import PairModule

_CALIBRATION = 8  # Pairs.


class Objective:
    """It holds the frozen models, so that no engine casts or saves them."""

    gains: Tensor  # They bring each scale of the encoder to a mean square of 1.

    def __init__(self, context: Context, backbone: Backbone) -> None:
        recipe, device = context.recipe, backbone.device
        self.backbone, self.settings = backbone, recipe.stydiff
        self.shift = recipe.adapter.noise_shift
        self.encoder = Encoder(recipe.models.location("encoder"), self.settings).to(device)
        self.vdvae = load_vdvae(locate_model("vdvae", recipe.models.location("vdvae"))).to(device)
        self._text = backbone.encode_text([""])
        backbone.prepare_decoding_gradients(recipe.trainer.gradient_checkpointing)

    def __call__(
        self, adapter: Conditioner, batch: PairBatch, names: list[str]
    ) -> dict[str, Tensor]:
        """Each sample's value of the terms that are named."""
        content = self._describe(batch.content, True, "diffusion" in names)
        style = self._describe(batch.style, "texture" in names, True)
        losses: dict[str, Tensor] = {}
        if names != ["diffusion"]:
            output = self.transfer(adapter(content, style), batch)
            losses |= self.on_latents(output, batch)
            if "texture" in names:
                edge = output.shape[-1] // 12  # Or a patterned frame would satisfy the term.
                ours = maps_of(self._describe(output[..., edge:-edge, edge:-edge], True, False))
                losses["texture"] = terms.texture_loss(ours, maps_of(style), self.gains)
        if "diffusion" in names:
            keys = [key for key in style if key.startswith("statistics")]
            own = {key: batch.of_target(content[key], style[key]) for key in keys}
            residuals = adapter(self._describe(batch.restyled, True, False), own)
            losses["diffusion"] = self.diffusion(residuals, batch)
        return {name: losses[name] for name in names}

    def transfer(self, residuals: list[Tensor], batch: PairBatch) -> Tensor:
        """X_output: the clean picture that the UNet predicts from the noised content."""
        least = self.settings.min_noise
        draws = batch.draws | {"time": least + (1 - least) * batch.draws["time"]}
        noised = self._noised(batch.content, draws, 1.0)
        return self.backbone.decode(predict_clean(self.backbone, noised, as_kwargs(residuals)))

    def on_latents(self, output: Tensor, batch: PairBatch) -> dict[str, Tensor]:
        """The output and the content are cropped alike, so that Eq. 6 compares the same places."""
        corners, layers = batch.draws["corners"], self.settings.layers
        ours = self.vdvae.two_scales(output, corners, layers)
        both = torch.cat([batch.content, batch.style])
        given = self.vdvae.two_scales(both, corners.repeat(2, 1, 1), layers)
        content, style = zip(*(layer.chunk(2) for layer in given), strict=True)
        return {
            "content": terms.content_loss(ours, content),
            "style": terms.style_loss(ours, style, self.settings.style_loss == "aligned"),
            "element": terms.element_loss(ours, content, style),
        }

    def diffusion(self, residuals: list[Tensor], batch: PairBatch) -> Tensor:
        """Eq. 8. Were its target always the pair's content, it would pay to ignore the style."""
        noised = self._noised(batch.target, batch.rebuilding, self.shift)
        return denoising_loss(self.backbone, noised, as_kwargs(residuals))

    def _noised(self, pixels: Tensor, draws: dict[str, Tensor], shift: float) -> Noised:
        moments = encode_moments(self.backbone.pipe.vae, pixels)
        return Noised.drawn(self.backbone, moments, draws, self._text.repeated(len(pixels)), shift)

    def _describe(self, pixels: Tensor, content: bool, style: bool) -> Description:
        dtype = self.backbone.dtype
        with torch.autocast(pixels.device.type, torch.bfloat16, dtype == torch.bfloat16):
            return self.encoder(pixels, content, style)


class Module(PairModule):
    TERMS = STYDIFF_TERMS
    objective: Objective

    @classmethod
    def build(cls, context: Context) -> Self:
        backbone = context.load_backbone()
        objective = Objective(context, backbone)
        adapter = Conditioner(backbone.pipe, objective.encoder.features.scales, objective.settings)
        module = cls(context, backbone, adapter.to(backbone.device), objective.encoder)
        module.objective, first = objective, module.load(0, range(_CALIBRATION))
        pixels = torch.cat([first.content, first.style]).to(backbone.device)
        maps = objective.encoder.features(pixels)
        adapter.calibrate(maps)
        objective.gains = torch.stack([(one.square().mean() + EPSILON).rsqrt() for one in maps])
        return module

    def sample_losses(self, adapter: Any, batch: PairBatch, training: bool) -> dict[str, Tensor]:
        weights = self.objective.settings.weights
        return self.objective(adapter, batch, [n for n in weights if weights[n] or not training])

    def total(self, losses: dict[str, Tensor]) -> Tensor:
        return terms.total_loss(losses, self.objective.settings.weights)
