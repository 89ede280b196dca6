"""What a run's folder records of each stage, and whether that still fits the recipe.

`settings.json` is written when a stage starts, so that even unfinished work is never mixed with
work under other settings. `manifest.json` is written last.
"""

import hashlib
import json
import time
import uuid
from collections.abc import Collection
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

from scadapter.configs.dependence import find_dependence
from scadapter.configs.errors import UserError
from scadapter.configs.recipe import Recipe
from scadapter.data.storage.files import read_json, write_json
from scadapter.pipelines.runner.inputs import needed_models
from scadapter.pipelines.runner.migration import RECORD_VERSION, migrate_settings, read_record
from scadapter.pipelines.runner.planning import Stage, stages_of
from scadapter.pipelines.runner.signatures import signatures
from scadapter.pipelines.runtime.run_files import (
    ERROR,
    MANIFEST,
    SETTINGS,
    TRAINED_ON,
    WITHHELD,
    list_checkpoints,
)

_NOT_WORK = {
    *(SETTINGS, ERROR, WITHHELD, TRAINED_ON),
    *("progress", "plan.json", "plan.parquet", "metrics.csv"),
}
_LIBRARIES = ("scadapter", "torch", "diffusers", "transformers", "open_clip_torch", "lightning")

# stale: made under other settings.  outgrown: made from fewer steps than the adapter now has.
State = Literal["new", "unfinished", "finished", "stale", "outgrown"]


@dataclass
class StageStatus:
    """How one stage of a run's folder compares with a recipe."""

    stage: Stage
    folder: Path
    settings: dict[str, Any]
    inputs: dict[str, str]
    state: State = "new"
    changes: dict[str, str] = field(default_factory=dict)

    def begin(self) -> str:
        """Record the settings, and return an id that stays the same across restarts."""
        path = self.folder / SETTINGS
        earlier = read_record(path)
        record = {"id": uuid.uuid4().hex[:12], "started": time.time(), "version": RECORD_VERSION}
        record |= earlier | {"settings": self.settings, "inputs": self.inputs}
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
    recipe: Recipe, run: Path, examined: Collection[Stage] | None = None
) -> list[StageStatus]:
    """Every stage's status. If some are `examined`, only their inputs are read afresh."""
    statuses: list[StageStatus] = []
    inputs: dict[str, str] = {}
    for stage in stages_of(recipe):
        status = StageStatus(stage, run / stage.name, stage.settings(recipe), {})
        record = read_record(status.folder / SETTINGS)
        if examined is None or stage in examined:
            inputs = inputs | signatures(recipe, stage)
        if record:
            _compare(status, record, inputs, recipe)
            if not status.changes:
                inputs = record["inputs"] | inputs
        status.inputs = inputs
        statuses.append(status)
    return statuses


def refuse_stale(statuses: list[StageStatus]) -> None:
    stale = [status for status in statuses if status.state == "stale"]
    if stale:
        changes = [f"  {key}: {change}" for key, change in stale[0].changes.items()]
        more = [f"  and {len(changes) - 8} more"] if len(changes) > 8 else []
        raise UserError(
            f"{stale[0].folder} was made with other settings or inputs:\n"
            + "\n".join([*changes[:8], *more])
            + f"\nTo go on as it was, give {stale[0].folder.parent} as the recipe. "
            + "Or give another --out, or add --discard-stale to delete and redo "
            + f"{', '.join(status.stage.name for status in stale)}."
        )


def _compare(
    status: StageStatus, record: dict[str, Any], inputs: dict[str, str], recipe: Recipe
) -> None:
    old, new = migrate_settings(status.folder, recipe, status.settings), status.settings
    changes = {
        key: f"{_shown(old, key)} then, {_shown(new, key)} now"
        for key in new | old
        if old.get(key) != new.get(key)
    }
    for key in inputs.keys() & record["inputs"].keys() - changes.keys():
        if inputs[key] != record["inputs"][key]:
            changes[key] = f"its files have changed ({record['inputs'][key]}; now {inputs[key]})"
    status.changes = changes
    saved_steps = list_checkpoints(status.folder.parent / "adapter")
    if not changes:
        status.state = "finished" if (status.folder / MANIFEST).exists() else "unfinished"
    elif status.folder.is_symlink():  # Another run's work, which is not ours to revise.
        status.state = "stale"
    elif not _has_work(status.folder):
        status.state = "new"
    elif "adapter.steps" in changes and recipe.adapter.steps < max(saved_steps, default=0):
        status.state = "stale"
    elif all(k in new and status.stage.name in find_dependence(recipe, k).revises for k in changes):
        status.state = "unfinished"
    else:
        status.state = "outgrown" if list(changes) == ["adapter.steps"] else "stale"


def _shown(settings: dict[str, Any], key: str) -> str:
    return json.dumps(settings[key], ensure_ascii=False) if key in settings else "not set"


def _has_work(folder: Path) -> bool:
    return any(
        path.name not in _NOT_WORK and not path.name.startswith((".", "source-"))  # Further plans.
        for path in folder.iterdir()
    )
