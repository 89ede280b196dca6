"""CLIP's view of source images and of words, for choosing among images."""

from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from PIL import Image, ImageOps
from torch import Tensor

from scadapter.data.grouping import in_batches
from scadapter.data.imaging.pixels import to_tensor
from scadapter.models.scadapter.clip import Clip
from scadapter.models.scadapter.loading import load_clip
from scadapter.pipelines.runtime.trainers import Predictor


class Embedder(Predictor):
    @cached_property
    def clip(self) -> Clip:
        return load_clip(
            self.context.recipe.models.location("clip"), self.context.dist.device, text=True
        )

    def predict_step(self, pixels: Tensor) -> Tensor:
        return self.clip.embed_images(pixels).cpu()

    def images[Item](self, items: Sequence[Item], load: Callable[[Item], Image.Image]) -> Tensor:
        """The normalised CLIP embedding of each item's image: (N, embedding)."""
        size = (self.context.recipe.resolution,) * 2

        def squares(batch: list[Item]) -> Tensor:
            return torch.stack([to_tensor(ImageOps.fit(load(item), size)) for item in batch])

        batches = in_batches(items, self.context.recipe.trainer.batch_size)
        return torch.cat(self.over(batches, squares))

    def texts(self, texts: Sequence[str]) -> Tensor:
        return self.clip.embed_texts(texts).cpu()
