"""Pairs of a content and a style, from splits that share no image."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import default_collate

from scadapter.configs.errors import UserError
from scadapter.configs.recipe import Recipe
from scadapter.data.batches import LatentShape
from scadapter.data.buckets import Buckets
from scadapter.data.cache import Reader, Tensors
from scadapter.data.files import check_version, read_json
from scadapter.data.filters import recolour, restyle
from scadapter.data.order import Stream
from scadapter.data.schedule import ImageLane
from scadapter.data.seeds import derive_rng, derive_seed
from scadapter.data.shards import HELD_OUT, TRAIN, Place, Shards
from scadapter.data.views import Views

VERSION = 1
SPLITS = "splits.json"
ROLES = {"content": "curate", "style": "pairs"}  # With the stage whose shards hold their images.


class Pair(NamedTuple):
    content: Place
    style: Place


class PairBatch(NamedTuple):
    """Pictures are (B, 3, H, W)."""

    keys: list[str]
    content: Tensor
    style: Tensor
    draws: Tensors  # posterior_noise, noise and time, for a transfer; and the content's frame.
    # A pair has no true transfer. But either of its images is the true one of itself, restyled.
    rebuilds_style: Tensor  # (B,): which of the two is the target.
    restyled: Tensor
    rebuilding: Tensors  # As `draws`, for the target.

    @property
    def target(self) -> Tensor:
        return self.of_target(self.content, self.style)

    def of_target(self, content: Tensor, style: Tensor) -> Tensor:
        """Each sample's row of `content` or of `style`, whichever is its target."""
        return torch.where(self.rebuilds_style.view(-1, *[1] * (style.ndim - 1)), style, content)


def make_splits(shards: dict[str, Shards], recipe: Recipe) -> dict[str, Any]:
    """The first held-out images are for testing, and the others for validation.

    A file that both sources hold belongs to one split: test comes first, and then validation.
    """
    wanted = {"content": recipe.pairs.test_contents, "style": recipe.pairs.test_styles}
    hashes = {role: [m["sha256"] for _, m in shards[role].scan([HELD_OUT])] for role in ROLES}
    tested = {digest for role in ROLES for digest in hashes[role][: wanted[role]]}
    held = {digest for role in ROLES for digest in hashes[role]}
    splits: dict[str, Any] = {"version": VERSION, "held_out": sorted(held)}
    for role, stage in ROLES.items():
        training = sum(_training_counts(shards[role], held).values())
        rows = [row for row, digest in enumerate(hashes[role]) if digest not in tested]
        for split, count, advice in (
            ("training", training, "Add images"),
            ("validation", len(rows), f"Raise {stage}.held_out"),
        ):
            if not count:
                raise UserError(
                    f"No {role} image is left for {split}: the other source holds the same files "
                    f"out. {advice}."
                )
        splits[role] = {"train": training, "validation": rows, "test": list(range(wanted[role]))}
    return splits


def _training_counts(shards: Shards, held: set[str]) -> dict[str, int]:
    """They are not stored, since a shard that is made again may have lost an image."""
    return {
        name: sum(meta["sha256"] not in held for _, meta in shards.scan([name]))
        for name in shards.catalogue(TRAIN)
    }


class Pairs:
    """Each training pair and all of its draws are functions of the seed and of its position."""

    def __init__(self, run: Path, recipe: Recipe, latents: LatentShape) -> None:
        self.recipe, self.latents, path = recipe, latents, run / ROLES["style"] / SPLITS
        self.splits = read_json(path)
        check_version(self.splits, VERSION, path)
        views = Views(Buckets(recipe.resolution, 1), recipe.training_seed)
        self.readers = {
            role: Reader(Shards(run / stage, recipe.storage), views)
            for role, stage in ROLES.items()
        }
        self._lanes = list(map(self._lane, ROLES))
        # An epoch shuffles the pairs in blocks, each of which needs about one window of shards.
        total, block = recipe.pairs.train, recipe.adapter.shuffle_window * recipe.curate.shard_size
        self._block, sizes = block, [min(block, total - n) for n in range(0, total, block)]
        self._order = Stream(sizes, derive_seed(recipe.training_seed, "pairs"), 1)

    def training(self, position: int) -> Pair:
        block, number = self._order[position]
        return Pair(*(lane[block * self._block + number] for lane in self._lanes))

    def held_out(self, role: str, split: str) -> list[Place]:
        return [Place(HELD_OUT, row) for row in self.splits[role][split]]

    @functools.cached_property
    def validation(self) -> list[Pair]:
        contents, styles = (self.held_out(role, "validation") for role in ROLES)
        count = len(contents) * len(styles)
        rng = derive_rng(self.recipe.seed, "validation")
        chosen = rng.choice(count, min(count, self.recipe.pairs.validation), replace=False)
        return [Pair(contents[n // len(styles)], styles[n % len(styles)]) for n in chosen]

    def batch(self, pairs: Sequence[Pair], seeds: Sequence[Any]) -> PairBatch:
        keys, *others = default_collate(list(map(self._row, pairs, seeds, strict=True)))
        return PairBatch(list(keys), *others)

    def _row(self, pair: Pair, seed: Any) -> tuple[Any, ...]:
        rng = derive_rng(seed, "pair")
        (content, first), (style, second) = (
            self.readers[role].read(
                place, 0 if place.shard == HELD_OUT else int(rng.integers(2**31))
            )
            for role, place in zip(ROLES, pair, strict=True)
        )
        if self.recipe.pairs.recolour and pair.style.shard != HELD_OUT:
            style = style | {"pixels": recolour(style["pixels"], rng)}
        rebuilds_style = bool(rng.integers(2))
        target = style if rebuilds_style else content
        return (
            f"{first['key']}+{second['key']}",
            *(content["pixels"], style["pixels"]),
            self.latents.draw(rng, content["frame"]) | {"frame": content["frame"]},
            torch.tensor(rebuilds_style),
            restyle(target["pixels"], rng),
            self.latents.draw(rng, target["frame"]) | {"frame": target["frame"]},
        )

    def _lane(self, role: str) -> ImageLane:
        shards, held = self.readers[role].shards, set(self.splits["held_out"])
        counts, window = _training_counts(shards, held), self.recipe.adapter.shuffle_window
        # Both roles share the cache, and a block of pairs may span two windows of each.
        shards.check_window(TRAIN, 2 * len(ROLES) * window)
        stream = Stream(list(counts.values()), derive_seed(self.recipe.seed, role), window)
        return ImageLane(shards, list(counts), stream, lambda meta: meta["sha256"] not in held)
