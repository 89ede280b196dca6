"""The adapter's batches, with every random draw made from the seed and the sample's position."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from scadapter.data.cache import Reader, Tensors
from scadapter.data.captions import subject
from scadapter.data.dropout import Dropout
from scadapter.data.renderings import Rendering, Renderings
from scadapter.data.seeds import derive_rng
from scadapter.data.shards import Place


class LatentShape(NamedTuple):
    channels: int
    scale: int  # Pixels for each latent cell, along a side.

    def draw(self, rng: np.random.Generator, frame: Tensor) -> Tensors:
        """The noise and the place on the noise schedule for an image in this `frame`."""
        shape = (2, self.channels, int(frame[4]) // self.scale, int(frame[5]) // self.scale)
        posterior, noise = torch.from_numpy(rng.standard_normal(shape, np.float32))
        time = torch.tensor(rng.random(dtype=np.float32))
        return {"posterior_noise": posterior, "noise": noise, "time": time}


type _Row = tuple[str, str | None, Tensors, Tensors]  # A key, a prompt, a target and its draws.


class Batch(NamedTuple):
    """For one term of the loss. The vanilla term has the target as its content and reference."""

    keys: list[str]
    prompts: Any  # As `Batches.tokenize` gives them.
    target: Tensors
    draws: Tensors  # posterior_noise, noise, time, omega, drop_content, drop_style
    content: Tensors | None
    references: list[Tensors] | None  # Not stacked, since they come from any bucket.


@dataclass(frozen=True)
class Batches:
    images: Reader
    styled: Reader
    renderings: Renderings
    latents: LatentShape
    dropout: Dropout
    style_words: tuple[str, ...]  # Left out of every caption, with all other words of style.
    tokenize: Callable[[list[str | None]], Any]

    def vanilla(self, samples: Sequence[Place | Rendering], seeds: Sequence[Any]) -> Batch:
        rows = []
        for sample, seed in zip(samples, seeds, strict=True):
            rng = derive_rng(seed, "vanilla")
            view = int(rng.integers(self.images.views.count))
            if isinstance(sample, Rendering):
                target, meta = self.styled.read(sample.place, view)
            else:
                target, meta = self.images.read(sample, view)
            rows.append(self._row(rng, target, meta, 0.0))
        return self._batch(rows, None, None)

    def consistency(self, samples: Sequence[Place | Rendering], seeds: Sequence[Any]) -> Batch:
        rows, contents, references = [], [], []
        for sample, seed in zip(samples, seeds, strict=True):
            assert isinstance(sample, Rendering)
            rng = derive_rng(seed, "consistency")
            view, other_view = map(int, rng.integers(self.styled.views.count, size=2))
            triplet = self.renderings.triplet(sample, int(rng.integers(2**62)))
            rows.append(self._row(rng, *self.styled.read(triplet.target, view), triplet.omega))
            contents.append(self._without_latents(triplet.content, view))
            references.append(self._without_latents(triplet.reference, other_view))
        return self._batch(rows, default_collate(contents), references)

    def _without_latents(self, place: Place, view: int) -> Tensors:
        tensors = self.styled.read(place, view)[0]
        return {key: value for key, value in tensors.items() if key != "moments"}

    def _row(
        self, rng: np.random.Generator, target: Tensors, meta: dict[str, Any], omega: float
    ) -> _Row:
        dropped = self.dropout.draw(rng)
        draws = self.latents.draw(rng, target["frame"])
        draws["drop_content"], draws["drop_style"] = torch.tensor([dropped.content, dropped.style])
        draws["omega"] = torch.tensor(omega)
        if dropped.everything:
            return meta["key"], None, target, draws
        prompt = "" if dropped.text else subject(meta["caption"], self.style_words)
        return meta["key"], prompt, target, draws

    def _batch(
        self, rows: list[_Row], content: Tensors | None, references: list[Tensors] | None
    ) -> Batch:
        keys, prompts, targets, draws = map(list, zip(*rows, strict=True))
        stacked = default_collate(targets), default_collate(draws)
        return Batch(keys, self.tokenize(prompts), *stacked, content, references)
