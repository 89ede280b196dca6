"""Choose the rows with the smallest keys, each once, and lay them out shard by shard.

The plan is a Parquet file with a row group for each shard. Rows wait on disk, split by their
keys' top bits, so memory holds the keys and one such part, whatever the size of the source.
"""

import itertools
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from scadapter.configs.sources import CurateConfig
from scadapter.data.datasets.captions import word_pattern
from scadapter.data.sources.entries import CREDITS, first_caption, without_secrets
from scadapter.data.storage.files import atomic

# A file's name is bytes, since it need not be UTF-8.
SCHEMA = pa.schema(
    {"key": pa.uint64(), "name": pa.binary()}
    | dict.fromkeys(("caption", "hash", *CREDITS), pa.string())
)
BATCH = 50_000
_PART_BITS = 7


def as_batches(rows: Iterable[dict[str, Any]], schema: pa.Schema = SCHEMA) -> Iterator[pa.Table]:
    def cell(value: Any, name: str) -> Any:
        value = first_caption(value) if name == "caption" else value
        if name in CREDITS and isinstance(value, str):
            value = without_secrets(value)
        if value in (None, ""):
            return None
        if name == "key":
            return value
        return os.fsencode(value) if name == "name" else str(value).encode(errors="replace")

    for batch in itertools.batched(rows, BATCH // 10, strict=False):
        columns = {name: [cell(row.get(name), name) for row in batch] for name in schema.names}
        yield pa.table(columns, schema)


def write_plan(
    batches: Iterable[pa.Table], settings: CurateConfig, path: Path, first: pa.Table | None = None
) -> None:
    """The rows in `first` come before the chosen ones, and do not count towards the limit."""
    with (
        atomic(path) as partial,
        TemporaryDirectory(prefix=partial.name, dir=path.parent) as scratch,
        pq.ParquetWriter(partial, SCHEMA) as writer,
    ):
        waiting, wanted = first or SCHEMA.empty_table(), settings.limit or np.inf
        for part in _spill(_contenders(batches, settings), Path(scratch)):
            rows = _distinct(pa.ipc.open_stream(part).read_all())
            rows = rows.slice(0, int(min(wanted, len(rows))))
            wanted -= len(rows)
            waiting = pa.concat_tables([waiting, rows])
            while len(waiting) >= settings.shard_size:
                writer.write_table(waiting.slice(0, settings.shard_size))
                waiting = waiting.slice(settings.shard_size)
            if not wanted:
                break
        if len(waiting):
            writer.write_table(waiting)


def _contenders(batches: Iterable[pa.Table], settings: CurateConfig) -> Iterator[pa.Table]:
    """Drop rows that can no longer be chosen, and only then search the captions, which is slow."""
    best, cutoff = [np.empty(0, np.uint64)], np.uint64(2**64 - 1)
    for batch in batches:
        batch = batch.filter(batch["key"].to_numpy() <= cutoff)
        if settings.exclude_words:
            found = pc.match_substring_regex(batch["caption"], word_pattern(settings.exclude_words))
            batch = batch.filter(pc.invert(found.fill_null(False)))
        yield batch
        if settings.limit:
            best.append(batch["key"].to_numpy())
            if sum(map(len, best)) > 1.25 * settings.limit:
                keys = np.sort(np.concatenate(best))
                best = [keys[np.concatenate([[True], keys[1:] != keys[:-1]])][: settings.limit]]
                cutoff = best[0][-1] if len(best[0]) == settings.limit else cutoff


def _spill(batches: Iterable[pa.Table], folder: Path) -> list[str]:
    parts = [str(folder / str(number)) for number in range(2**_PART_BITS)]
    starts = np.arange(len(parts), dtype=np.uint64) << np.uint64(64 - _PART_BITS)
    with ExitStack() as stack:
        writers = [stack.enter_context(pa.ipc.new_stream(part, SCHEMA)) for part in parts]
        for batch in batches:
            batch = batch.sort_by("key")
            bounds = [*np.searchsorted(batch["key"].to_numpy(), starts), len(batch)]
            for writer, (start, end) in zip(writers, itertools.pairwise(bounds), strict=True):
                if end > start:
                    writer.write_table(batch.slice(start, end - start))
    return parts


def _distinct(rows: pa.Table) -> pa.Table:
    """The first row of each key, sorted by key."""
    return rows.take(np.unique(rows["key"].to_numpy(), return_index=True)[1])
