"""Count the images that the stages really read, render and encode."""

import contextlib
import functools
from collections import Counter
from unittest.mock import patch

from scadapter.data.sources import convert
from scadapter.data.storage.shards import Shards
from scadapter.pipelines.stages import loras
from scadapter.pipelines.stages.encode import CacheEncoder
from scadapter.pipelines.stages.triplets import ShardRenderer
from tests.support.pictures import picture

WATCHED = {
    "read": (convert, "_convert", lambda *_: 1),
    "styles": (loras, "_prepare_style", lambda *_: 1),
    "rendered": (ShardRenderer, "predict_step", lambda _, batch: len(batch[1])),
    "encoded": (CacheEncoder, "predict_step", lambda _, batch: len(batch[0])),
}


@contextlib.contextmanager
def counting():
    sizes, counts = [], Counter()

    def watching(name, original, size):
        @functools.wraps(original)  # Lightning reads the signature.
        def watched(*arguments):
            sizes.append({name: size(*arguments)})
            return original(*arguments)

        return watched

    with contextlib.ExitStack() as stack:
        for name, (owner, attribute, size) in WATCHED.items():
            watched = watching(name, getattr(owner, attribute), size)
            stack.enter_context(patch.object(owner, attribute, watched))
        yield counts
    for one in sizes:
        counts.update(one)


def add_photos(folder, numbers):
    folder.mkdir(parents=True, exist_ok=True)
    for number in numbers:
        picture(number).save(folder / f"{number}.jpg")
    return folder


def names_in(run, group):
    shards = Shards(run / "curate")
    return {meta["name"] for _, meta in shards.scan(shards.catalogue(group))}
