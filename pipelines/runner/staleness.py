"""Which stages of a run's folder still fit a recipe, and which images they will take in."""

from collections.abc import Collection
from pathlib import Path
from typing import Any, Literal

from scadapter.configs.errors import UserError
from scadapter.configs.recipe import Recipe
from scadapter.pipelines.runner.changes import OF_FILES, compare_record
from scadapter.pipelines.runner.migration import read_record
from scadapter.pipelines.runner.ownership import has_work
from scadapter.pipelines.runner.planning import ADAPTER, Stage, stages_of
from scadapter.pipelines.runner.signatures import joined_signature, signatures, sources_read_once
from scadapter.pipelines.runner.sources import (
    as_first_named,
    compare_sources,
)
from scadapter.pipelines.runner.stage_status import StageStatus
from scadapter.pipelines.runtime.run_files import (
    SETTINGS,
    additions_key,
)

_BULKY = ("curate", "triplets", "encode")  # Users delete these to free the disk.


def stage_statuses(
    recipe: Recipe,
    run: Path,
    examined: Collection[Stage] | None = None,
    takes: Literal["nothing", "files", "all"] = "nothing",
) -> list[StageStatus]:
    """Every stage's status. If some are `examined`, only their inputs are read afresh.

    Beyond what the recipe names, the sources' stages may take new `files`, or `all`: those, and the
    downloads that failed for a passing reason.
    """
    statuses: list[StageStatus] = []
    inputs: dict[str, str] = {}
    pinned: dict[str, dict[str, Any]] = {}  # The records of the sources' stages that still fit.
    for stage in stages_of(recipe):
        examines = examined is None or stage in examined
        record = read_record(run / stage.name / SETTINGS)
        looks = examines or (record and _has_other_paths(stage, recipe, record))
        inputs = inputs | (signatures(recipe, stage) if looks else {})
        # If a source's stage turns out to be stale, it starts afresh under its sources' new names.
        for first in (record, {}):
            status = StageStatus(stage, run / stage.name, stage.settings(recipe), dict(inputs))
            if stage.name in recipe.sources:
                status.inputs |= _source_inputs(status, recipe, first, examines, takes)
            fitting = pinned | ({stage.name: record} if status.sources else {})
            for name, kept in fitting.items():
                status.settings = as_first_named(status.settings, name, kept)
            if first:
                compare_record(status, record, status.inputs, recipe)
                verdict = status.state, status.changes
            elif record:
                status.state, status.changes = verdict
            if not status.sources or status.state not in ("stale", "new"):
                break
        if status.state not in ("stale", "new"):
            skipped = {*status.changes, *map(additions_key, recipe.sources)}
            unchanged = {
                k: v for k, v in record["inputs"].items() if not {k, k.split()[0]} & skipped
            }
            status.inputs = unchanged | status.inputs
        inputs, pinned = status.inputs, fitting
        statuses.append(status)
    _mark_freed(statuses, examined)
    return statuses


def plan_run(
    recipe: Recipe, run: Path, stages: Collection[Stage] | None, discard_stale: bool
) -> list[StageStatus]:
    """The statuses to act on. Images that have merely appeared never cost an adapter unasked."""

    def stale(statuses: list[StageStatus]) -> set[Stage]:
        return {status.stage for status in statuses if status.state == "stale"}

    with sources_read_once():
        without = stage_statuses(recipe, run, stages)
        found = [status.sources for status in without if status.sources]
        if any(one.failed for one in found):
            with_all = stage_statuses(recipe, run, stages, "all")
            if stale(with_all) == stale(without):
                return with_all
        if any(one.added for one in found):
            with_files = stage_statuses(recipe, run, stages, "files")
            adapter = next(status for status in without if status.stage is ADAPTER)
            chosen = (status for status in without if stages is None or status.stage in stages)
            is_sole_aim = all(one.is_done for one in chosen) and not any(
                one.changes for one in without
            )
            is_asked = discard_stale and (adapter.state in ("new", "stale") or is_sole_aim)
            if is_asked or stale(with_files) == stale(without):
                return with_files
    return without


def left_out(statuses: list[StageStatus]) -> list[str]:
    """What to tell the user of new images that the run goes on without."""
    return [
        f"{one.stage.name}.source has {len(added):,} new images, such as {added[0]}. The run goes "
        "on without them. To take them in, give another --out with --from. Or give --discard-stale "
        "and no other change, which deletes what was trained without them."
        for one in statuses
        if one.sources and not one.is_adding and (added := one.sources.added)
    ]


def refuse_stale(statuses: list[StageStatus]) -> None:
    stale = [status for status in statuses if status.state == "stale"]
    if stale:
        changes = [f"  {key}: {change}" for key, change in stale[0].changes.items()]
        more = [f"  and {len(changes) - 8} more"] if len(changes) > 8 else []
        run = stale[0].folder.parent
        is_of_files = any(OF_FILES in change for change in changes)
        going_on = "put the files back" if is_of_files else f"give {run} as the recipe"
        parts = [one.stage.name + " in part" * bool(one.outdated) for one in stale]
        raise UserError(
            f"{stale[0].folder} was made with other settings or inputs:\n"
            + "\n".join([*changes[:8], *more])
            + f"\nTo go on as it was, {going_on}. Or give another --out with --from {run}, or add "
            + f"--discard-stale to delete and redo {', '.join(parts)}."
        )


def _has_other_paths(stage: Stage, recipe: Recipe, record: dict[str, Any]) -> bool:
    """Only a look at the files tells whether an input has moved, or is another."""
    return any(
        str(value).startswith("/") and record["settings"].get(key, value) != value
        for key, value in stage.settings(recipe).items()
        if key.removesuffix(".source") not in recipe.sources
    )


def _source_inputs(
    status: StageStatus, recipe: Recipe, record: dict[str, Any], examines: bool, takes: str
) -> dict[str, str]:
    """The identity of the stage's sources. It also fills in the status's `sources`."""
    name, settings = status.stage.name, recipe.sources[status.stage.name]
    key, is_own = f"{name}.source", not status.folder.is_symlink()
    if record and has_work(status.folder, name):
        status.sources = compare_sources(status.folder, settings, record, examines)
        if not status.sources and "sources" in record:  # Its settings may be those of its start.
            status.changes[key] = "not the sources, or not the limit, that it has read since"
    if not (sources := status.sources):
        signature = joined_signature(settings) if examines else None
        return {key: signature} if signature else {}
    if sources.conflict:
        status.changes[key] = sources.conflict
    is_offered = (takes != "nothing" and sources.added) or (takes == "all" and sources.failed)
    status.is_adding = sources.is_extended or bool(is_own and is_offered)
    if status.is_adding:
        sources.seen = sources.grown
    count = int(record["inputs"].get(additions_key(name), 0)) + status.is_adding
    identity = {key: record["inputs"].get(key), additions_key(name): count and str(count)}
    return {key: value for key, value in identity.items() if value}


def _mark_freed(statuses: list[StageStatus], examined: Collection[Stage] | None) -> None:
    """A stage that a command names as its last is made again all the same."""
    last = next((one for one in reversed(statuses) if one.stage in (examined or ())), None)
    for number, status in reversed(list(enumerate(statuses[:-2]))):  # The last two are the results.
        is_deleted = status.state == "new" and not (status.folder / SETTINGS).exists()
        is_gone = status.lost or (is_deleted and status.stage.name in _BULKY)
        readers = statuses[number + 1 :]
        readers = readers[:2] if status.stage.name == "encode" else readers
        is_idle = all(reader.is_done for reader in readers) and status is not last
        if is_gone and is_idle:
            status.state = "freed"
