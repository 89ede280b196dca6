"""The split of CLIP's image space into content and style (Section 3.1)."""

from typing import NamedTuple

import torch
from torch import Tensor

from scadapter.configs.training import ContentSource
from scadapter.models.diffusion.adapters import ImageEncoder, ImageFeatures
from scadapter.models.scadapter.clip import Clip, ClipFeatures, to_grey
from scadapter.models.scadapter.patches import components

PROJECTOR, BASIS = (
    "content_projector",
    "patch_basis",
)  # In an export, beside the adapter's own keys.


class Extractors(NamedTuple):
    """C(I) and S(I), from CLIP's features and two projectors of shape (width, embedding)."""

    pretrained: Tensor
    tuned: Tensor
    source: ContentSource = "grey"
    basis: Tensor | None = None  # For the patch statistics.

    def to(self, device: torch.device) -> Extractors:
        basis = None if self.basis is None else self.basis.to(device)
        return Extractors(self.pretrained.to(device), self.tuned.to(device), self.source, basis)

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

    def descriptor(self, features: ClipFeatures) -> Tensor:
        """What the adapter is told of a style: S(I), and after it any patch statistics."""
        if self.basis is None:
            return self.style(features)
        assert features.patches is not None
        return torch.cat([self.style(features), components(features.patches, self.basis)], -1)


class ClipEncoder(ImageEncoder):
    """From pixels to C(I), S(I) and the descriptor, for a trained adapter."""

    content_projector: Tensor
    patch_basis: Tensor | None

    def __init__(self, clip: Clip, source: ContentSource, patch_statistics: int = 0) -> None:
        super().__init__()
        self.clip, self.source, self.size = clip, source, clip.projector.shape[1]
        self.register_buffer(PROJECTOR, clip.projector.clone())
        basis = torch.zeros(clip.patch_width + 1, patch_statistics) if patch_statistics else None
        self.register_buffer(BASIS, basis)

    def trained(self) -> dict[str, Tensor]:
        return dict(self.named_buffers(recurse=False))

    def forward(self, pixels: Tensor, content: bool, style: bool) -> ImageFeatures:
        """A content at omega = 1 needs no style of its own, which saves one of CLIP's passes."""
        clip, basis = self.clip, self.patch_basis
        extractors = Extractors(clip.projector, self.content_projector, self.source, basis)
        grey = clip.pooled(to_grey(pixels)) if self.source == "grey" else None
        if style and basis is not None:
            colour, patches = clip.pooled_with_patches(pixels)
        else:
            colour, patches = clip.pooled(pixels) if style or grey is None else grey, None
        features = ClipFeatures(colour, colour if grey is None else grey, patches)
        parts = ("content", "style", "descriptor", "embedding") if style else ("content",)
        return {part: getattr(extractors, part)(features) for part in parts}
