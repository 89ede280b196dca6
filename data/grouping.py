"""Cutting a list into batches."""

from collections.abc import Callable, Sequence
from itertools import batched


def in_batches[Item](
    items: Sequence[Item], size: int, kind: Callable[[Item], object] = lambda _: None
) -> list[list[Item]]:
    """Batches of at most `size`, each of one `kind`."""
    groups: dict[object, list[Item]] = {}
    for item in items:
        groups.setdefault(kind(item), []).append(item)
    return [list(one) for group in groups.values() for one in batched(group, size, strict=False)]
