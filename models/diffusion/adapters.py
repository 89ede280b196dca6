"""What every method gives the pipeline: an image encoder, and an adapter for the UNet."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

ImageFeatures = dict[str, Tensor]  # What a method keeps of a batch of pictures.


class Float32Module(nn.Module):
    """A module that is moved but never cast, since S(I) is a small difference of large vectors."""

    dtype = torch.float32

    def __init__(self) -> None:  # `nn.Module` would seem to take any arguments.
        super().__init__()

    @property
    def device(self) -> torch.device:
        return next(itertools.chain(self.parameters(), self.buffers()), torch.empty(0)).device

    def to(self, *arguments: Any, **options: Any) -> Self:
        kept: list[Any] = [None if isinstance(given, torch.dtype) else given for given in arguments]
        options.pop("dtype", None)
        return super().to(*kept, **options)


class ConditioningInputs(NamedTuple):
    """What an adapter is given for a batch of transfers. Each entry's features are of one image."""

    contents: Sequence[ImageFeatures]  # An empty one where there is no content image.
    styles: Sequence[Sequence[ImageFeatures]]  # The references of each transfer.
    weights: Sequence[float] = (1.0,)  # They sum to 1.
    omega: float = 1.0
    content_strength: float = 1.0
    style_strength: float = 1.0


class ImageEncoder(Float32Module, ABC):
    @abstractmethod
    def forward(self, pixels: Tensor, content: bool, style: bool) -> ImageFeatures:
        """The features of `pixels` (B, 3, H, W) that a `content`, a `style` or both need."""

    def trained(self) -> dict[str, Tensor]:
        """The encoder's trained tensors, which an export holds beside the adapter's."""
        return {}


class StyleAdapter(Float32Module, ABC):
    @abstractmethod
    def attach(self, unet: Any) -> None:
        """Make `unet` accept what `prepare_conditioning` returns, unless it does already."""

    @abstractmethod
    def detach(self, unet: Any) -> None:
        """Leave `unet` as it was before `attach`."""

    @abstractmethod
    def prepare_conditioning(self, inputs: ConditioningInputs, guided: bool) -> dict[str, Any]:
        """diffusers' `cross_attention_kwargs`. If `guided`, the unconditional half comes first."""
