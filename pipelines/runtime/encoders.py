"""The frozen encoders, as both the cache and live training run them."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from scadapter.configs.errors import UserError
from scadapter.configs.recipe import Recipe
from scadapter.data.datasets.reader import Tensors
from scadapter.models.diffusion.backbone import encode_moments
from scadapter.models.diffusion.pretrained import load_vae
from scadapter.models.scadapter.clip import Clip, ClipFeatures
from scadapter.models.scadapter.loading import load_clip


class FrozenEncoders:
    """The VAE and CLIP in fp32. They are loaded only if pixels come, and not for cached samples."""

    def __init__(self, recipe: Recipe, device: torch.device) -> None:
        self.models, self.device = recipe.models, device
        self.has_patches = recipe.extractor.patch_statistics > 0

    @cached_property
    def vae(self) -> Any:
        return load_vae(self.models).to(self.device)

    @cached_property
    def clip(self) -> Clip:
        return load_clip(self.models.location("clip"), self.device)

    def moments(self, images: Tensors) -> Tensor:
        if "pixels" not in images:
            return images["moments"]
        return _finite(encode_moments(self.vae, images["pixels"]).half(), "VAE")

    def embeddings(self, images: Tensors) -> Tensors:
        """CLIP's features as the cache holds them."""
        if "pixels" not in images:
            return {key: images[key] for key in ClipFeatures._fields if key in images}
        colour, grey, patches = self.clip.features(images["pixels"], self.has_patches)
        found = {"colour": colour, "grey": grey}
        found |= {} if patches is None else {"patches": patches.half()}
        return {key: _finite(value, "CLIP") for key, value in found.items()}

    def features(self, images: Tensors) -> ClipFeatures:
        found = self.embeddings(images)
        patches = found["patches"].float() if self.has_patches else None
        return ClipFeatures(found["colour"], found["grey"], patches)

    def features_of_each(self, images: list[Tensors]) -> ClipFeatures:
        """The features of single images, which may differ in size, as one batch."""
        each = [self.embeddings({k: v[None] for k, v in image.items()}) for image in images]
        return self.features({key: torch.cat([one[key] for one in each]) for key in each[0]})


def _finite(values: Tensor, model: str) -> Tensor:
    if not values.isfinite().all():
        raise UserError(f"The {model} gave non-finite values. Check its weights, under `models`.")
    return values
