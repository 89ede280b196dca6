"""What a run's folder records of each stage, and whether that still fits the recipe.

`settings.json` is written when a stage starts, so that even unfinished work is never mixed with
work under other settings. `manifest.json` is written last.
"""

import hashlib
import json
import re
import time
import uuid
from collections.abc import Collection
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

from scadapter.configs.dependence import find_dependence
from scadapter.configs.errors import UserError
from scadapter.configs.keys import matches
from scadapter.configs.recipe import Recipe
from scadapter.data.storage.files import read_json, write_json
from scadapter.pipelines.runner.inputs import needed_models
from scadapter.pipelines.runner.migration import RECORD_VERSION, migrate_settings, read_record
from scadapter.pipelines.runner.ownership import has_work, own_files, style_files
from scadapter.pipelines.runner.planning import ADAPTER, Stage, stages_of
from scadapter.pipelines.runner.results import find_lost
from scadapter.pipelines.runner.signatures import joined_signature, signatures, sources_read_once
from scadapter.pipelines.runner.sources import (
    SourceState,
    as_first_named,
    compare_sources,
    seen_before,
)
from scadapter.pipelines.runtime.run_files import (
    ERROR,
    MANIFEST,
    SETTINGS,
    TRAINED,
    additions_key,
    list_checkpoints,
)

_LIBRARIES = ("scadapter", "torch", "diffusers", "transformers", "open_clip_torch", "lightning")

_OF_FILES = "its files have changed"
_SOURCES = ("curate.source", "pairs.source")
_ADDING = ("curate", "pairs", "loras", "triplets", "encode")  # They keep their work if images come.
_BULKY = ("curate", "triplets", "encode")  # Users delete these to free the disk.
# Settings after `curate` that the cache of the source's own images depends on.
_ENCODING = ("models.backbone", "models.vae", "encode", "extractor.patch_statistics")

# stale: made under other settings.  outgrown: made from another number of steps.
# freed: its files are gone, and nothing that is left to do needs them.
State = Literal["new", "unfinished", "finished", "stale", "outgrown", "freed"]


