"""The table of renderings, from which triplets are paired by key."""

from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

from scadapter.configs.schema import ORIGINAL
from scadapter.data.shards import Meta, Place, Shards


class Rendering(NamedTuple):
    place: Place
    content: str  # The key of the image that it was made from.
    style: str
    strength: float
    size: str  # Its bucket.


class Triplet(NamedTuple):
    content: Place  # I_C
    reference: Place  # I_S
    target: Place  # I_T
    omega: float


class Renderings:
    """One group of shards, in all or some `looks`, without the `rejected` keys.

    Each rendering is stored once.
    """

    def __init__(
        self,
        shards: Shards,
        group: str,
        rejected: Collection[str] = (),
        looks: Collection[str] = (),
    ) -> None:
        rows = [
            _as_rendering(place, meta)
            for place, meta in shards.scan(shards.catalogue(group))
            if meta["key"] not in rejected and (not looks or meta["style"] in looks)
        ]
        self.rows = sorted(rows, key=lambda row: (row.content, row.style))
        self.contents = sorted({row.content for row in rows})
        self._by_key = {(row.content, row.style): row for row in rows}
        self._references: dict[str, list[Rendering]] = defaultdict(list)
        for row in self.rows:
            if row.strength == 1:
                self._references[row.style].append(row)

    def get(self, content: str, style: str) -> Rendering:
        return self._by_key[content, style]

    def reference(self, target: Rendering, draw: int) -> Rendering:
        """A different image in the same style, at full strength, or the model learns to copy."""
        candidates = self._references[target.style]
        chosen = candidates[draw % len(candidates)]
        if chosen.content == target.content:
            others = len(candidates) - 1
            return candidates[(draw + 1 + draw // len(candidates) % others) % len(candidates)]
        return chosen

    def triplet(self, target: Rendering, draw: int) -> Triplet:
        content = self.get(target.content, ORIGINAL)
        reference = self.reference(target, draw)
        return Triplet(content.place, reference.place, target.place, target.strength)


def _as_rendering(place: Place, meta: Meta) -> Rendering:
    size = f"{meta['width']}x{meta['height']}"
    return Rendering(place, meta["content"], meta["style"], meta["strength"], size)
