"""Which samples each training step takes. A global batch comes from one bucket."""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from scadapter.configs.training import AdapterConfig
from scadapter.data.datasets.order import ShuffledOrder, take_turns
from scadapter.data.datasets.renderings import Rendering, Renderings
from scadapter.data.imaging.buckets import Buckets
from scadapter.data.seeds import derive_rng, derive_seed
from scadapter.data.storage.shards import TRAIN, Meta, SampleId, Shards, bucket_name, source_of

type Withheld = Mapping[str, Collection[str]]  # By shard, the keys that training must pass over.


class BucketSampler(Protocol):
    """An endless order over the samples of one bucket."""

    stream: ShuffledOrder

    def __getitem__(self, position: int) -> SampleId | Rendering: ...


class ImageSampler:
    """`stream` counts the samples that `keep` takes, given their shard's name and metadata."""

    def __init__(
        self,
        shards: Shards,
        names: list[str],
        stream: ShuffledOrder,
        keep: Callable[[str, Meta], bool],
    ) -> None:
        @functools.lru_cache(2 * stream.window)
        def rows(shard: int) -> list[int]:
            samples = shards.read_index(names[shard]).samples
            return [row for row, meta in enumerate(samples) if keep(names[shard], meta)]

        self.names, self.stream, self._rows = names, stream, rows

    def __getitem__(self, position: int) -> SampleId:
        shard, number = self.stream[position]
        return SampleId(self.names[shard], self._rows(shard)[number])


class RenderingSampler:
    """Shuffles all renderings together, since each of their shards holds only one style."""

    def __init__(self, rows: list[Rendering], seed: int) -> None:
        self.rows, self.stream = rows, ShuffledOrder([len(rows)], seed, 1)

    def __getitem__(self, position: int) -> Rendering:
        return self.rows[self.stream[position][1]]


def count_without(shards: Shards, buckets: Buckets, withheld: Withheld) -> dict[str, Counter[str]]:
    """Each training shard's count in each bucket, without the `withheld` images."""
    counts = {name: Counter(stored) for name, stored in shards.catalogue(TRAIN).items()}
    for sample_id, meta in shards.scan(counts.keys() & withheld.keys()):
        counts[sample_id.shard][bucket_name(meta, buckets)] -= (
            meta["key"] in withheld[sample_id.shard]
        )
    return counts


def image_samplers(
    shards: Shards, withheld: Withheld, buckets: Buckets, seed: int, window: int, source: int = 0
) -> list[ImageSampler]:
    """One for each bucket of a `source`. All go through its shards in one order, at one pace."""

    def is_in(bucket: str, shard: str, meta: Meta) -> bool:
        return bucket_name(meta, buckets) == bucket and meta["key"] not in withheld.get(shard, ())

    everything = count_without(shards, buckets, withheld).items()
    counts = {name: in_shard for name, in_shard in everything if source_of(name) == source}
    shards.check_window(TRAIN, window * (source + 1))  # Earlier sources have their windows too.
    samplers = []
    for bucket in sorted({*+in_shard for in_shard in counts.values()}):
        stream = ShuffledOrder([in_shard[bucket] for in_shard in counts.values()], seed, window)
        samplers.append(
            ImageSampler(shards, list(counts), stream, functools.partial(is_in, bucket))
        )
    return samplers


def rendering_samplers(rows: Sequence[Rendering], seed: int) -> list[RenderingSampler]:
    by_size = defaultdict(list)
    for row in rows:
        by_size[row.size].append(row)
    return [RenderingSampler(by_size[size], seed) for size in sorted(by_size)]


type Groups = list[tuple[Sequence[BucketSampler], float]]  # Each with its share of the batches.


def rendering_groups(rows: Sequence[Rendering], seed: int, teacher_share: float | None) -> Groups:
    """A teacher's renderings get their share, if there are both those and others."""
    taught, others = ([row for row in rows if bool(row.reference) == kind] for kind in (1, 0))
    if teacher_share is None or not (taught and others):
        return [(rendering_samplers(rows, seed), 1)]
    return [
        (rendering_samplers(taught, seed), teacher_share),
        (rendering_samplers(others, seed), 1 - teacher_share),
    ]


class Mixture:
    """Batches from groups of samplers: a group by its share, and a sampler in it by its size."""

    def __init__(self, groups: Groups, batch_size: int) -> None:
        self.batch_size = batch_size
        self.samplers = [sampler for samplers, share in groups if share for sampler in samplers]
        self.weights = [
            share * sampler.stream.size / sum(other.stream.size for other in samplers)
            for samplers, share in groups
            if share
            for sampler in samplers
        ]

    def batch(self, number: int, slots: range) -> list[SampleId | Rendering]:
        sampler, earlier = take_turns(self.weights, number)
        return [self.samplers[sampler][earlier * self.batch_size + slot] for slot in slots]


class StepSamples(NamedTuple):
    vanilla: list[SampleId | Rendering]
    consistency: list[SampleId | Rendering]  # Empty on most steps.
    crop: tuple[float, float] | None  # Where all of them are cropped, down and across, in [0, 1).


class Schedule:
    def __init__(
        self,
        images: Shards,
        withheld: Withheld,
        renderings: Renderings,
        buckets: Buckets,
        settings: AdapterConfig,
        seed: int,
        weights: Sequence[float] = (1.0,),
    ) -> None:
        """`weights` are those of the sources of the `images`."""
        share, size = settings.rendering_share, settings.global_batch_size
        window = settings.shuffle_window
        order = withheld, buckets, derive_seed(seed, "images"), window
        plain: Groups = [
            (image_samplers(images, *order, source), (1 - share) * weight / sum(weights))
            for source, weight in enumerate(weights)
            if share < 1
        ]
        styled, targets = (
            rendering_groups(renderings.targets, derive_seed(seed, use), settings.teacher_share)
            for use in ("renderings", "triplets")
        )
        self._vanilla = Mixture(plain + [(one, share * part) for one, part in styled], size)
        self._consistency = Mixture(targets, size)
        # One coin for all ranks. With a coin each, nearly every step would wait for a slow rank.
        coins = derive_rng(seed, "consistency").random(settings.steps)
        self.has_consistency = (coins < settings.consistency_probability) & (
            settings.consistency_weight > 0
        )
        self._consistency_steps = np.cumsum(self.has_consistency)
        self._crops = derive_rng(seed, "crops").random((settings.steps, 3))
        self._crop_probability = settings.crop_probability

    def samples(self, step: int, slots: range) -> StepSamples:
        """The samples in these `slots` of the global batch. Steps count from 0."""
        consistency = []
        if self.has_consistency[step]:
            consistency = self._consistency.batch(int(self._consistency_steps[step]) - 1, slots)
        coin, down, across = self._crops[step].tolist()
        crop = (down, across) if coin < self._crop_probability else None
        return StepSamples(self._vanilla.batch(step, slots), consistency, crop)
