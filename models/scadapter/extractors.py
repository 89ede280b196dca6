"""The split of CLIP's image space into content and style (Section 3.1)."""

from typing import NamedTuple

import torch
from torch import Tensor

from scadapter.configs.training import ContentSource
from scadapter.models.diffusion.adapters import ImageEncoder, ImageFeatures
from scadapter.models.scadapter.clip import Clip, ClipFeatures, to_grey

PROJECTOR = "content_projector"  # In an export, beside the adapter's own keys.


class Extractors(NamedTuple):
    """C(I) and S(I), from CLIP's features and two projectors of shape (width, embedding)."""

    pretrained: Tensor
    tuned: Tensor
    source: ContentSource = "grey"

    def to(self, device: torch.device) -> Extractors:
        return Extractors(self.pretrained.to(device), self.tuned.to(device), self.source)

    def embedding(self, features: ClipFeatures) -> Tensor:
        """CLIP(I), not normalised."""
        return features.colour @ self.pretrained

    def content(self, features: ClipFeatures) -> Tensor:
        """C(I): the grey image through the fine-tuned projector."""
        if self.source == "none":
            return self.embedding(features)
        return getattr(features, self.source) @ self.tuned

    def style(self, features: ClipFeatures) -> Tensor:
        """Eq. 1: S(I) = CLIP(I) - C(I). A small difference of large vectors, hence fp32."""
        if self.source == "none":
            return self.embedding(features)
        return self.embedding(features) - self.content(features)


class ClipEncoder(ImageEncoder):
    """From pixels to C(I) and S(I), for a trained adapter."""

    content_projector: Tensor

    def __init__(self, clip: Clip, source: ContentSource) -> None:
        super().__init__()
        self.clip, self.source, self.size = clip, source, clip.projector.shape[1]
        self.register_buffer(PROJECTOR, clip.projector.clone())

    def trained(self) -> dict[str, Tensor]:
        return {PROJECTOR: self.content_projector}

    def forward(self, pixels: Tensor, content: bool, style: bool) -> ImageFeatures:
        """A content at omega = 1 needs no style of its own, which saves one of CLIP's passes."""
        extractors = Extractors(self.clip.projector, self.content_projector, self.source)
        in_colour = self.source != "grey"
        first = self.clip.pooled(pixels if in_colour else to_grey(pixels))
        features = ClipFeatures(
            self.clip.pooled(pixels) if style and not in_colour else first, first
        )
        encoded = {"content": extractors.content(features)}
        if style:
            encoded |= {"style": extractors.style(features)}
            encoded |= {"embedding": extractors.embedding(features)}
        return encoded
