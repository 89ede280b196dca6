"""Which samples each training step takes. A global batch comes from one bucket."""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from scadapter.configs.schema import Adapter
from scadapter.data.buckets import Buckets
from scadapter.data.order import Stream, take_turns
from scadapter.data.renderings import Rendering, Renderings
from scadapter.data.seeds import derive_rng, derive_seed
from scadapter.data.shards import TRAIN, Meta, Place, Shards, bucket_name

type Withheld = Mapping[str, Collection[str]]  # By shard, the keys that training must pass over.


class Lane(Protocol):
    """An endless order over the samples of one bucket."""

    stream: Stream

    def __getitem__(self, position: int) -> Place | Rendering: ...


class ImageLane:
    """`stream` counts the samples that `keep` takes, given their shard's name and metadata."""

    def __init__(
        self, shards: Shards, names: list[str], stream: Stream, keep: Callable[[str, Meta], bool]
    ) -> None:
        @functools.lru_cache(2 * stream.window)
        def rows(shard: int) -> list[int]:
            samples = shards.read_index(names[shard]).samples
            return [row for row, meta in enumerate(samples) if keep(names[shard], meta)]

        self.names, self.stream, self._rows = names, stream, rows

    def __getitem__(self, position: int) -> Place:
        shard, number = self.stream[position]
        return Place(self.names[shard], self._rows(shard)[number])


class RenderingLane:
    """Each of their shards holds one style, so renderings are shuffled as a whole."""

    def __init__(self, rows: list[Rendering], seed: int) -> None:
        self.rows, self.stream = rows, Stream([len(rows)], seed, 1)

    def __getitem__(self, position: int) -> Rendering:
        return self.rows[self.stream[position][1]]


def count_without(shards: Shards, buckets: Buckets, withheld: Withheld) -> dict[str, Counter[str]]:
    """Each training shard's count in each bucket, without the `withheld` images."""
    counts = {name: Counter(stored) for name, stored in shards.catalogue(TRAIN).items()}
    for place, meta in shards.scan(counts.keys() & withheld.keys()):
        counts[place.shard][bucket_name(meta, buckets)] -= meta["key"] in withheld[place.shard]
    return counts


def image_lanes(
    shards: Shards, withheld: Withheld, buckets: Buckets, seed: int, window: int
) -> list[ImageLane]:
    """One for each bucket. All go through the shards in the same order and at the same pace."""

    def is_in(bucket: str, shard: str, meta: Meta) -> bool:
        return bucket_name(meta, buckets) == bucket and meta["key"] not in withheld.get(shard, ())

    counts = count_without(shards, buckets, withheld)
    shards.check_window(TRAIN, window)
    lanes = []
    for bucket in sorted({*+in_shard for in_shard in counts.values()}):
        stream = Stream([in_shard[bucket] for in_shard in counts.values()], seed, window)
        lanes.append(ImageLane(shards, list(counts), stream, functools.partial(is_in, bucket)))
    return lanes


def rendering_lanes(rows: Sequence[Rendering], seed: int) -> list[RenderingLane]:
    by_size = defaultdict(list)
    for row in rows:
        by_size[row.size].append(row)
    return [RenderingLane(by_size[size], seed) for size in sorted(by_size)]


class Mixture:
    """Batches from groups of lanes: each group by its share, and each lane in it by its size."""

    def __init__(self, groups: Sequence[tuple[Sequence[Lane], float]], batch_size: int) -> None:
        self.batch_size = batch_size
        self.lanes = [lane for lanes, share in groups if share for lane in lanes]
        self.weights = [
            share * lane.stream.size / sum(other.stream.size for other in lanes)
            for lanes, share in groups
            if share
            for lane in lanes
        ]

    def batch(self, number: int, slots: range) -> list[Place | Rendering]:
        lane, earlier = take_turns(self.weights, number)
        return [self.lanes[lane][earlier * self.batch_size + slot] for slot in slots]


class StepSamples(NamedTuple):
    vanilla: list[Place | Rendering]
    consistency: list[Place | Rendering]  # Empty on most steps.


class Schedule:
    def __init__(
        self,
        images: Shards,
        withheld: Withheld,
        renderings: Renderings,
        buckets: Buckets,
        settings: Adapter,
        seed: int,
    ) -> None:
        share, size = settings.rendering_share, settings.global_batch_size
        window = settings.shuffle_window
        plain = image_lanes(images, withheld, buckets, derive_seed(seed, "images"), window)
        styled = rendering_lanes(renderings.rows, derive_seed(seed, "renderings"))
        self._vanilla = Mixture([(plain, 1 - share), (styled, share)], size)
        targets = rendering_lanes(renderings.targets, derive_seed(seed, "triplets"))
        self._consistency = Mixture([(targets, 1)], size)
        # One coin for all ranks. With a coin each, nearly every step would wait for a slow rank.
        coins = derive_rng(seed, "consistency").random(settings.steps)
        self.fires = (coins < settings.consistency_probability) & (settings.consistency_weight > 0)
        self._fired = np.cumsum(self.fires)

    def samples(self, step: int, slots: range) -> StepSamples:
        """The samples in these `slots` of the global batch. Steps count from 0."""
        consistency = []
        if self.fires[step]:
            consistency = self._consistency.batch(int(self._fired[step]) - 1, slots)
        return StepSamples(self._vanilla.batch(step, slots), consistency)
