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

from scadapter.configs.errors import UserError
from scadapter.configs.keys import matches
from scadapter.configs.recipe import Recipe
from scadapter.data.files import check_version, read_json, write_json
from scadapter.pipelines.running.graph import Stage, stages_of
from scadapter.pipelines.running.inputs import needed_models
from scadapter.pipelines.running.migration import migrate_settings
from scadapter.pipelines.running.signatures import signatures

VERSION = 2
SETTINGS, MANIFEST, ERROR = "settings.json", "manifest.json", "error.txt"
WITHHELD, TRAINED_ON = "withheld.json", "trained-on.txt"
_NOT_WORK = {
    *(SETTINGS, ERROR, WITHHELD, TRAINED_ON),
    *("progress", "plan.json", "plan.parquet", "metrics.csv"),
}
_LIBRARIES = ("scadapter", "torch", "diffusers", "transformers", "open_clip_torch", "lightning")

# stale: made under other settings.  outgrown: made from fewer steps than the adapter now has.
State = Literal["new", "unfinished", "finished", "stale", "outgrown"]


@dataclass
class Standing:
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
        earlier = read_json(path) if path.exists() else {}
        record = {"id": uuid.uuid4().hex[:12], "started": time.time()} | earlier
        record |= {"version": VERSION, "settings": self.settings, "inputs": self.inputs}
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
            "version": VERSION,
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


def survey(recipe: Recipe, run: Path, examined: Collection[Stage] | None = None) -> list[Standing]:
    """Every stage's standing. If some are `examined`, only their inputs are read afresh."""
    standings: list[Standing] = []
    inputs: dict[str, str] = {}
    for stage in stages_of(recipe):
        standing = Standing(stage, run / stage.name, stage.settings(recipe), {})
        record = _read_record(standing.folder)
        if examined is None or stage in examined:
            inputs = inputs | signatures(recipe, stage)
        if record:
            _compare(standing, record, inputs, recipe)
            if not standing.changes:
                inputs = record["inputs"] | inputs
        standing.inputs = inputs
        standings.append(standing)
    return standings


def is_source_in_use(recipe: Recipe, run: Path) -> bool:
    """Whether the first stage after those that curate the sources has begun."""
    user = next(stage for stage in stages_of(recipe) if stage.name not in recipe.sources)
    return (run / user.name / SETTINGS).exists()


def read_counts(run: Path, stage: str) -> dict[str, Any]:
    return read_json(run / stage / MANIFEST)["counts"]


def read_inputs(folder: Path) -> dict[str, str]:
    return read_json(folder / SETTINGS)["inputs"]


def refuse_stale(standings: list[Standing]) -> None:
    stale = [standing for standing in standings if standing.state == "stale"]
    if stale:
        changes = [f"  {key}: {change}" for key, change in stale[0].changes.items()]
        more = [f"  and {len(changes) - 8} more"] if len(changes) > 8 else []
        raise UserError(
            f"{stale[0].folder} was made with other settings or inputs:\n"
            + "\n".join([*changes[:8], *more])
            + f"\nTo go on as it was, give {stale[0].folder.parent} as the recipe. "
            + "Or give another --out, or add --discard-stale to delete and redo "
            + f"{', '.join(standing.stage.name for standing in stale)}."
        )


def _read_record(folder: Path) -> dict[str, Any] | None:
    if not (folder / SETTINGS).exists():
        return None
    record = read_json(folder / SETTINGS)
    check_version(record, VERSION, folder / SETTINGS)
    return record


def _compare(
    standing: Standing, record: dict[str, Any], inputs: dict[str, str], recipe: Recipe
) -> None:
    old, new = migrate_settings(record, recipe, standing.folder.parent), standing.settings
    changes = {
        key: f"{_shown(old, key)} then, {_shown(new, key)} now"
        for key in new | old
        if old.get(key) != new.get(key)
    }
    for key in inputs.keys() & record["inputs"].keys() - changes.keys():
        if inputs[key] != record["inputs"][key]:
            changes[key] = f"its files have changed ({record['inputs'][key]}; now {inputs[key]})"
    standing.changes = changes
    saved_steps = list_checkpoints(standing.folder.parent / "adapter")
    if not changes:
        standing.state = "finished" if (standing.folder / MANIFEST).exists() else "unfinished"
    elif standing.folder.is_symlink():  # Another run's work, which is not ours to revise.
        standing.state = "stale"
    elif not _has_work(standing.folder):
        standing.state = "new"
    elif "adapter.steps" in changes and recipe.adapter.steps < max(saved_steps, default=0):
        standing.state = "stale"
    elif all(matches(key, standing.stage.revisable) for key in changes):
        standing.state = "unfinished"
    else:
        standing.state = "outgrown" if list(changes) == ["adapter.steps"] else "stale"


def _shown(settings: dict[str, Any], key: str) -> str:
    return json.dumps(settings[key], ensure_ascii=False) if key in settings else "not set"


def _has_work(folder: Path) -> bool:
    return any(
        path.name not in _NOT_WORK and not path.name.startswith(".") for path in folder.iterdir()
    )


def list_checkpoints(folder: Path) -> dict[int, Path]:
    """A stage's checkpoints by step, the oldest first."""
    paths = sorted((folder / "checkpoints").glob("step-*.safetensors"))
    return {int(path.stem.removeprefix("step-")): path for path in paths}
