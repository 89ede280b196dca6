"""Pairs of a content and a style, from splits that share no image."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from scadapter.configs.errors import UserError
from scadapter.configs.recipe import Recipe
from scadapter.data.datasets.order import ShuffledOrder
from scadapter.data.datasets.reader import SampleReader, Tensors
from scadapter.data.datasets.schedule import ImageSampler, Withheld, count_without, image_samplers
from scadapter.data.datasets.triplets import LatentShape
from scadapter.data.imaging.buckets import Buckets
from scadapter.data.imaging.copies import find_matches
from scadapter.data.imaging.filters import recolour, restyle
from scadapter.data.imaging.views import Views
from scadapter.data.seeds import derive_rng, derive_seed
from scadapter.data.storage.files import check_version, read_json
from scadapter.data.storage.shards import HELD_OUT, TRAIN, SampleId, Shards

VERSION = 2
CROPS = 4  # Of each picture, for losses that look at it at full scale.
SPLITS = "splits.json"
ROLES = {"content": "curate", "style": "pairs"}  # With the stage whose shards hold their images.


class Pair(NamedTuple):
    content: SampleId
    style: SampleId


class PairBatch(NamedTuple):
    """Pictures are (B, 3, H, W)."""

    keys: list[str]
    content: Tensor
    style: Tensor
    draws: Tensors  # For a transfer: posterior_noise, noise, time, frame, and the crops' corners.
    # A pair has no target image, so the diffusion term rebuilds one of its images from a
    # recoloured copy.
    rebuilds_style: Tensor  # (B,): which of the two is the target.
    recoloured: Tensor
    target_draws: Tensors  # As `draws`, for the target.
    style_targets: Tensor  # The numbers of the rows that `rebuilds_style` marks.
    shuffled: Tensor | None = None  # Wrong references for the targets, for the learning score.

    @property
    def target(self) -> Tensor:
        return self.of_target(self.content, self.style)

    def of_target(self, content: Tensor, style: Tensor) -> Tensor:
        """Each sample's row of `content` or of `style`, whichever is its target."""
        return torch.where(self.rebuilds_style.view(-1, *[1] * (style.ndim - 1)), style, content)


def make_splits(
    shards: dict[str, Shards], withheld: Mapping[str, Withheld], recipe: Recipe
) -> dict[str, Any]:
    """The first held-out images are for testing, and the others for validation.

    An image that both sources hold belongs to one split: test comes first, and then validation.
    `shards` is by role, and `withheld` by stage.
    """
    wanted = {"content": recipe.pairs.test_contents, "style": recipe.pairs.test_styles}
    hashes = {role: shards[role].hash_rows(HELD_OUT)["phash"] for role in ROLES}
    tested = np.concatenate([hashes[role][: wanted[role]] for role in ROLES])
    splits: dict[str, Any] = {"version": VERSION}
    for role, stage in ROLES.items():
        counts = count_without(shards[role], Buckets(recipe.resolution, 1), withheld[stage])
        training = sum(in_shard.total() for in_shard in counts.values())
        copies = set(find_matches(hashes[role], tested)[:, 0].tolist())
        rows = [row for row in range(len(hashes[role])) if row not in copies]
        for split, count, advice in (
            ("training", training, "Add images"),
            ("validation", len(rows), f"Raise {stage}.held_out"),
        ):
            if not count:
                raise UserError(
                    f"No {role} image is left for {split}: all are copies of images that are held "
                    f"out or in a protocol. {advice}."
                )
        splits[role] = {"train": training, "validation": rows, "test": list(range(wanted[role]))}
    return splits


class PairDataset:
    """Each training pair and all of its draws are functions of the seed and of its position."""

    def __init__(
        self, run: Path, recipe: Recipe, latents: LatentShape, withheld: Mapping[str, Withheld]
    ) -> None:
        self.recipe, self.latents, path = recipe, latents, run / ROLES["style"] / SPLITS
        self.splits = read_json(path)
        check_version(self.splits, VERSION, path)
        views = Views(Buckets(recipe.resolution, 1), recipe.training_seed)
        self.readers = {
            role: SampleReader(Shards(run / stage, recipe.storage), views)
            for role, stage in ROLES.items()
        }
        self._samplers = [self._sampler(role, withheld[stage]) for role, stage in ROLES.items()]
        # An epoch shuffles the pairs in blocks, each of which needs about one window of shards.
        total, block = recipe.pairs.train, recipe.adapter.shuffle_window * recipe.curate.shard_size
        self._block, sizes = block, [min(block, total - n) for n in range(0, total, block)]
        self._order = ShuffledOrder(sizes, derive_seed(recipe.training_seed, "pairs"), 1)

    def training(self, position: int) -> Pair:
        block, number = self._order[position]
        return Pair(*(sampler[block * self._block + number] for sampler in self._samplers))

    def held_out(self, role: str, split: str) -> list[SampleId]:
        return [SampleId(HELD_OUT, row) for row in self.splits[role][split]]

    @functools.cached_property
    def validation(self) -> list[Pair]:
        contents, styles = (self.held_out(role, "validation") for role in ROLES)
        count = len(contents) * len(styles)
        rng = derive_rng(self.recipe.seed, "validation")
        chosen = rng.choice(count, min(count, self.recipe.pairs.validation), replace=False)
        return [Pair(contents[n // len(styles)], styles[n % len(styles)]) for n in chosen]

    def batch(self, pairs: Sequence[Pair], seeds: Sequence[Any]) -> PairBatch:
        keys, *others = default_collate(list(map(self._row, pairs, seeds, strict=True)))
        batch = PairBatch._make([list(keys), *others, None, None])
        return batch._replace(style_targets=batch.rebuilds_style.nonzero()[:, 0])

    def _row(self, pair: Pair, seed: Any) -> tuple[Any, ...]:
        rng = derive_rng(seed, "pair")
        (content, first), (style, second) = (
            self.readers[role].read(
                sample_id, 0 if sample_id.shard == HELD_OUT else int(rng.integers(2**31))
            )
            for role, sample_id in zip(ROLES, pair, strict=True)
        )
        if self.recipe.pairs.recolour and pair.style.shard != HELD_OUT:
            style = style | {"pixels": recolour(style["pixels"], rng)}
        rebuilds_style = bool(rng.integers(2))
        target = style if rebuilds_style else content
        corners = torch.from_numpy(derive_rng(seed, "crops").random((CROPS, 2), np.float32))
        return (
            f"{first['key']}+{second['key']}",
            *(content["pixels"], style["pixels"]),
            self.latents.draw(rng, content["frame"])
            | {"frame": content["frame"], "corners": corners},
            torch.tensor(rebuilds_style),
            restyle(target["pixels"], rng),
            self.latents.draw(rng, target["frame"]) | {"frame": target["frame"]},
        )

    def _sampler(self, role: str, withheld: Withheld) -> ImageSampler:
        shards, window = self.readers[role].shards, self.recipe.adapter.shuffle_window
        # Both roles share the cache, and a block of pairs may span two windows of each.
        shards.check_window(TRAIN, 2 * len(ROLES) * window)
        square, seed = Buckets(self.recipe.resolution, 1), derive_seed(self.recipe.seed, role)
        (sampler,) = image_samplers(shards, withheld, square, seed, window)
        return sampler
