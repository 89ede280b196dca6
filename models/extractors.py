"""CLIP's image space, and its split into content and style (Section 3.1)."""

from collections.abc import Sequence
from typing import NamedTuple

import open_clip
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize
from torchvision.transforms.v2 import functional as transforms

from scadapter.configs.errors import UserError
from scadapter.models import hub
from scadapter.models.backbone import CPU, loading


class Features(NamedTuple):
    """From just before CLIP's projector: (..., width), fp32."""

    colour: Tensor
    grey: Tensor


class Clip:
    """A frozen open_clip model with its last projector taken out. It always runs in fp32."""

    def __init__(self, location: str, device: torch.device = CPU, text: bool = False) -> None:
        name = f"local-dir:{hub.locate(location, hub.OPEN_CLIP)}"
        with loading(location):
            model = open_clip.create_model(name, require_pretrained=True)
        model.eval().requires_grad_(False)
        self.device = device
        self.projector = _take_projector(model.visual, location).to(device)  # (width, embedding)
        self._preprocess = open_clip.get_model_preprocess_cfg(model)
        self._visual = model.visual.to(device)
        self._text = (model.to(device), open_clip.get_tokenizer(name)) if text else None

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
        return self._visual(pixels.contiguous(memory_format=torch.channels_last))

    def features(self, pixels: Tensor) -> Features:
        grey = transforms.rgb_to_grayscale(pixels, num_output_channels=3)
        return Features(*self.pooled(torch.cat([pixels, grey])).chunk(2))

    def embed_images(self, pixels: Tensor) -> Tensor:
        """Unit vectors."""
        return normalize(self.pooled(pixels) @ self.projector, dim=-1)

    @torch.no_grad()
    def embed_texts(self, texts: Sequence[str]) -> Tensor:
        """Unit vectors. Needs `text=True`."""
        assert self._text
        model, tokenizer = self._text
        return model.encode_text(tokenizer(list(texts)).to(self.device), normalize=True)


def _take_projector(visual: nn.Module, location: str) -> Tensor:
    """open_clip's own ViTs keep it in `proj`, and timm trunks in `head.proj`."""
    own = getattr(visual, "proj", None)
    if isinstance(own, nn.Parameter):
        visual.register_parameter("proj", None)
        return own.detach()
    linear = getattr(getattr(visual, "head", None), "proj", None)
    if isinstance(linear, nn.Linear) and linear.bias is None:
        visual.set_submodule("head.proj", nn.Identity())
        return linear.weight.detach().T.contiguous()
    raise UserError(f"{location} does not end in a linear projector. Use a ViT for models.clip.")


class Extractors(NamedTuple):
    """Both projectors are (width, embedding)."""

    pretrained: Tensor
    tuned: Tensor

    def to(self, device: torch.device) -> "Extractors":
        return Extractors(self.pretrained.to(device), self.tuned.to(device))

    def embedding(self, features: Features) -> Tensor:
        """CLIP(I), not normalised."""
        return features.colour @ self.pretrained

    def content(self, features: Features) -> Tensor:
        """C(I): the grey image through the fine-tuned projector."""
        return features.grey @ self.tuned

    def style(self, features: Features) -> Tensor:
        """Eq. 1: S(I) = CLIP(I) - C(I). A small difference of large vectors, hence fp32."""
        return self.embedding(features) - self.content(features)
