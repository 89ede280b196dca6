"""How a local source differs from what a stage has made of it."""

import hashlib
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import pyarrow.parquet as pq

from scadapter.data.sources.entries import without_secrets
from scadapter.data.sources.file_tree import FileTree
from scadapter.data.sources.shard_plan import ROWS, ShardPlan, list_rows, write_rows
from scadapter.data.sources.source import find_source
from scadapter.data.storage.shards import HELD_OUT, Shards


class SourceChanges(NamedTuple):
    added: list[str]  # The images that one more addition would have.
    conflict: str | None = None  # What has become of images that the stage holds.


def find_changes(stage: Path, plans: Sequence[ShardPlan], since: float) -> SourceChanges:
    """`plans` are those of one source. Only files that were written after `since` are read."""
    settings = plans[0].settings
    source = find_source(settings, stage.name)
    if source.kind == "mirror" or source.kind != plans[0].source.kind:
        return SourceChanges(
            [], "its files have changed. To add tars, list them as a further source"
        )
    captions = {
        key: caption
        for batch in list_rows(source, settings, Counter())
        for key, caption in zip(batch["key"].to_pylist(), batch["caption"].to_pylist(), strict=True)
    }
    names = [*[HELD_OUT] * (plans[0].number == 0), *[*plan.names for plan in plans]]
    samples = (shards := Shards(stage)).scan(filter(shards.has_index, names))
    stored = {meta["name"]: meta["sha256"] for _, meta in samples}
    faults: dict[str, str] = {}
    tree = FileTree(Path(source.files[0])) if source.kind == "folder" else None
    untouched: set[bytes] = set()  # A file that was skipped is only new if it was written again.
    for row in [*plan.rows.select(["key", "name", "caption"]).to_pylist() for plan in plans]:
        name = os.fsdecode(row["name"])
        name = name if source.kind == "folder" else without_secrets(name)
        if row["key"] not in captions:
            is_there = source.kind == "folder" and Path(source.files[0], name).exists()
            faults |= {name: "is gone"} if name in stored and not is_there else {}
        elif (
            captions[row["key"]] != row["caption"]
            and name in stored
            and (row["caption"] or plans[0].version > 1)
        ):
            faults[name] = "has another caption"
        elif tree:
            path = tree.path / name if tree.path.is_dir() else tree.path
            if not path.exists() or path.stat().st_ctime <= since:
                untouched.add(row["name"])
            elif name in stored and hashlib.sha256(tree.read(name)).hexdigest() != stored[name]:
                faults[name] = "is another image"
    if faults:
        name, more = min(faults), f", and {len(faults) - 1:,} more differ" * (len(faults) > 1)
        return SourceChanges([], f"its files have changed: {name} {faults[name]}{more}")
    with TemporaryDirectory() as scratch:
        write_rows(settings, plans, Path(scratch, ROWS), Counter(), stage.name)
        added = set(pq.read_table(Path(scratch, ROWS))["name"].to_pylist()) - untouched
    return SourceChanges(sorted(without_secrets(os.fsdecode(name)) for name in added))
