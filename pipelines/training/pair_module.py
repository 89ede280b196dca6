"""The Lightning module of a method that trains on pairs: its batches, validation and samples."""

from typing import Any

import torch

from scadapter.configs.export import ExportConfig
from scadapter.configs.registry import find_method
from scadapter.data.datasets.pairs import CROPS, ROLES, Pair, PairBatch, PairDataset
from scadapter.data.datasets.triplets import LatentShape
from scadapter.data.imaging.pixels import to_image
from scadapter.models.diffusion.adapters import ImageEncoder
from scadapter.models.inference.input_images import InputImage
from scadapter.models.inference.options import TransferOptions
from scadapter.models.inference.requests import Request
from scadapter.models.inference.transfer import prepare_conditioning
from scadapter.pipelines.runtime.context import Context
from scadapter.pipelines.runtime.stage_outputs import read_withheld
from scadapter.pipelines.training.module import MethodModule


class PairModule(MethodModule):
    """It builds the networks from the method's record, so a subclass needs only its losses."""

    encoder: ImageEncoder

    def __init__(self, context: Context, has_data: bool = True) -> None:
        recipe, backbone = context.recipe, context.load_backbone()
        method, config = find_method(recipe.method), ExportConfig.from_recipe(recipe)
        encoder = self.build_encoder(context).requires_grad_(False).to(backbone.device)
        adapter = method.adapter(config, backbone.pipe, encoder).to(backbone.device)
        super().__init__(context, backbone, adapter)
        vars(self)["encoder"] = encoder  # Not as a submodule: it is frozen.
        self.latents = LatentShape(*backbone.latent_shape)
        if has_data:
            withheld = read_withheld(context.folder).images
            self.pairs = PairDataset(context.run, recipe, self.latents, withheld)
            self.validation_samples = self.pairs.validation

    @staticmethod
    def build_encoder(context: Context) -> ImageEncoder:
        return find_method(context.recipe.method).encoder(ExportConfig.from_recipe(context.recipe))

    def load(self, step: int, slots: range) -> PairBatch:
        positions = [step * self.settings.global_batch_size + slot for slot in slots]
        seeds = [(self.context.recipe.training_seed, position) for position in positions]
        return self.pairs.batch(list(map(self.pairs.training, positions)), seeds)

    def load_validation(self, samples: list[Pair]) -> PairBatch:
        seeds = [(self.context.recipe.seed, one.content.row, one.style.row) for one in samples]
        return self.pairs.batch(samples, seeds)

    def load_blank(self, size: int) -> PairBatch:
        side = self.context.recipe.resolution
        draws = self.latents.blank(size, side) | {"corners": torch.rand(size, CROPS, 2)}
        content, style, recoloured = torch.rand(3, size, 3, side, side)
        rebuilds_style = torch.ones(size, dtype=torch.bool)
        return PairBatch(
            [], content, style, draws, rebuilds_style, recoloured, draws, torch.arange(size)
        )

    def grid_images(self) -> tuple[list[InputImage], dict[str, InputImage]]:
        contents, styles = map(self._held_out_images, ROLES)
        return contents, {f"style {number}": one for number, one in enumerate(styles, 1)}

    def grid_conditioning(self, adapter: Any, row: int, requests: list[Request]) -> dict[str, Any]:
        device, guided = self.backbone.device, self.context.recipe.sampling.guidance > 1
        options = TransferOptions()
        return prepare_conditioning(adapter, self.encoder, device, requests, [1], options, guided)

    def _held_out_images(self, role: str) -> list[InputImage]:
        sample_ids = self.pairs.held_out(role, "validation")[: self.settings.sample_images]
        views = (self.pairs.readers[role].read(one, 0)[0]["pixels"] for one in sample_ids)
        return [InputImage(to_image(view), self.context.recipe.resolution) for view in views]
