"""Which images go into which shard. Images that come later get a plan and shards of their own."""

import itertools
import math
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from scadapter.configs.errors import UserError
from scadapter.configs.locations import local_path
from scadapter.configs.sources import CurateConfig
from scadapter.data.sources.convert import Skipped
from scadapter.data.sources.download import Downloader
from scadapter.data.sources.entries import Entry, key_number, key_text, without_secrets
from scadapter.data.sources.folder import folder_entries, list_folder
from scadapter.data.sources.mirror import mirror_entries
from scadapter.data.sources.plan import SCHEMA, as_batches, write_plan
from scadapter.data.sources.source import Source, find_source
from scadapter.data.sources.table import WITH_SECRETS, list_table, table_entries
from scadapter.data.storage.failures import PASSING_REASONS
from scadapter.data.storage.files import read_json, write_csv, write_json
from scadapter.data.storage.shards import TRAIN, Shards, addition_of, source_of, training_shard
from scadapter.data.storage.urls import Poll

PLAN, ROWS, FILES = "plan.json", "plan.parquet", "files.csv"
VERSION = 2  # Version 1 read captions only from .txt, CSV and JSON Lines.


class ShardPlan:
    """One source's share of one addition. It is made once, and every part of the stage reads it."""

    def __init__(self, stage: Path, settings: CurateConfig, number: int, addition: int) -> None:
        """`number` is the source's, and `stage` the folder of its stage."""
        self.settings, self.number, self.addition = settings.parts[number], number, addition
        folder = plan_folder(stage, number, addition)
        saved, self._stage, self._rows = read_json(folder / PLAN), stage, folder / ROWS
        self.source, self.version, self.files = (
            Source(**saved["source"]),
            saved["version"],
            folder / FILES,
        )
        self.tally: dict[str, int] = saved["rows"]  # What became of a table's rows.
        self._table = pq.ParquetFile(self._rows) if self._rows.exists() else None
        if self.source.kind != "mirror" and not self._table:
            raise _lost(self._rows, stage)
        count = self._table.num_row_groups if self._table else len(self.source.files)
        self.names = [training_shard(number, shard, addition) for shard in range(count)]
        if self.source.kind == "folder":  # It may have been moved since.
            self.source = Source("folder", [str(local_path(self.settings.location))])

    @property
    def rows(self) -> pa.Table:
        return self._table.read() if self._table else SCHEMA.empty_table()

    @property
    def quota(self) -> int | None:
        """The most samples in a shard. A mirror meets `limit` by reading the start of each tar."""
        limit = self.settings.limit
        return math.ceil(limit / len(self.names)) if limit and not self._table else None

    def is_tried_again(self, entry: Skipped) -> bool:
        """Whether the next addition has the image: a file may be replaced, and a server be back."""
        kind = self.source.kind
        return kind == "folder" or (kind == "table" and entry.reason in PASSING_REASONS)

    def failed_rows(self) -> pa.Table:
        """The rows that the next addition tries again."""
        shards, failed = Shards(self._stage), [SCHEMA.empty_table()]
        for number, name in enumerate(self.names):
            notes = shards.read_index(name).notes if shards.has_index(name) else {"skipped": []}
            entries = (Skipped(*entry) for entry in notes["skipped"])
            names = {entry.name for entry in entries if self.is_tried_again(entry)}
            if names and self._table:
                rows = self._table.read_row_group(number)
                shown = map(os.fsdecode, rows["name"].to_pylist())
                failed.append(
                    rows.filter([without_secrets(one) in names or one in names for one in shown])
                )
        return pa.concat_tables(failed)

    def entries(self, shard: int, downloader: Downloader, poll: Poll) -> Iterator[Entry]:
        """Later sources get keys of their own, since their files may have the first one's names."""
        for entry in self._entries(shard, downloader, poll):
            key = key_text(key_number(f"{self.number}/{entry.key}"))
            yield replace(entry, key=key) if self.number else entry

    def _entries(self, shard: int, downloader: Downloader, poll: Poll) -> Iterator[Entry]:
        if not self._table:
            is_local = local_path(self.settings.location)
            files = find_source(self.settings).files if is_local else self.source.files
            return mirror_entries(files[shard], shard, self.settings.download, poll)
        rows = self._table.read_row_group(shard).to_pylist()
        if self.source.kind == "folder":
            return folder_entries(Path(self.source.files[0]), rows)
        urls = self._whole_urls
        return table_entries(
            (row | {"name": urls.get(row["key"], row["name"])} for row in rows), downloader
        )

    @cached_property
    def _whole_urls(self) -> dict[int, bytes]:
        """A plan holds no secret, so URLs that may have one are read from the source again."""
        if not self.tally.get(WITH_SECRETS):
            return {}
        files, keys, urls = (
            find_source(self.settings).files,
            self.rows["key"].combine_chunks(),
            dict[int, bytes](),
        )
        for batch in list_table(files, self.settings, Counter(), secrets=True):
            planned = batch.filter(pc.is_in(batch["key"], keys))
            for key, url in zip(
                planned["key"].to_pylist(), planned["name"].to_pylist(), strict=True
            ):
                urls.setdefault(key, url)
        return urls


