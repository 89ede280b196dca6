"""The order of training samples, as a function of the seed and the step.

Nothing here depends on ranks, workers or what was read before, so a run resumes anywhere at once.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np

from scadapter.data.seeds import derive_rng


class ShuffledOrder:
    """An endless sequence over the samples of some shards; each epoch has every sample once.

    An epoch shuffles the shards, and then the samples within each `window` of shards, so reads
    stay near each other and memory does not grow with the data. Streams with the same `seed`
    visit the shards in the same order.
    """

    def __init__(self, counts: Sequence[int], seed: int, window: int) -> None:
        self.counts = np.asarray(counts, np.int64)
        self.size = int(self.counts.sum())
        self.seed, self.window = seed, window
        self._epoch = functools.lru_cache(2)(self._shuffle_shards)
        self._window = functools.lru_cache(2)(self._shuffle_samples)

    def __getitem__(self, position: int) -> tuple[int, int]:
        """(the shard's number, the sample's number among that shard's `count`)."""
        epoch, offset = divmod(position, self.size)
        shards, starts = self._epoch(epoch)
        first = _last_at_most(starts, offset) // self.window * self.window
        start, end = starts[first], starts[min(first + self.window, len(shards))]
        offset = int(start + self._window(epoch, first, int(end - start))[offset - start])
        slot = _last_at_most(starts, offset)
        return int(shards[slot]), offset - int(starts[slot])

    def _shuffle_shards(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        shards = derive_rng(self.seed, "shards", epoch).permutation(len(self.counts))
        return shards, np.concatenate([[0], self.counts[shards].cumsum()])

    def _shuffle_samples(self, epoch: int, first: int, size: int) -> np.ndarray:
        return derive_rng(self.seed, "samples", epoch, first).permutation(size)


def _last_at_most(ascending: np.ndarray, value: int) -> int:
    return int(np.searchsorted(ascending, value, side="right")) - 1


def take_turns(weights: Sequence[float], turn: int) -> tuple[int, int]:
    """(whose turn it is, how many turns that one has had), evenly spread in proportion to weight.

    Taker i has its k-th turn at the time (k + 1/2) / weight[i], and turns go by time.
    """
    total = sum(weights)
    # Start from a time surely before this turn, then walk the few turns that remain.
    time = max(0, turn - len(weights)) / total
    taken = [max(0, math.ceil(time * weight - 0.5) - 1) for weight in weights]
    while True:
        taker = min(range(len(weights)), key=lambda i: (taken[i] + 0.5) / weights[i])
        if sum(taken) == turn:
            return taker, taken[taker]
        taken[taker] += 1