@dataclass
class StageStatus:
    """How one stage of a run's folder compares with a recipe."""

    stage: Stage
    folder: Path
    settings: dict[str, Any]
    inputs: dict[str, str]
    state: State = "new"
    changes: dict[str, str] = field(default_factory=dict)
    outdated: str | None = None  # If only a part of it is stale, the pattern of those files.
    lost: list[str] = field(default_factory=list)  # Results that have gone since it finished.
    sources: SourceState | None = None
    is_adding: bool = False  # It takes in more images than its record tells of.

    @property
    def is_done(self) -> bool:
        return self.state in ("finished", "freed")

    def doomed(self) -> list[Path]:
        """The files that must go before it runs."""
        if self.state not in ("stale", "new") or not self.folder.exists():
            return []
        if self.folder.is_symlink():  # Another run's work, which it may have yet to make.
            return [self.folder] * (self.state == "stale")
        if not (self.folder / SETTINGS).exists() and has_work(self.folder, self.stage.name):
            raise UserError(
                f"{self.folder} has no {SETTINGS}, so its origin is unknown. Move it away."
            )
        return own_files(self.folder, self.stage.name, self.outdated)

    def note_sources(self) -> None:
        """Record a move, so that it need not be found out again."""
        record = read_record(self.folder / SETTINGS)
        if self.sources and record and self.sources.seen != seen_before(self.stage.name, record):
            write_json(self.folder / SETTINGS, record | {"sources": self.sources.seen})

    def begin(self) -> str:
        """Record the settings, and return an id that stays the same across restarts."""
        path = self.folder / SETTINGS
        earlier = read_record(path)
        record = {"id": uuid.uuid4().hex[:12], "started": time.time(), "version": RECORD_VERSION}
        record |= earlier | {"settings": self.settings, "inputs": self.inputs}
        record |= {"sources": self.sources.seen} if self.sources else {}
        (self.folder / MANIFEST).unlink(missing_ok=True)
        if record != earlier:
            write_json(path, record)
        return str(record["id"])

    def complete(self, recipe: Recipe, counts: dict[str, Any]) -> None:
        identity = json.dumps([self.settings, self.inputs], sort_keys=True)
        models = {
            role: {"location": location, "revision": self.inputs.get(f"models.{role}")}
            for role, location in needed_models(recipe, [self.stage]).items()
        }
        manifest = {
            "version": RECORD_VERSION,
            "stage": self.stage.name,
            "fingerprint": hashlib.sha256(identity.encode()).hexdigest(),
            "counts": counts,
            "finished": time.strftime("%Y-%m-%dT%H:%M:%S%z"),
            "seconds": round(time.time() - read_json(self.folder / SETTINGS)["started"], 1),
            "versions": {library: version(library) for library in _LIBRARIES},
            "models": models,
        }
        (self.folder / ERROR).unlink(missing_ok=True)
        write_json(self.folder / MANIFEST, manifest)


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
    pinned: dict[
        str, dict[str, Any]
    ] = {}  # The record of each source's stage whose work still fits.
    for stage in stages_of(recipe):
        status = StageStatus(stage, run / stage.name, stage.settings(recipe), {})
        record, examines = (
            read_record(status.folder / SETTINGS),
            examined is None or stage in examined,
        )
        inputs = inputs | (signatures(recipe, stage) if examines else {})
        if stage.name in recipe.sources:
            inputs |= _source_inputs(status, recipe, record, examines, takes)
            pinned |= {stage.name: record} if status.sources else {}
        for name, first in pinned.items():
            status.settings = as_first_named(status.settings, name, first)
        if record:
            _compare(status, record, inputs, recipe)
            if status.state not in ("stale", "new"):
                inputs = {
                    k: v for k, v in record["inputs"].items() if k not in status.changes
                } | inputs
        if (
            status.state in ("stale", "new")
            and not status.outdated
            and pinned.pop(stage.name, None)
        ):
            # It starts afresh, so under its sources' names of today.
            status.sources, status.is_adding, status.settings = None, False, stage.settings(recipe)
            for name, first in pinned.items():
                status.settings = as_first_named(status.settings, name, first)
            inputs = {k: v for k, v in inputs.items() if not k.startswith(f"{stage.name}.source")}
            inputs |= _source_inputs(status, recipe, {}, examines, takes)
        status.inputs = inputs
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
            is_asked = discard_stale and (adapter.state in ("new", "stale") or not stale(without))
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
        is_of_files = any(_OF_FILES in change for change in changes)
        going_on = "put the files back" if is_of_files else f"give {run} as the recipe"
        parts = [one.stage.name + " in part" * bool(one.outdated) for one in stale]
        raise UserError(
            f"{stale[0].folder} was made with other settings or inputs:\n"
            + "\n".join([*changes[:8], *more])
            + f"\nTo go on as it was, {going_on}. Or give another --out with --from {run}, or add "
            + f"--discard-stale to delete and redo {', '.join(parts)}."
        )


def _source_inputs(
    status: StageStatus, recipe: Recipe, record: dict[str, Any], examines: bool, takes: str
) -> dict[str, str]:
    """The identity of the stage's sources. It also fills in the status's `sources`."""
    name, settings = status.stage.name, recipe.sources[status.stage.name]
    key, is_own = f"{name}.source", not status.folder.is_symlink()
    if record and has_work(status.folder, name):
        status.sources = compare_sources(status.folder, settings, record, examines)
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


def _compare(
    status: StageStatus, record: dict[str, Any], inputs: dict[str, str], recipe: Recipe
) -> None:
    stage, folder = status.stage, status.folder
    old = migrate_settings(folder, recipe, status.settings)
    status.changes |= _find_changes(status, old, record["inputs"], inputs, recipe)
    if not status.changes:
        is_finished = (folder / MANIFEST).exists()
        status.lost = find_lost(recipe, folder) if is_finished else []
        status.state = "finished" if is_finished and not status.lost else "unfinished"
    elif folder.is_symlink():  # Another run's work, which is not ours to revise.
        status.state = "stale"
    elif not has_work(folder, stage.name):
        status.state = "new"
    elif "adapter.steps" in status.changes and (obstacle := _why_not_other_steps(status, recipe)):
        status.changes["adapter.steps"] += f", and {obstacle}"
        status.state = "stale"
    else:
        patterns = [_outdated_by(key, status, old, recipe) for key in status.changes]
        if None in patterns:
            status.state = "outgrown" if list(status.changes) == ["adapter.steps"] else "stale"
        else:
            status.outdated = "|".join(dict.fromkeys(filter(None, patterns))) or None
            is_hit = status.outdated and set(own_files(folder, stage.name, status.outdated)) - {
                folder / MANIFEST
            }
            status.state = "stale" if is_hit else "unfinished"


