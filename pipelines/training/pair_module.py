"""The Lightning module of a method that trains on pairs: its batches, validation and samples."""

from typing import Any

from lightning.pytorch.utilities import move_data_to_device
from PIL import Image
from torch import Tensor

from scadapter.data.batches import LatentShape
from scadapter.data.grouping import in_batches
from scadapter.data.pairs import ROLES, PairBatch, Pairs
from scadapter.data.pixels import to_image
from scadapter.data.shards import Place
from scadapter.models.backbone import Backbone
from scadapter.models.controls import Controls
from scadapter.models.pictures import Picture
from scadapter.models.steering import ImageEncoder, StyleAdapter
from scadapter.models.transfer import Transfer
from scadapter.pipelines.running import stopping
from scadapter.pipelines.running.context import Context
from scadapter.pipelines.running.split import read_withheld
from scadapter.pipelines.trainers import Loader
from scadapter.pipelines.training.grid import shared_grid
from scadapter.pipelines.training.module import MethodModule


class PairModule(MethodModule):
    encoder: ImageEncoder

    def __init__(
        self, context: Context, backbone: Backbone, adapter: StyleAdapter, encoder: ImageEncoder
    ) -> None:
        super().__init__(context, backbone, adapter)
        vars(self)["encoder"] = encoder  # Not as a submodule: it is frozen.
        latents, withheld = LatentShape(*backbone.latent_shape), read_withheld(context.folder)
        self.pairs = Pairs(context.run, context.recipe, latents, withheld.images)

    def sample_losses(self, adapter: Any, batch: PairBatch, training: bool) -> dict[str, Tensor]:
        """Each sample's value of each term. In `training`, one without weight may be left out."""
        raise NotImplementedError

    def load(self, step: int, slots: range) -> PairBatch:
        positions = [step * self.settings.global_batch_size + slot for slot in slots]
        seeds = [(self.context.recipe.training_seed, position) for position in positions]
        return self.pairs.batch(list(map(self.pairs.training, positions)), seeds)

    def losses(self, batch: PairBatch) -> dict[str, Tensor]:
        losses = self.sample_losses(self.adapter, batch, training=True)
        return {term: values.mean() for term, values in losses.items()}

    def validation_losses(self, adapter: Any) -> dict[str, float]:
        """It may take minutes, so on a signal it gives way to saving, and returns nothing."""
        recipe, team, pairs = self.context.recipe, self.context.team, self.pairs.validation
        batches = in_batches(pairs[team.rank :: team.size], recipe.trainer.batch_size)
        sums = dict.fromkeys(self.TERMS, 0.0)

        def load(some: Any) -> PairBatch:
            return self.pairs.batch(some, [(recipe.seed, *pair) for pair in some])

        for batch in Loader(self.context, batches, load):
            if stopping.requested():
                break
            losses = self.sample_losses(adapter, move_data_to_device(batch, team.device), False)
            sums = {term: sums[term] + losses[term].sum().item() for term in sums}
        if team.any(stopping.requested()):
            return {}
        return {term: team.sum([total])[0] / len(pairs) for term, total in sums.items()}

    def sample_sheet(self, adapter: Any) -> Image.Image | None:
        recipe, count = self.context.recipe, self.settings.sample_images
        transfer = Transfer(self.backbone, adapter, self.encoder, recipe.sampling, Controls(), [1])
        contents, styles = (
            [
                self._picture(role, place)
                for place in self.pairs.held_out(role, "validation")[:count]
            ]
            for role in ROLES
        )
        references = {f"style {number}": one for number, one in enumerate(styles, 1)}
        return shared_grid(self.context, transfer, contents, references)

    def _picture(self, role: str, place: Place) -> Picture:
        pixels = self.pairs.readers[role].read(place, 0)[0]["pixels"]
        return Picture(to_image(pixels), self.context.recipe.resolution)
