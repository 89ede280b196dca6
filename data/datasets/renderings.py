"""The table of renderings, from which triplets are paired by key."""

from collections import defaultdict
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

from scadapter.configs.triplets import ORIGINAL
from scadapter.data.storage.shards import Meta, SampleId, Shards, references_of


class Rendering(NamedTuple):
    sample_id: SampleId
    content: str  # The key of the image that it was made from.
    style: str
    strength: float
    size: str  # Its bucket.
    reference: SampleId | None = None  # Its own I_S, if it was made after one.


class Triplet(NamedTuple):
    content: SampleId  # I_C
    reference: SampleId  # I_S
    target: SampleId  # I_T
    omega: float


class Renderings:
    """One group of shards, or those of its renderings that `keep` takes. Each is stored once."""

    def __init__(
        self,
        shards: Shards,
        group: str,
        keep: Callable[[Meta], bool] = lambda _: True,
        medium: Callable[[Rendering], object] = lambda _: None,
    ) -> None:
        """A target takes its references from the renderings that have the same `medium`."""
        samples = shards.scan(shards.catalogue(group))
        rows = [_as_rendering(sample_id, meta) for sample_id, meta in samples if keep(meta)]
        self.rows = sorted(rows, key=lambda row: (row.content, row.style))
        self.contents = sorted({row.content for row in rows})
        self._by_key, self._medium = {(row.content, row.style): row for row in rows}, medium
        self._references: dict[object, list[Rendering]] = defaultdict(list)
        for row in self.rows:
            if row.strength == 1 and not row.reference:
                self._references[row.style, medium(row)].append(row)

    @cached_property
    def targets(self) -> list[Rendering]:
        """The renderings that can be an I_T: they are styled, and they have a reference.

        An untouched image is none. Under another one as reference, it would teach the adapter to
        leave a photo as it is when it is shown a painting.
        """
        return [
            row
            for row in self.rows
            if row.reference
            or (row.style != ORIGINAL and len(self._candidates(row)) > (row.strength == 1))
        ]

    def get(self, content: str, style: str) -> Rendering:
        return self._by_key[content, style]

    def reference(self, target: Rendering, draw: int) -> Rendering:
        """Draw an I_S: another image in the target's style, or the model would learn to copy."""
        candidates = self._candidates(target)
        chosen = candidates[draw % len(candidates)]
        if chosen.content == target.content:
            others = len(candidates) - 1
            return candidates[(draw + 1 + draw // len(candidates) % others) % len(candidates)]
        return chosen

    def triplet(self, target: Rendering, draw: int) -> Triplet:
        content = self.get(target.content, ORIGINAL)
        reference = target.reference or self.reference(target, draw).sample_id
        return Triplet(content.sample_id, reference, target.sample_id, target.strength)

    def _candidates(self, target: Rendering) -> list[Rendering]:
        return self._references[target.style, self._medium(target)]


def _as_rendering(sample_id: SampleId, meta: Meta) -> Rendering:
    size = f"{meta['width']}x{meta['height']}"
    reference = (
        SampleId(references_of(sample_id.shard), sample_id.row) if "reference" in meta else None
    )
    return Rendering(sample_id, meta["content"], meta["style"], meta["strength"], size, reference)
