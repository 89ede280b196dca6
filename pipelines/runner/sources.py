"""Whether a stage's sources are still those that it read: the same, moved, grown, or changed.

A stage keeps the identity under which it began, and so do the stages after it. A move changes
nothing of that, and more images only raise its count of additions.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from scadapter.configs.locations import local_path
from scadapter.configs.sources import CurateConfig
from scadapter.data.storage.failures import PASSING_REASONS
from scadapter.data.storage.files import read_json
from scadapter.pipelines.runner.signatures import source_signature
from scadapter.pipelines.runtime.run_files import MANIFEST, additions_key
lazy from scadapter.data.sources.changes import find_changes
lazy from scadapter.data.sources.shard_plan import read_plans

type SeenSources = dict[str, Any]  # The limit, and by location a signature or None, in order.


@dataclass
class SourceState:
    seen: SeenSources  # As they are now, without any images that the stage may yet add.
    conflict: str | None = None
    is_extended: bool = False  # The recipe asks for more: a further source, or a higher limit.
    added: list[str] = field(default_factory=list)  # New files or rows.
    failed: int = 0  # Downloads that may succeed now.
    signatures: list[str | None] = field(default_factory=list)  # With the `added` images.

    @property
    def grown(self) -> SeenSources:
        return self.seen | {"signatures": self.signatures}


def compare_sources(
    folder: Path, settings: CurateConfig, record: dict[str, Any], examines: bool
) -> SourceState | None:
    """None if they are other sources. Unless it `examines`, it trusts those that have not moved."""
    before, locations = seen_before(folder.name, record), list(settings.weights)
    limits = [limit or float("inf") for limit in (before["limit"], settings.limit)]
    if len(locations) < len(before["locations"]) or limits[1] < limits[0]:
        return None
    state = SourceState({"limit": settings.limit, "locations": locations, "signatures": []})
    state.is_extended = len(locations) > len(before["locations"]) or limits[1] > limits[0]
    additions = int(record["inputs"].get(additions_key(folder.name), 0))

    def plans_of(number: int) -> list[Any]:
        return [one for one in read_plans(folder, settings, additions) if one.number == number]

    for number, part in enumerate(settings.parts):
        is_known = number < len(before["locations"])
        old = before["signatures"][number] if is_known else None
        has_moved = is_known and part.location != before["locations"][number]
        now = source_signature(part) if examines or has_moved or not is_known else None
        if has_moved and not (old and now):
            return None
        differs = old and now and old != now
        if (
            is_known
            and limits[1] > limits[0]
            and any(one.source.kind == "mirror" for one in plans_of(number))
        ):
            return None  # Its limit decides how much of every tar is read.
        changes = None
        if differs and not (plans := plans_of(number)):
            return None
        if differs:
            changes = find_changes(folder, plans, record["started"])
            if changes.conflict and has_moved:
                return None
            state.conflict = state.conflict or changes.conflict
            state.added += changes.added
        state.signatures.append(now or old)
        state.seen["signatures"].append(old if changes and changes.added else now or old)
    if examines and (folder / MANIFEST).exists():
        skipped = read_json(folder / MANIFEST)["counts"]["skipped"]
        state.failed = sum(skipped.get(reason, 0) for reason in PASSING_REASONS)
    return state


def seen_before(stage: str, record: dict[str, Any]) -> SeenSources:
    """Until its sources first change, a record has them only in its settings and inputs."""
    if "sources" in record:
        return record["sources"]
    source, joined = record["settings"][f"{stage}.source"], record["inputs"].get(f"{stage}.source")
    locations, local = (
        [source] if isinstance(source, str) else source,
        iter((joined or "").split("; ")),
    )
    return {
        "limit": record["settings"].get(f"{stage}.limit"),
        "locations": locations,
        "signatures": [next(local, None) or None if local_path(one) else None for one in locations],
    }


def as_first_named(settings: dict[str, Any], stage: str, record: dict[str, Any]) -> dict[str, Any]:
    """Any stage's `settings`, with the sources of `stage` as its `record` first named them."""
    source, limit, first = f"{stage}.source", f"{stage}.limit", record["settings"]
    pinned = {key: first.get(key) for key in (source, limit) if key in settings}
    if isinstance(weighted := settings.get(source), list) and isinstance(weighted[0], dict):
        names = [first[source]] if isinstance(first[source], str) else first[source]
        pinned[source] = [
            one | {"source": names[number] if number < len(names) else f"source {number + 1}"}
            for number, one in enumerate(weighted)
        ]
    return settings | pinned
