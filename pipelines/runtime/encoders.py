"""The frozen encoders, as both the cache and live training run them."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from scadapter.configs.errors import UserError
from scadapter.configs.frozen_models import ModelsConfig
from scadapter.data.datasets.reader import Tensors
from scadapter.models.diffusion.backbone import encode_moments, load_vae
from scadapter.models.scadapter.clip import Clip, ClipFeatures
from scadapter.models.scadapter.loading import load_clip


class FrozenEncoders:
    """The VAE and CLIP in fp32. They are loaded only if pixels come, and not for cached samples."""

    def __init__(self, models: ModelsConfig, device: torch.device) -> None:
        self.models, self.device = models, device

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

    def features(self, images: Tensors) -> ClipFeatures:
        if "pixels" not in images:
            return ClipFeatures(images["colour"], images["grey"])
        return ClipFeatures(
            *(_finite(part, "CLIP") for part in self.clip.features(images["pixels"]))
        )

    def features_of_each(self, images: list[Tensors]) -> ClipFeatures:
        """The features of single images, which may differ in size, as one batch."""
        batches = ({key: value[None] for key, value in image.items()} for image in images)
        return ClipFeatures(*map(torch.cat, zip(*map(self.features, batches), strict=True)))


def _finite(values: Tensor, model: str) -> Tensor:
    if not values.isfinite().all():
        raise UserError(f"The {model} gave non-finite values. Check its weights, under `models`.")
    return values
