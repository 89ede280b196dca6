"""Scores that need no pretrained weights of their own."""

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, normalize
from torchvision.transforms.v2.functional import gaussian_blur, rgb_to_grayscale
lazy from sklearn.metrics import calinski_harabasz_score, silhouette_score

EDGE_SIDE = 64  # Edges are taken at this size, where brushwork averages out.


def structure_similarity(first: Tensor, second: Tensor) -> Tensor:
    """The correlation of two images' edge maps, for (B, 3, H, W): 1 if alike, 0 if unrelated."""
    return (edge_maps(first) * edge_maps(second)).sum(1)


def edge_maps(pixels: Tensor) -> Tensor:
    """Centred unit vectors (B, cells), in which neither colour nor contrast counts."""
    grey = adaptive_avg_pool2d(rgb_to_grayscale(pixels), min(EDGE_SIDE, *pixels.shape[-2:]))
    strength = torch.hypot(*torch.gradient(grey, dim=(-2, -1)))
    strength = gaussian_blur(strength, [3, 3]).flatten(1)
    return normalize(strength - strength.mean(1, keepdim=True), dim=1)


def nearest_style(result: Tensor, renderings: Tensor) -> int:
    """Which of its content's `renderings` (L, 3, H, W) a `result` (3, H, W) is nearest in RGB."""
    return int((renderings - result).square().mean((1, 2, 3)).argmin())


def silhouette(embeddings: Tensor, labels: Tensor) -> float:
    """How well `embeddings` cluster by label, from -1 to 1, by cosine distance."""
    return float(silhouette_score(embeddings.numpy(), labels.numpy(), metric="cosine"))


def retrieval_rate(queries: Tensor, gallery: Tensor, answers: Tensor) -> float:
    """The share of `queries` whose nearest in `gallery`, by cosine, is the one `answers` names."""
    nearest = (normalize(queries, dim=-1) @ normalize(gallery, dim=-1).T).argmax(1)
    return (nearest == answers).float().mean().item()


def calinski_harabasz(embeddings: Tensor, labels: Tensor) -> float:
    """The spread between clusters over that within them, for `embeddings` at unit length."""
    return float(calinski_harabasz_score(normalize(embeddings, dim=-1).numpy(), labels.numpy()))
