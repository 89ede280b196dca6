"""Our addition to S(I): the principal components of the statistics of CLIP's patch tokens.

S(I) tells what kind of picture a reference is, and holds only half of its palette and texture.
A basis is (statistics + 1, components), with the offset as its last row.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

_ENERGY = 4.0  # Of the components, over that of S(I), so that they count alike with any CLIP.


def fit_basis(statistics: Tensor, styles: Tensor, count: int) -> Tensor:
    """The basis of `count` components for some images' `statistics`, beside their S(I)."""
    mean, std = statistics.mean(0), statistics.std(0)
    std = std + 0.01 * std.mean() + 1e-6
    standard = (statistics - mean) / std
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        _, sizes, axes = torch.svd_lowrank(standard, min(2 * count, *standard.shape), niter=4)
    # Halfway to white: small components become learnable, and their noise does not take over.
    axes = (axes / (sizes + 1e-3 * sizes[0] + 1e-6).sqrt())[:, :count]
    gain = _ENERGY**0.5 * styles.norm() / (standard @ axes).norm().clamp(min=1e-6)
    weights = gain * axes / std[:, None]
    return pad(torch.cat([weights, -mean[None] @ weights]), [0, count - axes.shape[1]])


def components(statistics: Tensor, basis: Tensor) -> Tensor:
    return statistics @ basis[:-1] + basis[-1]
