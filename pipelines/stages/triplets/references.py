"""Which painting each of a teacher's renderings is made after, and its pixels."""

import torch
from torch import Tensor

from scadapter.configs.recipe import Recipe
from scadapter.data.imaging.buckets import Buckets
from scadapter.data.imaging.pixels import to_tensor
from scadapter.data.imaging.variations import vary_style
from scadapter.data.imaging.views import Views
from scadapter.data.seeds import derive_rng, derive_seed
from scadapter.data.storage.shards import Meta, Record, SampleId

type Samples = list[tuple[SampleId, Meta]]
_ZOOM = 1.3  # At most, so that a painting gives another crop each time.


def with_references(contents: Samples, paintings: Samples, count: int, seed: int) -> Samples:
    """Each content `count` times, with its `number` and the `painting` that it is shown in.

    That is never the content itself, or the adapter would learn to copy.
    """
    samples = []
    for sample_id, meta in contents:
        rng = derive_rng(seed, "references", meta["key"])
        drawn = rng.choice(len(paintings), min(count + 1, len(paintings)), replace=False)
        others = [paintings[n][0] for n in drawn if paintings[n][1]["key"] != meta["key"]]
        samples += [
            (sample_id, meta | {"number": number, "painting": others[number % len(others)]})
            for number in range(count)
        ]
    return samples


def reference_pixels(painting: Record, key: str, varied: float, recipe: Recipe) -> Tensor:
    """A square of the `painting` for the rendering `key`. A share of them is `varied` in style."""
    seed = derive_seed(recipe.seed, "reference", key)
    views = Views(Buckets(recipe.resolution, 1.0), seed, 2, _ZOOM)
    pixels = to_tensor(views.take(painting.image(), painting.meta, 1).pixels)
    if derive_rng(seed).random() < varied:
        return vary_style(pixels[None], torch.Generator().manual_seed(seed))[0]
    return pixels


def describe_reference(rendering: Meta, side: int) -> Meta:
    """A reference has its rendering's key, and of its own only its size."""
    size = dict.fromkeys(("width", "height", "full_width", "full_height"), side)
    return {"key": rendering["key"], "caption": ""} | size
