"""Keep the images that a run is scored on, and their copies, out of every stage that trains.

Reserved are the held-out images of each source and the images of each protocol. A protocol may be
added at any time, so shards are not changed for it. Each training stage starts by listing the
copies that it must pass over, and `evaluate` checks those lists.
"""

import functools
import logging
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from scadapter.configs.errors import UserError
from scadapter.data.imaging.copies import as_array, find_matches, perceptual_hash
from scadapter.data.imaging.images import load_image
from scadapter.data.sources.entries import key_text
from scadapter.data.storage.files import atomic, write_bytes, write_json
from scadapter.data.storage.locks import lock
from scadapter.data.storage.shards import HELD_OUT, RENDERINGS, TRAIN, Shards
from scadapter.pipelines.evaluation.inputs import protocol_images
from scadapter.pipelines.runtime import stopping
from scadapter.pipelines.runtime.context import Context
from scadapter.pipelines.runtime.run_files import TRAINED_ON, WITHHELD, list_checkpoints
from scadapter.pipelines.runtime.stage_outputs import (
    WITHHELD_VERSION,
    WithheldImages,
    read_media,
    read_style_record,
    read_withheld,
)

log = logging.getLogger(__name__)
HASHES = "hashes.npy"
_HASH_ROW = np.dtype([("key", "<u8"), ("shard", "<u4"), ("phash", "<u8", 4)])


class _Copy(NamedTuple):
    shard: str
    key: str
    of: int  # The number of the hash that it matches.


def find_withheld(context: Context) -> WithheldImages:
    """The split as the recipe has it now."""
    sources = _image_stores(context)
    reserved = [*_held_out_hashes(shards) for shards in sources.values()]
    reserved += _protocol_hashes(context).values()
    images: dict[str, dict[str, list[str]]] = {}
    for stage, shards in sources.items():
        by_shard = defaultdict(set)
        for copy in _copies_in(shards, reserved):
            by_shard[copy.shard].add(copy.key)
        images[stage] = {shard: sorted(keys) for shard, keys in by_shard.items()}
    throughout = {stage: sorted([*keys for keys in one.values()]) for stage, one in images.items()}
    return WithheldImages(reserved, images, throughout)


def withhold(context: Context) -> None:
    """Write the split into the folder of the training stage that is about to start or go on."""
    split = find_withheld(context)
    if list_checkpoints(context.folder):
        before = _withheld_throughout(context.folder)
        for stage, keys in split.throughout.items():
            split.throughout[stage] = sorted(before[stage].intersection(keys))
    for stage, guarded in split.throughout.items():
        if late := len(split.keys_in(stage)) - len(guarded):
            log.warning(
                "%s: %d images of %s.source are copies of held-out or protocol images. They are "
                "left out now, but this run may have trained on them before.",
                *(context.stage, late, stage),
            )
    write_json(
        context.folder / WITHHELD, {"version": WITHHELD_VERSION} | split._asdict(), indent=None
    )


def warn_of_trained_protocols(context: Context) -> None:
    """Warn when `adapter` starts, so that nobody learns of it days later from `evaluate`."""
    if paths := _trained_protocol_images(context):
        log.warning("%s evaluate will refuse them.", _describe_trained(context, paths))


def refuse_trained_protocols(context: Context) -> None:
    if paths := _trained_protocol_images(context):
        raise UserError(
            f"{_describe_trained(context, paths)} Their scores would mislead. Take them out of the "
            "protocols, or train under another --out with the protocols named from the start."
        )


def _describe_trained(context: Context, paths: list[Path]) -> str:
    listing = context.folder / TRAINED_ON
    write_bytes(listing, b"".join(bytes(path) + b"\n" for path in paths))
    return (
        f"This run was trained on {len(paths)} of its protocols' images, such as {paths[0]}. "
        f"{listing} names them all."
    )


