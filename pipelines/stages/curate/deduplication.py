"""The end of a source's stage: keep one copy of each image, and hold some images out."""

from collections import Counter
from collections.abc import Callable

import numpy as np

from scadapter.configs.errors import UserError
from scadapter.data.imaging.copies import find_originals
from scadapter.data.imaging.images import to_jpeg
from scadapter.data.imaging.sheets import titled_sheet
from scadapter.data.sources.convert import Skipped
from scadapter.data.storage.files import atomic, write_bytes
from scadapter.data.storage.shards import HELD_OUT, TRAIN, SampleId, Shards, addition_of, source_of
from scadapter.pipelines.runtime import stopping
from scadapter.pipelines.runtime.context import Context
from scadapter.pipelines.runtime.run_files import is_source_in_use

DUPLICATE, COPY = "an exact duplicate", "a copy that was resized or saved again"
_SHOWN = 30  # Pairs on the sheet of copies.


def hold_out_and_deduplicate(
    context: Context, names: list[str], earlier: list[Skipped]
) -> list[Skipped]:
    """Drop all but the largest copy of each image, and move the smallest keys to their own shard.

    No seed enters, so runs with different seeds are scored on the same images, and images that came
    later are held out last. Only the shards
    that lose a sample are written again, and an interrupted pass may be repeated. Returns the
    copies that it dropped. Those skipped `earlier` explain the error if too few are left.
    """
    settings, shards = context.recipe.sources[context.stage], context.shards()
    held = [HELD_OUT] if shards.is_written(HELD_OUT) else []
    order = [*held, *names]
    tables = [shards.hash_rows(name) for name in stopping.checked(order)]
    starts, table = np.cumsum([0, *map(len, tables)]), np.concatenate(tables)
    del tables

    def sample_ids(rows: np.ndarray) -> list[SampleId]:
        owners = np.searchsorted(starts, rows, side="right") - 1
        return [
            SampleId(order[n], int(row - starts[n])) for n, row in zip(owners, rows, strict=True)
        ]

    def by_row(of: Callable[[str], int], of_held: int) -> np.ndarray:
        return np.repeat([*[of_held] * len(held), *map(of, names)], np.diff(starts))

    is_later, additions = by_row(source_of, 0) > 0, by_row(addition_of, -1)
    is_duplicate, listing = np.ones(len(table), bool), context.folder / "copies.npy"
    is_duplicate[np.unique(table["sha256"], return_index=True)[1]] = False
    dropped_before = np.load(listing) if listing.exists() else np.empty(0, np.uint64)
    # Later stages rely on the earlier choice, so a shard that is made again repeats it.
    in_use = set(shards.listed(TRAIN) if is_source_in_use(context.recipe, context.run) else ())
    is_settled = by_row(in_use.__contains__, bool(in_use)).astype(bool)
    is_copy = is_settled & np.isin(table["key"], dropped_before)
    if not is_settled.all():
        # Earlier images stay before later ones, and those of the first source before the others.
        ranking = np.lexsort((-table["area"], is_later, additions))
        originals = np.empty_like(ranking)
        originals[ranking] = ranking[find_originals(table["phash"][ranking])]
        is_copy |= (
            (originals != np.arange(len(table))) & ~is_duplicate & ~is_settled & (additions >= 0)
        )
        gone = np.setdiff1d(dropped_before, table["key"])
        with atomic(listing) as partial:
            np.save(partial, np.concatenate([gone, table["key"][is_copy]]))
        shown = np.flatnonzero(is_copy)[:_SHOWN]
        _write_sheet(context, sample_ids(np.stack([originals[shown], shown], 1).ravel()))
    kept = np.flatnonzero(~is_duplicate & ~is_copy & ~is_later)
    if len(kept) < settings.held_out + 2:
        reasons = Counter(entry.reason for entry in earlier)
        reasons += Counter({DUPLICATE: is_duplicate.sum(), COPY: is_copy.sum()})
        cause = f" Most were skipped as: {reasons.most_common(1)[0][0]}." if reasons else ""
        raise UserError(
            f"{settings.location} gave {len(kept)} usable images, and {settings.held_out + 2} are "
            f"needed: {context.stage}.held_out (at least 2), and 2 to train on.{cause}"
        )
    if not held:
        smallest = kept[np.lexsort((table["key"][kept], additions[kept]))[: settings.held_out]]
        shards.write(HELD_OUT, map(shards.read, sample_ids(smallest)))
    is_held = np.isin(table["key"], shards.hash_rows(HELD_OUT)["key"])
    skipped = []
    for number, name in list(enumerate(order))[len(held) :]:
        span = slice(starts[number], starts[number + 1])
        dropped = {DUPLICATE: is_duplicate[span], COPY: is_copy[span]}
        if is_held[span].any() or any(rows.any() for rows in dropped.values()):
            stopping.check()
            skipped += _rewrite(shards, name, is_held[span], dropped)
    return skipped


def _write_sheet(context: Context, pairs: list[SampleId]) -> None:
    if pairs:
        images = [context.shards().read(sample_id).image() for sample_id in pairs]
        sheet = titled_sheet({"Pairs of an image that was kept and a copy that was not": images})
        write_bytes(context.folder / "copies.jpg", to_jpeg(sheet))
        context.tracker.image("copies", context.folder / "copies.jpg")


def _rewrite(
    shards: Shards, name: str, is_held: np.ndarray, dropped: dict[str, np.ndarray]
) -> list[Skipped]:
    index, is_kept = shards.read_index(name), ~is_held
    skipped = []
    for reason, rows in dropped.items():
        names = (index.samples[row]["name"] for row in np.flatnonzero(rows & is_kept))
        skipped += [Skipped(name, reason, False) for name in names]
        is_kept &= ~rows
    held_out = index.notes.get("held_out", 0) + int(is_held.sum())
    notes = {"skipped": index.notes["skipped"] + skipped, "held_out": held_out}
    sample_ids = (SampleId(name, int(row)) for row in np.flatnonzero(is_kept))
    shards.write(name, map(shards.read, sample_ids), notes)
    return skipped
