"""Conditioning dropout: which of its prompt, content and style a training sample goes without.

Training must hold both states that sampling uses by default: the images without a prompt, and
nothing at all, which guidance subtracts. The paper's three independent drops of 5% would give the
first to one sample in 22, and the second to one in 8,000.
"""

from typing import NamedTuple, Self

import numpy as np

from scadapter.configs.training import AdapterConfig

UNCONDITIONAL = 0.05  # The share of samples that lose all three together, as in IP-Adapter.
PROMPTLESS = 0.5  # Of the others, the share that have no prompt to begin with.


class Dropped(NamedTuple):
    everything: bool
    text: bool
    content: bool
    style: bool


class Dropout(NamedTuple):
    """The rate of each drop. With none given, nothing is dropped."""

    everything: float = 0.0
    text: float = 0.0
    content: float = 0.0
    style: float = 0.0

    @classmethod
    def in_training(cls, settings: AdapterConfig) -> Self:
        text = PROMPTLESS + (1 - PROMPTLESS) * settings.drop_text
        return cls(UNCONDITIONAL, text, settings.drop_content, settings.drop_style)

    def draw(self, rng: np.random.Generator) -> Dropped:
        everything, *each = (rng.random(len(self)) < self).tolist()
        return Dropped(everything, *(everything or one for one in each))