def plan_folder(stage: Path, number: int, addition: int) -> Path:
    folder = stage / f"source-{number}" if number else stage
    return folder / f"added-{addition}" if addition else folder


def read_plans(stage: Path, settings: CurateConfig, additions: int) -> list[ShardPlan]:
    """The plans that exist, the earliest addition first."""
    every = itertools.product(range(additions + 1), range(len(settings.parts)))
    return [
        ShardPlan(stage, settings, number, addition)
        for addition, number in every
        if (plan_folder(stage, number, addition) / PLAN).exists()
    ]


def make_plans(stage: Path, settings: CurateConfig, additions: int) -> list[ShardPlan]:
    """Give each source its plan for the latest addition, unless it has one. Returns all plans."""
    plans = read_plans(stage, settings, additions)
    for number, part in enumerate(settings.parts):
        folder = plan_folder(stage, number, additions)
        if (folder / PLAN).exists():
            continue
        earlier, tally = [plan for plan in plans if plan.number == number], Counter[str]()
        if earlier and earlier[0].source.kind == "mirror":
            source = Source("mirror", [])
        else:
            source = write_rows(part, earlier, folder / ROWS, tally, stage.name)
        is_empty = source.kind != "mirror" and not pq.read_metadata(folder / ROWS).num_rows
        if is_empty and not earlier:
            raise UserError(
                f"No row of {part.location} passes curate.min_side, curate.max_aspect and "
                "curate.exclude_words."
            )
        write_json(folder / PLAN, {"version": VERSION, "source": vars(source), "rows": tally})
    plans = read_plans(stage, settings, additions)
    if unplanned := set(Shards(stage).listed(TRAIN)).difference(*(plan.names for plan in plans)):
        raise _lost(
            plan_folder(stage, source_of(min(unplanned)), addition_of(min(unplanned))) / PLAN, stage
        )
    return plans


def _lost(path: Path, stage: Path) -> UserError:
    return UserError(
        f"{path} is gone, which says what belongs in each shard of {stage.name}. Restore it, or "
        "start again under another --out."
    )


def list_rows(
    source: Source, settings: CurateConfig, tally: Counter[str], roles: dict[str, str] | None = None
) -> Iterator[pa.Table]:
    if source.kind == "folder":
        return as_batches(list_folder(Path(source.files[0]), roles))
    return list_table(source.files, settings, tally)


def write_rows(
    settings: CurateConfig,
    earlier: Sequence[ShardPlan],
    path: Path,
    tally: Counter[str],
    stage: str,
) -> Source:
    """Plan the rows that no `earlier` plan has, up to the limit, and those to be tried again."""
    planned = pc.unique(
        pa.concat_tables([SCHEMA.empty_table(), *(one.rows for one in earlier)])["key"]
    )
    failed = earlier[-1].failed_rows() if earlier else SCHEMA.empty_table()
    room = (settings.limit or math.inf) - len(planned)
    source = find_source(settings, stage) if room > 0 else earlier[0].source
    if source.kind == "mirror":
        return source
    listed, roles = Counter[str](), dict[str, str]()
    batches = list_rows(source, settings, listed, roles) if room > 0 else ()
    unplanned = (one.filter(pc.invert(pc.is_in(one["key"], planned))) for one in batches)
    write_plan(
        unplanned,
        settings.model_copy(update={"limit": settings.limit and max(room, 1)}),
        path,
        failed,
    )
    if roles:
        write_csv(path.with_name(FILES), [("file", "what became of it"), *roles.items()])
    if listed[WITH_SECRETS] or any(plan.tally.get(WITH_SECRETS) for plan in earlier):
        tally[WITH_SECRETS] = listed.pop(WITH_SECRETS, 1)
    tally.update(() if earlier else listed)
    if source.kind == "table":
        tally["chosen"] = pq.read_metadata(path).num_rows - len(failed)
    return source
