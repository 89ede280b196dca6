"""Run the frozen encoders once. Each source shard gets a cache shard of the same name and order."""

import itertools
from typing import Any

import torch
from safetensors.torch import save
from torch.utils.data import default_collate

from scadapter.configs.triplets import ORIGINAL
from scadapter.data.datasets.controls import pack_edges
from scadapter.data.datasets.reader import EDGES, Tensors, pack, take_views
from scadapter.data.grouping import in_batches
from scadapter.data.storage.files import write_bytes
from scadapter.data.storage.shards import (
    HELD_OUT,
    REFERENCES,
    RENDERINGS,
    TRAIN,
    Meta,
    Record,
    SampleId,
    Shards,
    bucket_name,
)
from scadapter.models.diffusion.sampling import find_edges
from scadapter.pipelines.runtime.context import Context
from scadapter.pipelines.runtime.encoders import FrozenEncoders
from scadapter.pipelines.runtime.run_files import PROJECTOR
from scadapter.pipelines.runtime.trainers import Predictor


def work(context: Context) -> None:
    cache, encoder = context.shards(), CacheEncoder(context)
    sources = _sources(context).items()
    units = [(shards, name) for group, shards in sources for name in shards.catalogue(group)]
    if context.part[0] == 0 and not (context.folder / PROJECTOR).exists():
        projector = encoder.encoders.clip.projector.cpu()
        write_bytes(context.folder / PROJECTOR, save({"pretrained": projector}))

    def is_done(unit: tuple[Shards, str]) -> bool:
        """A source shard that was made again may have other rows."""
        return cache.holds(unit[1], unit[0].keys(unit[1]))

    for shards, name in context.pending(units, is_done, "shards"):
        cache.write(name, encoder.encode(shards, name))


def finish(context: Context) -> dict[str, Any]:
    cache = context.shards()
    groups = {group: list(shards.catalogue(group)) for group, shards in _sources(context).items()}
    cache.write_catalogue(groups, context.buckets)
    counts = {group: cache.count(group) for group in groups}
    return counts | {"views": context.recipe.encode.views}


def _sources(context: Context) -> dict[str, Shards]:
    sources = dict.fromkeys((HELD_OUT, RENDERINGS, REFERENCES), context.shards("triplets"))
    if context.recipe.encode.training_set:
        sources[TRAIN] = context.shards("curate")
    return sources


class CacheEncoder(Predictor):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.encoders = FrozenEncoders(context.recipe, context.dist.device)
        self.views = context.views

    def encode(self, shards: Shards, name: str) -> list[Record]:
        views, samples = self.views, list(shards.scan([name]))

        def load(batch: list[tuple[SampleId, Meta]]) -> tuple[list[Meta], Tensors]:
            numbers = list(range(views.count))
            taken = [take_views(shards.read(sample_id), views, numbers) for sample_id, _ in batch]
            return [meta for _, meta in batch], default_collate(list(itertools.chain(*taken)))

        size = max(1, self.context.recipe.trainer.batch_size // views.count)
        batches = in_batches(samples, size, lambda sample: bucket_name(sample[1], views.buckets))
        records = {r.meta["key"]: r for batch in self.over(batches, load) for r in batch}
        return [records[meta["key"]] for _, meta in samples]

    def predict_step(self, batch: tuple[list[Meta], Tensors]) -> list[Record]:
        metas, images = batch
        encoded = {"moments": self.encoders.moments(images), "frame": images["frame"]}
        encoded |= self.encoders.embeddings(images)
        split = {key: torch.split(value, self.views.count) for key, value in encoded.items()}
        records = [{key: split[key][n] for key in split} for n in range(len(metas))]
        pixels = torch.split(images["pixels"], self.views.count)
        for meta, record, views in zip(metas, records, pixels, strict=True):
            if meta.get("style") == ORIGINAL:  # The content of triplets, for `adapter.controlnet`.
                record[EDGES] = pack_edges(find_edges(views))
        return list(map(pack, metas, records, strict=True))
