"""Controllable Style Adaptive Instance Normalization (Eq. 2-4)."""

from torch import Tensor

EPSILON = 1e-5
# Eq. 2 keeps the reference's normalised tokens at any omega, and with them much of its style. Below
# the weakest strength that the triplets have, they fade into the content's own.
FADE_BELOW = 0.4


def statistics(tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Each channel's mean and standard deviation over the token axis of (..., tokens, width)."""
    variance = tokens.var(-2, correction=0, keepdim=True)
    return tokens.mean(-2, keepdim=True), (variance + EPSILON).sqrt()


def csadain(references: Tensor, weights: Tensor, own: Tensor, omega: Tensor) -> Tensor:
    """Eq. 2-4, on style tokens: S1 is `references` and S2 the content image's `own` style.

    `references` is (B, R, tokens, width), with `weights` (B, R) that sum to 1. `own` is
    (B, tokens, width) and `omega` (B,). Several references are mixed in their statistics and in
    their normalised tokens, so their order does not matter, and a single one gives Eq. 2 as it is.
    """
    mean, std = statistics(references)
    normalised, mean, std = (
        (weights[:, :, None, None] * part).sum(1) for part in ((references - mean) / std, mean, std)
    )
    own_mean, own_std = statistics(own)
    omega = omega[:, None, None]
    kept = (omega / FADE_BELOW).clamp(max=1)
    normalised = ((own - own_mean) / own_std).lerp(normalised, kept)
    mean = omega * mean + (1 - omega) * own_mean  # Eq. 3
    std = omega * std + (1 - omega) * own_std  # Eq. 4
    return std * normalised + mean  # Eq. 2
