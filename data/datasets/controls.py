"""What the ControlNet sees of a training sample's content."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from scadapter.data.datasets.reader import EDGES, SampleReader, unpack
from scadapter.data.storage.shards import SampleId, Shards


class ControlReader(NamedTuple):
    """Gives images (1 or 3, H, W). Edges are booleans, so that a worker hands over few bytes."""

    images: SampleReader  # The source's pixels,
    styled: SampleReader  # and the renderings'.
    prepare: Callable[[Tensor], Tensor]  # From a batch of pixels.
    cache: Shards | None = None  # Of the renderings, if the control images are edges.

    def of_source(self, sample_id: SampleId, view: int) -> Tensor:
        return self._from_pixels(self.images, sample_id, view)

    def of_original(self, sample_id: SampleId, view: int) -> Tensor:
        """A cache of release 0.2.0 has no edges."""
        if self.cache and EDGES in (record := unpack(self.cache.read(sample_id))):
            width = int(record["frame"][view, 5])
            bits = np.unpackbits(record[EDGES][view].numpy(), axis=-1, count=width)
            return torch.from_numpy(bits.view(bool))
        return self._from_pixels(self.styled, sample_id, view)

    def _from_pixels(self, reader: SampleReader, sample_id: SampleId, view: int) -> Tensor:
        return self.prepare(reader.read(sample_id, view)[0]["pixels"][None])[0]


def pack_edges(edges: Tensor) -> Tensor:
    """Eight pixels of a row to a byte."""
    return torch.from_numpy(np.packbits(edges.numpy(), axis=-1))