def _trained_protocol_images(context: Context) -> list[Path]:
    """The images that were put into a protocol only after a stage had trained on them."""
    run, protocol = context.run, _protocol_hashes(context)
    if not protocol:
        return []
    hashes, trained = list(protocol.values()), set()
    by_adapter, by_extractor = (_withheld_throughout(run / s) for s in ("adapter", "extractor"))
    picked = read_media(run) if context.recipe.data == "triplets" else {}
    for stage, shards in _image_stores(context).items():
        for copy in _copies_in(shards, hashes):
            is_rendered = copy.key in picked or stage == "triplets"
            is_fitted = is_rendered and copy.key not in by_extractor[stage]
            if is_fitted or copy.key not in by_adapter[stage]:
                trained.add(copy.of)
    examples = [*read_style_record(run, name).get("hashes", []) for name in context.recipe.styles]
    trained.update(find_matches(as_array(examples), as_array(hashes))[:, 1].tolist())
    return [path for number, path in enumerate(protocol) if number in trained]


def _withheld_throughout(folder: Path) -> dict[str, set[str]]:
    """The keys that a stage has always passed over, by source. Without a list, there are none."""
    stored = read_withheld(folder).throughout if (folder / WITHHELD).exists() else {}
    return defaultdict(set, {stage: set(keys) for stage, keys in stored.items()})


def _protocol_hashes(context: Context) -> dict[Path, str]:
    side, paths = context.recipe.resolution, protocol_images(context.recipe.evaluate)
    return {path: hash_file(path, side, path.stat().st_mtime_ns) for path in paths}


@functools.cache
def hash_file(path: Path, side: int, modified: int = 0) -> str:
    """An image's perceptual hash, which is cached until the file is `modified`."""
    return perceptual_hash(load_image(path, side).image)


def _image_stores(context: Context) -> dict[str, Shards]:
    """The shards of each source, by stage. Ready-made triplets are one, once they are stored."""
    stages = list(context.recipe.sources)
    if context.recipe.triplets.source and context.stage not in ("curate", "loras"):
        stages.append("triplets")
    return {stage: context.shards(stage) for stage in stages}


def _held_out_hashes(shards: Shards) -> list[str]:
    if shards.folder.name != "triplets":
        return [meta["phash"] for meta in shards.read_index(HELD_OUT).samples]
    # Their references are not reserved: a few hundred may serve a whole data set.
    return [meta["hashes"][0] for _, meta in shards.scan(shards.catalogue(HELD_OUT))]


def _copies_among_triplets(shards: Shards, hashes: list[str]) -> list[_Copy]:
    samples = shards.scan(shards.catalogue(RENDERINGS))
    rows = [(one.shard, meta["key"], phash) for one, meta in samples for phash in meta["hashes"]]
    matches = find_matches(as_array(row[2] for row in rows), as_array(hashes)).tolist()
    return [_Copy(rows[row][0], rows[row][1], number) for row, number in matches]


def _copies_in(shards: Shards, hashes: list[str]) -> list[_Copy]:
    if shards.folder.name == "triplets":
        return _copies_among_triplets(shards, hashes)
    names, table = list(shards.catalogue(TRAIN)), _hash_table(shards)
    return [
        _Copy(names[table["shard"][row]], key_text(int(table["key"][row])), number)
        for row, number in find_matches(table["phash"], as_array(hashes)).tolist()
    ]


def _hash_table(shards: Shards) -> np.ndarray:
    """Every training image's hash, gathered once from the indexes, which are slow to read."""
    path = shards.folder / HASHES
    with lock(shards.folder.resolve().parent, "hashes", wait=True):
        if not path.exists():
            parts = []
            for number, name in enumerate(stopping.checked(shards.catalogue(TRAIN))):
                rows = shards.hash_rows(name)
                parts.append(part := np.empty(len(rows), _HASH_ROW))
                part["key"], part["shard"], part["phash"] = rows["key"], number, rows["phash"]
            with atomic(path) as partial:
                np.save(partial, np.concatenate(parts))
    return np.load(path, mmap_mode="r")
