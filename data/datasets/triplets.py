"""The adapter's batches, with every random draw made from the seed and the sample's position."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from scadapter.configs.triplets import ORIGINAL
from scadapter.data.datasets.captions import subject
from scadapter.data.datasets.controls import ControlReader
from scadapter.data.datasets.dropout import Dropout
from scadapter.data.datasets.reader import SampleReader, Tensors
from scadapter.data.datasets.renderings import Rendering, Renderings
from scadapter.data.seeds import derive_rng
from scadapter.data.storage.shards import SampleId


class LatentShape(NamedTuple):
    channels: int
    scale: int  # Pixels for each latent cell, along a side.

    def draw(self, rng: np.random.Generator, time_ids: Tensor) -> Tensors:
        """The noise and the point on the noise schedule, for an image with these `time_ids`."""
        shape = (2, self.channels, int(time_ids[4]) // self.scale, int(time_ids[5]) // self.scale)
        generator = torch.Generator().manual_seed(int(rng.integers(2**63)))  # Faster than numpy's.
        posterior, noise = torch.randn(shape, generator=generator)
        time = torch.tensor(rng.random(dtype=np.float32))
        return {"posterior_noise": posterior, "noise": noise, "time": time}

    def blank(self, count: int, side: int) -> Tensors:
        """A batch of draws for square images, with their `frame`, for a rehearsal."""
        noise = torch.randn(count, self.channels, side // self.scale, side // self.scale)
        frame = torch.tensor([side, side, 0, 0, side, side]).repeat(count, 1)
        return {"posterior_noise": noise, "noise": noise, "time": torch.rand(count), "frame": frame}


type _Sample = tuple[str, str | None, Tensors, Tensors]  # A key, a prompt, a target and its draws.


class TripletBatch(NamedTuple):
    """The samples of one loss term. Those of the vanilla term have only a target."""

    keys: list[str]
    prompts: Any  # As `TripletDataset.tokenize` gives them.
    target: Tensors
    draws: Tensors  # posterior_noise, noise, time, drop_content, drop_style
    content: Tensors | None = None  # I_C
    references: list[Tensors] | None = None  # I_S. Not stacked, since they may differ in size.
    omega: Tensor | float = 1.0
    control: Tensor | None = None  # Of each content, as `ControlReader` gives it.


@dataclass(frozen=True)
class TripletDataset:
    images: SampleReader
    styled: SampleReader
    renderings: Renderings
    latents: LatentShape
    dropout: Dropout
    style_words: tuple[str, ...]  # Left out of every caption, with all other words of style.
    tokenize: Callable[[list[str | None]], Any]
    control: ControlReader | None = None

    def vanilla(
        self, samples: Sequence[SampleId | Rendering], seeds: Sequence[Any]
    ) -> TripletBatch:
        rows, views = [], []
        for sample, seed in zip(samples, seeds, strict=True):
            rng = derive_rng(seed, "vanilla")
            view = int(rng.integers(self.images.views.count))
            if isinstance(sample, Rendering):
                target, meta = self.styled.read(sample.sample_id, view)
            else:
                target, meta = self.images.read(sample, view)
            rows.append(self._row(rng, target, meta))
            views.append(view)
        return self._batch(rows, samples, views)

    def consistency(
        self, samples: Sequence[SampleId | Rendering], seeds: Sequence[Any]
    ) -> TripletBatch:
        rows, contents, references, omegas, views = [], [], [], [], []
        for sample, seed in zip(samples, seeds, strict=True):
            assert isinstance(sample, Rendering)
            rng = derive_rng(seed, "consistency")
            view, other_view = map(int, rng.integers(self.styled.views.count, size=2))
            triplet = self.renderings.triplet(sample, int(rng.integers(2**62)))
            rows.append(self._row(rng, *self.styled.read(triplet.target, view)))
            omegas.append(triplet.omega)
            views.append(view)
            contents.append(self.without_latents(triplet.content, view))
            references.append(self.without_latents(triplet.reference, other_view))
        content, omega = default_collate(contents), torch.tensor(omegas)
        return self._batch(rows, samples, views)._replace(
            content=content, references=references, omega=omega
        )

    def without_latents(self, sample_id: SampleId, view: int) -> Tensors:
        tensors = self.styled.read(sample_id, view)[0]
        return {key: value for key, value in tensors.items() if key != "moments"}

    def _row(self, rng: np.random.Generator, target: Tensors, meta: dict[str, Any]) -> _Sample:
        dropped = self.dropout.draw(rng)
        draws = self.latents.draw(rng, target["frame"])
        draws["drop_content"], draws["drop_style"] = torch.tensor([dropped.content, dropped.style])
        if dropped.everything:
            return meta["key"], None, target, draws
        prompt = "" if dropped.text else subject(meta["caption"], self.style_words)
        return meta["key"], prompt, target, draws

    def _batch(
        self, rows: list[_Sample], samples: Sequence[SampleId | Rendering], views: list[int]
    ) -> TripletBatch:
        keys, prompts, targets, draws = map(list, zip(*rows, strict=True))
        stacked = default_collate(targets), default_collate(draws)
        batch = TripletBatch(keys, self.tokenize(prompts), *stacked)
        if not (control := self.control):
            return batch

        def content(sample: SampleId | Rendering, view: int) -> Tensor:
            if isinstance(sample, Rendering):
                original = self.renderings.get(sample.content, ORIGINAL)
                return control.of_original(original.sample_id, view)
            return control.of_source(sample, view)

        return batch._replace(control=torch.stack(list(map(content, samples, views, strict=True))))
