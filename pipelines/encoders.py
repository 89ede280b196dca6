"""The frozen encoders, as both the cache and live training run them."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from scadapter.configs.errors import UserError
from scadapter.configs.schema import Models
from scadapter.data.cache import Tensors
from scadapter.models.backbone import encode_moments, load_vae
from scadapter.models.extractors import Clip, Features


class Encoders:
    """In fp32, and loaded only if pixels come. Each method takes pixels or what the cache holds."""

    def __init__(self, models: Models, device: torch.device) -> None:
        self.models, self.device = models, device

    @cached_property
    def vae(self) -> Any:
        return load_vae(self.models).to(self.device)

    @cached_property
    def clip(self) -> Clip:
        return Clip(self.models.location("clip"), self.device)

    def moments(self, images: Tensors) -> Tensor:
        if "pixels" not in images:
            return images["moments"]
        return _finite(encode_moments(self.vae, images["pixels"]).half(), "VAE")

    def features(self, images: Tensors) -> Features:
        if "pixels" not in images:
            return Features(images["colour"], images["grey"])
        return Features(*(_finite(part, "CLIP") for part in self.clip.features(images["pixels"])))

    def features_of_each(self, images: list[Tensors]) -> Features:
        """For single images that may differ in size."""
        batches = ({key: value[None] for key, value in image.items()} for image in images)
        return Features(*map(torch.cat, zip(*map(self.features, batches), strict=True)))


def _finite(values: Tensor, model: str) -> Tensor:
    if not values.isfinite().all():
        raise UserError(f"The {model} gave non-finite values. Check its weights, under `models`.")
    return values
