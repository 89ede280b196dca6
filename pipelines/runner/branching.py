"""Start a run with all of another one's work that still fits.

All but small text files are hard links. They cost no disk, and outlive the other run. They never
change under either run, since a stage replaces a file and does not write into it.
"""

import contextlib
import logging
import shutil
import uuid
from collections.abc import Collection
from pathlib import Path

from scadapter.configs.errors import UserError
from scadapter.configs.recipe import Recipe
from scadapter.data.storage.files import PARTIAL, remove, write_json
from scadapter.data.storage.locks import is_busy, lock
from scadapter.pipelines.runner.folder import check_folder, mark_as_run
from scadapter.pipelines.runner.migration import read_record
from scadapter.pipelines.runner.ownership import own_files
from scadapter.pipelines.runner.planning import ADAPTER, Stage
from scadapter.pipelines.runner.stage_status import StageStatus
from scadapter.pipelines.runner.staleness import plan_run
from scadapter.pipelines.runtime.run_files import (
    ERROR,
    IDENTITY,
    MANIFEST,
    REPORT,
    RUN_CONFIG,
    SETTINGS,
)

log = logging.getLogger(__name__)


def find_reusable(recipe: Recipe, origin: Path, run: Path) -> list[StageStatus]:
    """The stages of `origin` that have work for `run`. A run that has begun takes no more."""
    if not read_record(origin / IDENTITY):
        raise UserError(f"{origin} is not a run's folder. Give one as --from.")
    if origin.resolve() == run.resolve():
        raise UserError("--from makes a new run. Give it another --out.")
    if (run / RUN_CONFIG).exists():
        return []
    statuses, is_changing = plan_run(recipe, origin, None, discard_stale=True), is_busy(origin)
    reusable = []
    for status in statuses:
        # Checkpoints are whole at any time, and shards that are being written are not.
        is_unsettled = (
            is_changing and status.stage is not ADAPTER and not (status.folder / MANIFEST).exists()
        )
        if is_unsettled:
            break
        if status.state in ("finished", "unfinished", "freed") or status.outdated:
            reusable += [status] * (status.folder / SETTINGS).exists()
    return reusable


def branch(recipe: Recipe, origin: Path, run: Path, only: Collection[Stage] | None = None) -> None:
    """Link the work of `origin` into `run`, or that of `only` some stages. It only reads that."""
    check_folder(recipe, run)
    reusable = [
        one for one in find_reusable(recipe, origin, run) if only is None or one.stage in only
    ]
    if not reusable:
        if only is None and not (run / RUN_CONFIG).exists():
            log.warning("No work of %s fits this recipe.", origin)
        return
    with lock(run, "branch", wait=True):  # The parts of an array start at the same moment.
        mark_as_run(run, version=read_record(origin / IDENTITY)["version"])
        for status in reusable:
            if not (run / status.stage.name).exists():
                _link_stage(status, run)


def _link_stage(status: StageStatus, run: Path) -> None:
    folder, name, copied = status.folder, status.stage.name, 0
    partial = run / f"{PARTIAL}{name}"
    remove(partial)
    outdated = set(own_files(folder, name, status.outdated) if status.outdated else ())
    for path in own_files(folder, name):
        if (
            path in outdated
            or path.name in (SETTINGS, ERROR)
            or PARTIAL in str(path.relative_to(folder.parent))
        ):
            continue
        target = run / REPORT if path.name == REPORT else partial / path.relative_to(folder)
        target.parent.mkdir(parents=True, exist_ok=True)
        target.unlink(missing_ok=True)
        with contextlib.suppress(FileNotFoundError):  # Training has just pruned this checkpoint.
            copied += _link(path, target)
    record = read_record(folder / SETTINGS)
    write_json(partial / SETTINGS, record | {"id": uuid.uuid4().hex[:12]})  # Its own W&B run.
    partial.rename(run / name)
    remark = f" {copied / 1e9:.2f} GB were copied, as they could not be linked." * bool(copied)
    log.info("%s: taken%s from %s.%s", name, " in part" * bool(outdated), folder.parent, remark)


def _link(path: Path, target: Path) -> int:
    """Returns the bytes that it had to copy, as from another file system or another user's file."""
    is_text = path.suffix in (".json", ".csv", ".md", ".txt") and path.parent.name != "index"
    if is_text:  # Training appends to one of these, and users edit others in place.
        shutil.copyfile(path, target)
        return 0
    try:
        target.hardlink_to(path)
    except OSError:
        shutil.copyfile(path, target)
        return target.stat().st_size
    return 0
