"""A score as it is stored: its value, its interval, and all that is needed to take it again."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

VERSION = 1
RESAMPLES = 400
Score = dict[str, Any]


def bootstrap(statistic: Callable[..., float], *sizes: int) -> tuple[float, list[float] | None]:
    """`statistic` of one index for each of `sizes`, on all items, with its 95% interval.

    Results that share a content or a style are not independent, so contents and styles are drawn
    again, not pairs. Repeats bias FID and the silhouette, so the interval is moved by that bias.
    """
    value = statistic(*map(torch.arange, sizes))
    if max(sizes) < 2:
        return value, None
    rng = np.random.default_rng(0)
    values = np.array(
        [
            statistic(*(torch.from_numpy(rng.integers(size, size=size)) for size in sizes))
            for _ in range(RESAMPLES)
        ]
    )
    values = values[np.isfinite(values)]
    bounds = value - values.mean() + np.percentile(values, [2.5, 97.5])
    # Moved, it could reach what the statistic cannot, such as a share below 0.
    return value, bounds.clip(min(value, values.min()), max(value, values.max())).tolist()


def score(
    value: float | None,
    interval: list[float] | None,
    count: int,
    protocol: str,
    method: str,
    weights: Mapping[str, str] | None = None,
) -> Score:
    return {
        "value": value,
        "n": count,
        "method": method,
        "interval": interval,
        "protocol": protocol,
        "weights": dict(weights or {}),
        "version": VERSION,
    }


def not_computed(reason: str, protocol: str, method: str) -> Score:
    return score(None, None, 0, protocol, method) | {"not_computed": reason}
