"""Weights & Biases: one group for a run, and one W&B run for each stage."""

import contextlib
import logging
import os
import queue
import shlex
import threading
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

lazy import wandb

from scadapter.configs.recipe import Recipe
from scadapter.data.storage.files import remove

log = logging.getLogger(__name__)
STEP = "trainer/global_step"
SUPERSEDED = "superseded"  # In the run's W&B folder: the earlier offline attempts.
PATIENCE = 60.0  # Seconds to wait for W&B to start, and to finish.
_announced: set[Path] = set()


def is_logged_in() -> bool:
    try:
        return bool(wandb.login(prompt=False, verify=False))
    except wandb.errors.Error:
        return False


class WandbTracker:
    """Every call to W&B runs on a thread of its own, so neither an error nor a hang stops work.

    Until `start` is called, as on every process but the first, all calls do nothing.
    """

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._wandb: Any = None
        self._run: Any = None
        self._delivered = 0  # The last step that W&B's server has from earlier attempts.

    def start(self, recipe: Recipe, run: Path, group: str, stage: str, run_id: str) -> None:
        if "disabled" in (recipe.wandb.mode, os.environ.get("WANDB_MODE")):
            return
        ready = threading.Event()

        def serve() -> None:
            try:
                self._open(recipe, run, group, stage, run_id)
                ready.set()
                while call := self._calls.get():
                    call()
            except Exception as error:
                log.warning("W&B failed, and the work goes on without it: %s", error)
                self._drop_service()
            finally:
                self._thread = None
                ready.set()

        self._thread = threading.Thread(target=serve, daemon=True)
        self._thread.start()
        ready.wait(PATIENCE)

    def log(self, values: dict[str, float], step: int) -> None:
        self._later(lambda: self._log(values, step))

    def summarise(self, values: dict[str, Any]) -> None:
        self._later(lambda: self._run.summary.update(values))

    def image(self, name: str, path: Path, step: int | None = None) -> None:
        self._later(lambda: self._log({name: self._wandb.Image(str(path))}, step))

    def table(self, name: str, columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
        data = [list(row) for row in rows]
        self._later(lambda: self._run.log({name: self._wandb.Table(list(columns), data)}))

    def artifact(self, files: Sequence[Path]) -> None:
        def upload() -> None:
            artifact = self._wandb.Artifact(f"adapter-{self._run.id}", "model")
            for file in files:
                artifact.add_file(str(file))
            self._run.log_artifact(artifact)

        self._later(upload)

    def finish(self, failed: bool = False) -> None:
        if thread := self._thread:
            self._later(lambda: self._run.finish(exit_code=int(failed)))
            self._calls.put(None)
            thread.join(PATIENCE)
            if thread.is_alive():
                log.warning("W&B has not finished uploading. `wandb sync` sends the rest.")
                threading.Thread(target=self._drop_service, daemon=True).start()

    def _log(self, values: dict[str, Any], step: int | None) -> None:
        """W&B gathers all that has one `step` into one row."""
        if step is None:
            self._run.log(values | {STEP: 0})
        elif step > self._delivered:
            self._run.log(values | {STEP: step}, step=step)

    def _drop_service(self) -> None:
        """Or the next stage would meet the same broken one, and our exit would wait for it."""
        with contextlib.suppress(Exception):
            self._wandb.teardown()

    def _later(self, call: Callable[[], object]) -> None:
        if self._thread:
            self._calls.put(call)

    def _open(self, recipe: Recipe, run: Path, group: str, stage: str, run_id: str) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        os.environ.setdefault("WANDB_SILENT", "true")
        # An offline artifact waits here until it is synced, so it belongs with the run.
        os.environ.setdefault("WANDB_DATA_DIR", str(run / "wandb"))

        def init(mode: Any) -> Any:
            return wandb.init(
                project=recipe.wandb.project,
                entity=recipe.wandb.entity,
                group=group,
                job_type=stage,
                name=f"{run.name}/{stage}",
                id=run_id,
                resume="allow" if mode == "online" else None,
                reinit="create_new",
                dir=run,
                mode=mode,
                config=recipe.document(),
                settings=wandb.Settings(console="off", init_timeout=PATIENCE / 2),
            )

        earlier = list(run.glob(f"wandb/offline-run-*-{run_id}"))
        for folder in earlier:  # This attempt sends all again, so syncing both would repeat steps.
            remove(folder / "files" / "media")  # Or each attempt would keep all pictures again.
            (run / "wandb" / SUPERSEDED).mkdir(exist_ok=True)
            folder.rename(run / "wandb" / SUPERSEDED / f"{folder.name}-{uuid.uuid4().hex[:6]}")
        self._wandb, reason = wandb, "W&B is set to offline"
        if "offline" not in (recipe.wandb.mode, os.environ.get("WANDB_MODE")):
            reason = "There is no W&B login"
            try:
                self._run = init("online") if is_logged_in() else None
            except wandb.errors.Error:
                reason = "W&B cannot be reached, or refuses the login"
                wandb.teardown()  # Its service would hold on to the run's id.
        if not self._run:
            self._run = init("offline")
            if run not in _announced:
                _announced.add(run)
                quoted = shlex.quote(str(run / "wandb"))
                log.info(
                    "%s, so it logs to disk. To upload: wandb sync %s/offline-*", reason, quoted
                )
        if self._run.resumed:
            self._delivered = int(self._run.summary.get(STEP, 0))
        self._run.define_metric("*", step_metric=STEP)
