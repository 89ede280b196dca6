"""A frozen CLIP model, opened just before its last projector."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import open_clip
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize
from torchvision.transforms.v2 import functional as transforms

from scadapter.configs.errors import UserError
from scadapter.models.diffusion.adapters import Float32Module
from scadapter.models.diffusion.precision import tensor_cores


class ClipFeatures(NamedTuple):
    """An image's features in colour and in grey, before the projector: (..., width), fp32."""

    colour: Tensor
    grey: Tensor


class Clip(Float32Module):
    """A frozen open_clip model with its last projector taken out."""

    projector: Tensor  # (width, embedding)

    def __init__(self, model: Any, tokenizer: Any = None) -> None:
        """The text tower is kept only if there is a `tokenizer`."""
        super().__init__()
        self.register_buffer("projector", _take_projector(model.visual))
        self._preprocess = open_clip.get_model_preprocess_cfg(model)
        self._visual = model.visual
        self._text = (model, tokenizer) if tokenizer else None

    @torch.no_grad()
    def pooled(self, pixels: Tensor) -> Tensor:
        """`pixels` is (B, 3, H, W) in [0, 1], of any size. CLIP sees the centre square."""
        size = self._preprocess["size"]
        size = [size, size] if isinstance(size, int) else list(size)
        bicubic = transforms.InterpolationMode.BICUBIC
        pixels = transforms.resize(pixels.to(self.device, torch.float32), [max(size)], bicubic)
        pixels = transforms.center_crop(pixels.clamp(0, 1), size)
        mean, std = self._preprocess["mean"], self._preprocess["std"]
        pixels = transforms.normalize(pixels, mean, std)
        with tensor_cores(self.device):
            return self._visual(pixels.contiguous(memory_format=torch.channels_last))

    def features(self, pixels: Tensor) -> ClipFeatures:
        return ClipFeatures(*self.pooled(torch.cat([pixels, to_grey(pixels)])).chunk(2))

    def embed_images(self, pixels: Tensor) -> Tensor:
        """The normalised embeddings of `pixels`: (B, embedding)."""
        return normalize(self.pooled(pixels) @ self.projector, dim=-1)

    @torch.no_grad()
    def embed_texts(self, texts: Sequence[str]) -> Tensor:
        """The normalised embeddings of `texts`: (N, embedding)."""
        assert self._text
        model, tokenizer = self._text
        return model.encode_text(tokenizer(list(texts)).to(self.device), normalize=True)


def to_grey(pixels: Tensor) -> Tensor:
    return transforms.rgb_to_grayscale(pixels, num_output_channels=3)


def _take_projector(visual: nn.Module) -> Tensor:
    """open_clip's own ViTs keep it in `proj`, and timm trunks in `head.proj`."""
    own = getattr(visual, "proj", None)
    if isinstance(own, nn.Parameter):
        visual.register_parameter("proj", None)
        return own.detach()
    linear = getattr(getattr(visual, "head", None), "proj", None)
    if isinstance(linear, nn.Linear) and linear.bias is None:
        visual.set_submodule("head.proj", nn.Identity())
        return linear.weight.detach().T.contiguous()
    raise UserError("models.clip does not end in a linear projector. Use a ViT.")
