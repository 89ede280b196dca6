"""One sample as training reads it: from the cache of encoded views, or as pixels."""

from typing import NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from scadapter.data.imaging.pixels import to_tensor
from scadapter.data.imaging.views import Views
from scadapter.data.storage.shards import Meta, Record, SampleId, Shards

Tensors = dict[str, Tensor]
EDGES = "edges"  # Only an untouched image among the renderings has them.


class SampleReader(NamedTuple):
    """Gives SDXL's time ids as `frame`, with `pixels` or else `moments`, `colour` and `grey`."""

    shards: Shards
    views: Views

    def read(self, sample_id: SampleId, view: int) -> tuple[Tensors, Meta]:
        record = self.shards.read(sample_id)
        if record.suffix == "safetensors":
            tensors = unpack(record).items()
            return {key: value[view] for key, value in tensors if key != EDGES}, record.meta
        return take_views(record, self.views, [view])[0], record.meta


def take_views(record: Record, views: Views, numbers: list[int]) -> list[Tensors]:
    image = record.image()
    taken = [views.take(image, record.meta, number) for number in numbers]
    return [
        {"pixels": to_tensor(view.pixels), "frame": torch.tensor(view.time_ids)} for view in taken
    ]


def pack(meta: Meta, tensors: Tensors) -> Record:
    """A cache record. Each of `tensors` has the views on its first axis."""
    stored = {key: value.cpu().contiguous().clone() for key, value in tensors.items()}
    return Record(meta, "safetensors", safetensors.torch.save(stored))


def unpack(record: Record) -> Tensors:
    return safetensors.torch.load(record.payload)
