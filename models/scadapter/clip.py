"""A frozen CLIP model, opened just before its last projector."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize
from torchvision.transforms.v2 import functional as transforms

from scadapter.configs.errors import UserError
from scadapter.models.diffusion.adapters import Float32Module
from scadapter.models.diffusion.precision import tensor_cores
from scadapter.models.layers.adain import channel_statistics
from scadapter.models.scadapter.quick_open_clip import open_clip

_PATCH_DEPTHS = (1 / 12, 1 / 4, 1 / 2)  # Early blocks hold palette and texture, and little subject.


class ClipFeatures(NamedTuple):
    """An image's features in colour and in grey, before the projector: (..., width), fp32."""

    colour: Tensor
    grey: Tensor
    patches: Tensor | None = None  # The statistics of its patch tokens, if they were asked for.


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

    @property
    def patch_width(self) -> int:
        return 2 * len(self._patch_blocks()) * len(self.projector)

    @torch.no_grad()
    def pooled(self, pixels: Tensor) -> Tensor:
        """`pixels` is (B, 3, H, W) in [0, 1], of any size. CLIP sees the centre square."""
        with tensor_cores(self.device):
            return self._visual(self._as_input(pixels))

    @torch.no_grad()
    def pooled_with_patches(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """From the same pass, also the mean and deviation of the patch tokens at three depths."""
        with tensor_cores(self.device):
            seen = self._visual.forward_intermediates(self._as_input(pixels), self._patch_blocks())
        statistics = [channel_statistics(maps).flatten(1) for maps in seen["image_intermediates"]]
        return seen["image_features"], torch.cat(statistics, 1)

    def _patch_blocks(self) -> list[int]:
        if not isinstance(self._visual, open_clip.transformer.VisionTransformer):
            raise UserError(
                "extractor.patch_statistics needs one of open_clip's own ViTs as models.clip. "
                "Use one, or set it to 0."
            )
        depth = len(self._visual.transformer.resblocks)
        return sorted({max(1, round(share * depth)) - 1 for share in _PATCH_DEPTHS})

    def _as_input(self, pixels: Tensor) -> Tensor:
        size = self._preprocess["size"]
        size = [size, size] if isinstance(size, int) else list(size)
        bicubic = transforms.InterpolationMode.BICUBIC
        pixels = transforms.resize(pixels.to(self.device, torch.float32), [max(size)], bicubic)
        pixels = transforms.center_crop(pixels.clamp(0, 1), size)
        mean, std = self._preprocess["mean"], self._preprocess["std"]
        return transforms.normalize(pixels, mean, std).contiguous(memory_format=torch.channels_last)

    def features(self, pixels: Tensor, patches: bool = False) -> ClipFeatures:
        both = torch.cat([pixels, to_grey(pixels)])
        if not patches:
            return ClipFeatures(*self.pooled(both).chunk(2))
        pooled, statistics = self.pooled_with_patches(both)
        colour, grey = pooled.chunk(2)
        return ClipFeatures(colour, grey, statistics[: len(pixels)])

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
