"""The end of a source's stage: keep one copy of each image, and hold some images out."""

from collections import Counter

import numpy as np

from scadapter.configs.errors import UserError
from scadapter.data.copies import as_array, find_originals
from scadapter.data.files import atomic, write_bytes
from scadapter.data.images import to_jpeg
from scadapter.data.shards import HELD_OUT, Place, Shards
from scadapter.data.sheets import titled_sheet
from scadapter.data.sources.convert import Skipped
from scadapter.pipelines.running import stopping
from scadapter.pipelines.running.context import Context
from scadapter.pipelines.running.records import is_source_in_use

DUPLICATE, COPY = "an exact duplicate", "a copy that was resized or saved again"
_ROW = np.dtype([("key", "u8"), ("sha256", "u8"), ("area", "i4"), ("phash", "u8", 4)])
_SHOWN = 30  # Pairs on the sheet of copies.


def hold_out_and_deduplicate(context: Context, names: list[str], reasons: Counter[str]) -> None:
    """Drop all but the largest copy of each image, and move the smallest keys to their own shard.

    No seed enters, so runs with different seeds are scored on the same images. Only the shards
    that lose a sample are written again, and an interrupted pass may be repeated. `reasons` says
    why samples were skipped earlier, for the error if too few are left.
    """
    settings, shards = context.recipe.sources[context.stage], context.shards()
    held = [HELD_OUT] if shards.is_written(HELD_OUT) else []
    order = [*held, *names]
    tables = [_read_rows(shards, name) for name in order]
    starts, table = np.cumsum([0, *map(len, tables)]), np.concatenate(tables)
    del tables

    def places(rows: np.ndarray) -> list[Place]:
        owners = np.searchsorted(starts, rows, side="right") - 1
        return [Place(order[n], int(row - starts[n])) for n, row in zip(owners, rows, strict=True)]

    is_duplicate, listing = np.ones(len(table), bool), context.folder / "copies.npy"
    is_duplicate[np.unique(table["sha256"], return_index=True)[1]] = False
    dropped_before = np.load(listing) if listing.exists() else np.empty(0, np.uint64)
    if is_source_in_use(context.recipe, context.run):
        # Later stages rely on the earlier choice, so a shard that is made again repeats it.
        is_copy = np.isin(table["key"], dropped_before)
    else:
        originals = _originals(table, starts[len(held)])
        is_copy = (originals != np.arange(len(table))) & ~is_duplicate
        gone = np.setdiff1d(dropped_before, table["key"])
        with atomic(listing) as partial:
            np.save(partial, np.concatenate([gone, table["key"][is_copy]]))
        shown = np.flatnonzero(is_copy)[:_SHOWN]
        _write_sheet(context, places(np.stack([originals[shown], shown], 1).ravel()))
    kept = np.flatnonzero(~is_duplicate & ~is_copy)
    if len(kept) < settings.held_out + 2:
        reasons = reasons + Counter({DUPLICATE: is_duplicate.sum(), COPY: is_copy.sum()})
        cause = f" Most were skipped as: {reasons.most_common(1)[0][0]}." if reasons else ""
        raise UserError(
            f"{settings.source} gave {len(kept)} usable images, and {settings.held_out + 2} are "
            f"needed: {settings.SECTION}.held_out (at least 2), and 2 to train on.{cause}"
        )
    if not held:
        smallest = kept[np.argsort(table["key"][kept], kind="stable")[: settings.held_out]]
        shards.write(HELD_OUT, map(shards.read, places(smallest)))
    is_held = np.isin(table["key"], _read_rows(shards, HELD_OUT)["key"])
    for number, name in list(enumerate(order))[len(held) :]:
        span = slice(starts[number], starts[number + 1])
        dropped = {DUPLICATE: is_duplicate[span], COPY: is_copy[span]}
        if is_held[span].any() or any(rows.any() for rows in dropped.values()):
            stopping.check()
            _rewrite(shards, name, is_held[span], dropped)


def _read_rows(shards: Shards, name: str) -> np.ndarray:
    stopping.check()
    samples = shards.hashed_index(name).samples
    rows = np.empty(len(samples), _ROW)
    rows["key"] = [int(meta["key"], 16) for meta in samples]
    rows["sha256"] = [int(meta["sha256"][:16], 16) for meta in samples]
    rows["area"] = [meta["full_width"] * meta["full_height"] for meta in samples]
    rows["phash"] = as_array(meta["phash"] for meta in samples)
    return rows


def _originals(table: np.ndarray, held_out: int) -> np.ndarray:
    """The row that stays in each row's place. The first `held_out` rows always stay."""
    by_size = held_out + np.argsort(-table["area"][held_out:], kind="stable")
    ranking = np.concatenate([np.arange(held_out), by_size])
    originals = np.empty_like(ranking)
    originals[ranking] = ranking[find_originals(table["phash"][ranking])]
    return originals


def _write_sheet(context: Context, pairs: list[Place]) -> None:
    if pairs:
        images = [context.shards().read(place).image() for place in pairs]
        sheet = titled_sheet({"Pairs of an image that was kept and a copy that was not": images})
        write_bytes(context.folder / "copies.jpg", to_jpeg(sheet))
        context.tracker.image("copies", context.folder / "copies.jpg")


def _rewrite(
    shards: Shards, name: str, is_held: np.ndarray, dropped: dict[str, np.ndarray]
) -> None:
    index, is_kept = shards.read_index(name), ~is_held
    skipped = list(index.notes["skipped"])
    for reason, rows in dropped.items():
        names = (index.samples[row]["name"] for row in np.flatnonzero(rows & is_kept))
        skipped += [Skipped(name, reason, False) for name in names]
        is_kept &= ~rows
    notes = {"skipped": skipped, "held_out": index.notes.get("held_out", 0) + int(is_held.sum())}
    places = (Place(name, int(row)) for row in np.flatnonzero(is_kept))
    shards.write(name, map(shards.read, places), notes)