def _find_changes(
    status: StageStatus,
    old: dict[str, Any],
    old_inputs: dict[str, str],
    inputs: dict[str, str],
    recipe: Recipe,
) -> dict[str, str]:
    new, changes = status.settings, {}
    for key in new | old:
        has_moved = (
            key in inputs and inputs[key] == old_inputs.get(key) and key in new.keys() & old.keys()
        )
        is_path = all(str(one.get(key)).startswith("/") for one in (old, new))
        if old.get(key) != new.get(key) and not (has_moved and is_path and key not in _SOURCES):
            changes[key] = f"{_shown(old, key)} then, {_shown(new, key)} now"
    for key in sorted(inputs.keys() & old_inputs.keys()):
        setting = key.split()[0]
        if (
            inputs[key] != old_inputs[key]
            and setting in new
            and key not in map(additions_key, recipe.sources)
        ):
            changes.setdefault(setting, f"{_OF_FILES} ({old_inputs[key]}; now {inputs[key]})")
    for key in map(additions_key, recipe.sources):
        if key.split()[0] in new and inputs.get(key) != old_inputs.get(key):
            changes[key] = f"{old_inputs.get(key, 0)} then, {inputs.get(key, 0)} now"
    return changes


def _outdated_by(key: str, status: StageStatus, old: dict[str, Any], recipe: Recipe) -> str | None:
    """The pattern of the files that a change outdates. It is empty for none, and None for all."""
    stage = status.stage.name
    if key in map(additions_key, recipe.sources):
        return "" if stage in _ADDING else None
    dependence = find_dependence(recipe, key)
    if key in status.settings and stage in dependence.revises:
        return ""
    if key.startswith("styles.") and stage in ("loras", "triplets", "encode"):
        return style_files(stage, re.escape(key.split(".")[1]))
    is_of_renderings = dependence.first != "curate" or matches(
        key, ("curate.picks", "curate.held_out")
    )
    if stage == "encode" and is_of_renderings and not matches(key, _ENCODING):
        return style_files(stage)
    return None


def _why_not_other_steps(status: StageStatus, recipe: Recipe) -> str | None:
    """Why training cannot simply end at another step, if it cannot."""
    adapter = status.folder.with_name("adapter")
    saved, steps = list_checkpoints(adapter), recipe.adapter.steps
    if recipe.adapter.rate_depends_on_steps:
        return f"the rates of adapter.lr_schedule={recipe.adapter.lr_schedule} depend on it"
    if not saved and (adapter / TRAINED).exists():
        return (
            "the checkpoints are gone, so it would train from step 0. adapter.init takes an export"
        )
    if steps < max(saved, default=0) and steps not in saved:
        return f"only these steps have a checkpoint: {', '.join(map(str, saved))}"
    return None


def _mark_freed(statuses: list[StageStatus], examined: Collection[Stage] | None) -> None:
    """A stage that a command names as its last is made again all the same."""
    last = next((one for one in reversed(statuses) if one.stage in (examined or ())), None)
    for number, status in reversed(list(enumerate(statuses))):
        is_gone = status.lost or (status.state == "new" and not (status.folder / SETTINGS).exists())
        readers = statuses[number + 1 :]
        readers = readers[:2] if status.stage.name == "encode" else readers
        is_idle = all(reader.is_done for reader in readers) and status is not last
        if is_gone and is_idle and status.stage.name in _BULKY and not status.folder.is_symlink():
            status.state = "freed"


def _shown(settings: dict[str, Any], key: str) -> str:
    return json.dumps(settings[key], ensure_ascii=False) if key in settings else "not set"
