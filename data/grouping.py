"""Cutting a list into batches."""

from collections.abc import Callable, Sequence
from typing import TypeVar

Item = TypeVar("Item")


def in_batches(
    items: Sequence[Item], size: int, kind: Callable[[Item], object] = lambda _: None
) -> list[list[Item]]:
    """Batches of at most `size`, each of one `kind`."""
    groups: dict[object, list[Item]] = {}
    for item in items:
        groups.setdefault(kind(item), []).append(item)
    return [group[i : i + size] for group in groups.values() for i in range(0, len(group), size)]
