"""CLIP's image space, and its split into content and style (Section 3.1)."""

from collections.abc import Sequence
from typing import NamedTuple

import open_clip
import torch
from diffusers.models.modeling_utils import no_init_weights
from torch import Tensor, nn
from torch.nn.functional import normalize
from torchvision.transforms.v2 import functional as transforms

from scadapter.configs.errors import UserError
from scadapter.configs.schema import ContentSource
from scadapter.models import hub
from scadapter.models.backbone import CPU, loading
from scadapter.models.precision import tensor_cores
from scadapter.models.steering import Description, Float32Module, ImageEncoder

PROJECTOR = "content_projector"  # In an export, beside the adapter's own keys.


class Features(NamedTuple):
    """From just before CLIP's projector: (..., width), fp32."""

    colour: Tensor
    grey: Tensor


class Clip(Float32Module):
    """A frozen open_clip model with its last projector taken out."""

    projector: Tensor  # (width, embedding)

    def __init__(self, location: str, device: torch.device = CPU, text: bool = False) -> None:
        super().__init__()
        name = f"local-dir:{hub.locate(location, hub.OPEN_CLIP)}"
        with loading(location), no_init_weights():  # Every weight is then read from the file.
            model = open_clip.create_model(name, require_pretrained=True)
        model.eval().requires_grad_(False)
        self.register_buffer("projector", _take_projector(model.visual, location).to(device))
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
        with tensor_cores(self.device):
            return self._visual(pixels.contiguous(memory_format=torch.channels_last))

    def features(self, pixels: Tensor) -> Features:
        return Features(*self.pooled(torch.cat([pixels, _grey(pixels)])).chunk(2))

    def embed_images(self, pixels: Tensor) -> Tensor:
        """Unit vectors."""
        return normalize(self.pooled(pixels) @ self.projector, dim=-1)

    @torch.no_grad()
    def embed_texts(self, texts: Sequence[str]) -> Tensor:
        """Unit vectors. Needs `text=True`."""
        assert self._text
        model, tokenizer = self._text
        return model.encode_text(tokenizer(list(texts)).to(self.device), normalize=True)


def _grey(pixels: Tensor) -> Tensor:
    return transforms.rgb_to_grayscale(pixels, num_output_channels=3)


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
    source: ContentSource = "grey"

    def to(self, device: torch.device) -> Extractors:
        return Extractors(self.pretrained.to(device), self.tuned.to(device), self.source)

    def embedding(self, features: Features) -> Tensor:
        """CLIP(I), not normalised."""
        return features.colour @ self.pretrained

    def content(self, features: Features) -> Tensor:
        """C(I): the grey image through the fine-tuned projector."""
        if self.source == "none":
            return self.embedding(features)
        return getattr(features, self.source) @ self.tuned

    def style(self, features: Features) -> Tensor:
        """Eq. 1: S(I) = CLIP(I) - C(I). A small difference of large vectors, hence fp32."""
        if self.source == "none":
            return self.embedding(features)
        return self.embedding(features) - self.content(features)


class ClipEncoder(ImageEncoder):
    """From pixels to C(I) and S(I), for a trained adapter."""

    content_projector: Tensor

    def __init__(self, clip: Clip, source: ContentSource) -> None:
        super().__init__()
        self.clip, self.source = clip, source
        self.register_buffer(PROJECTOR, clip.projector.clone())

    def trained(self) -> dict[str, Tensor]:
        return {PROJECTOR: self.content_projector}

    def forward(self, pixels: Tensor, content: bool, style: bool) -> Description:
        """A content at omega = 1 needs no style of its own, which saves one of CLIP's passes."""
        extractors = Extractors(self.clip.projector, self.content_projector, self.source)
        in_colour = self.source != "grey"
        first = self.clip.pooled(pixels if in_colour else _grey(pixels))
        features = Features(self.clip.pooled(pixels) if style and not in_colour else first, first)
        described = {"content": extractors.content(features)}
        if style:
            described |= {"style": extractors.style(features)}
            described |= {"embedding": extractors.embedding(features)}
        return described
