"""What a run's folder records of a stage.

`settings.json` is written when a stage starts, so that even unfinished work is never mixed with
work under other settings. `manifest.json` is written last.
"""

import hashlib
import json
import time
import uuid
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

from scadapter.configs.errors import UserError
from scadapter.configs.recipe import Recipe
from scadapter.data.storage.files import read_json, write_json
from scadapter.pipelines.runner.inputs import needed_models
from scadapter.pipelines.runner.migration import RECORD_VERSION, read_record
from scadapter.pipelines.runner.ownership import has_work, own_files
from scadapter.pipelines.runner.planning import Stage
from scadapter.pipelines.runner.sources import (
    SourceState,
    seen_before,
)
from scadapter.pipelines.runtime.run_files import (
    ERROR,
    MANIFEST,
    SETTINGS,
)

_LIBRARIES = ("scadapter", "torch", "diffusers", "transformers", "open_clip_torch", "lightning")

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

    def note_moves(self) -> None:
        """Record where its inputs are now, so that this need not be found out again."""
        record = read_record(self.folder / SETTINGS)
        if not record or self.folder.is_symlink():
            return
        paths = {
            key: value
            for key, value in self.settings.items()
            if str(value).startswith("/") and key in record["settings"] and key not in self.changes
        }
        noted = record | {"settings": record["settings"] | paths}
        if self.sources and self.sources.seen != seen_before(self.stage.name, record):
            noted["sources"] = self.sources.seen
        if noted != record:
            write_json(self.folder / SETTINGS, noted)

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
