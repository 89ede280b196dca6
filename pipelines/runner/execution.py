"""Take a recipe through its stages: skip what is finished, and resume what is not."""

import contextlib
import gc
import importlib
import logging
import os
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from scadapter.configs.errors import UserError, explain
from scadapter.configs.recipe import Recipe
from scadapter.data.storage.files import remove_partials, write_bytes
from scadapter.data.storage.locks import lock
from scadapter.pipelines.runner.branching import branch
from scadapter.pipelines.runner.folder import check_folder, prepare_folder
from scadapter.pipelines.runner.inputs import fetch_models, needed_models
from scadapter.pipelines.runner.launch import count_devices, launch
from scadapter.pipelines.runner.migration import migrate_files
from scadapter.pipelines.runner.planning import Stage, stages_of
from scadapter.pipelines.runner.stage_status import StageStatus
from scadapter.pipelines.runner.staleness import plan_run, refuse_stale
from scadapter.pipelines.runtime import stopping
from scadapter.pipelines.runtime.context import Context
from scadapter.pipelines.runtime.distributed import DistributedContext
from scadapter.pipelines.runtime.run_files import ERROR, RUN_CONFIG, SETTINGS, wandb_group
from scadapter.pipelines.runtime.usage import recording_usage
from scadapter.pipelines.training.batch_plan import split_batch
lazy from scadapter.pipelines.evaluation.split import withhold

log = logging.getLogger(__name__)


class RanksFailedError(Exception):
    """A process that we started has failed, and has said why."""


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    run: Path
    stages: tuple[Stage, ...]
    part: tuple[int, int] | None = None  # Do one share of a split stage, and do not finish it.
    discard_stale: bool = False
    origin: Path | None = None  # A run whose work it takes, if it is new.


def execute(job: Job, dist: DistributedContext) -> None:
    check_folder(job.recipe, job.run)
    if job.part and (len(job.stages) > 1 or job.stages[0].kind != "split"):
        splitting = ", ".join(
            stage.name for stage in stages_of(job.recipe) if stage.kind == "split"
        )
        raise UserError(f"--part needs --only with one of {splitting}.")
    if dist.world_size > 1:
        _check_ranks(job.recipe, dist, job.stages)
        dist.connect()
    with contextlib.ExitStack() as locks:
        waiting = dist.broadcast(_prepare(job, locks) if dist.is_main_process else None)
        if not waiting:
            return
        devices = count_devices(job.recipe.trainer) if dist.world_size == 1 else 1
        if devices == 1:
            for status in waiting:
                _run_stage(job, status, dist)
            return
        _check_ranks(
            job.recipe, DistributedContext(world_size=devices, local_size=devices), job.stages
        )
    _run_ranks(job, devices)


def _check_ranks(recipe: Recipe, dist: DistributedContext, stages: tuple[Stage, ...]) -> None:
    for key, started in (("devices", dist.local_size), ("nodes", dist.nodes)):
        if getattr(recipe.trainer, key) not in (None, started):
            raise UserError(
                f"trainer.{key} is {getattr(recipe.trainer, key)}, but the launcher started "
                f"{started}. Make them agree, or leave trainer.{key} out."
            )
    if any(stage.kind == "together" for stage in stages):
        split_batch(recipe, dist.world_size)


def _prepare(job: Job, locks: contextlib.ExitStack) -> list[StageStatus]:
    """Take the run's lock, and return the stages that have work to do."""
    if job.origin:
        branch(job.recipe, job.origin, job.run)
    locks.enter_context(lock(job.run, "run", shared=bool(job.part)))
    if job.part:
        locks.enter_context(lock(job.run, f"part-{job.part[0]}"))
    with lock(job.run, "setup", wait=True):  # The parts of an array start at the same moment.
        # One look at the inputs serves all parts. The job that finishes the stage looks again.
        begun = job.part and (job.run / job.stages[0].name / SETTINGS).exists()
        statuses = plan_run(job.recipe, job.run, () if begun else job.stages, job.discard_stale)
        if not job.discard_stale:
            refuse_stale(statuses)
        for earlier in statuses[: stages_of(job.recipe).index(job.stages[0])]:
            if not earlier.is_done:
                is_of_shards = any(name.endswith(".tar") for name in earlier.lost)
                raise UserError(
                    f"{job.stages[0].name} needs {earlier.stage.name}, which is not finished. "
                    f"Run with --until {job.stages[0].name}."
                    + " If its shards are on remote storage, set storage.url."
                    * is_of_shards
                )
        chosen = [status for status in statuses if status.stage in job.stages]
        unfinished = [status.stage for status in chosen if not status.is_done]
        fetch_models(job.recipe, unfinished)  # Fail now, and not hours from now.
        known = chosen[-1].inputs
        roles = [f"models.{role}" for role in needed_models(job.recipe, unfinished)]
        if any(key not in known and key in chosen[-1].settings for key in roles):  # Just fetched.
            statuses = plan_run(job.recipe, job.run, job.stages, job.discard_stale)
        prepare_folder(job.recipe, job.run, statuses, job.discard_stale, job.stages)
        if job.part and unfinished:
            statuses[stages_of(job.recipe).index(unfinished[0])].begin()
    for status in chosen:
        if status.state == "finished":
            log.info("%s: finished earlier.", status.stage.name)
        elif status.state == "freed":
            log.info("%s: its files are gone, and no stage needs them.", status.stage.name)
    return [status for status in statuses if status.stage in unfinished]


def _run_ranks(job: Job, devices: int) -> None:
    selection = ["--only" if len(job.stages) == 1 else "--until", job.stages[-1].name]
    selection += ["--part", "{}/{}".format(*job.part)] if job.part else []
    layout = [f"trainer.devices={devices}", "trainer.nodes=1", f"--stop-file={os.devnull}"]
    code = launch(
        ["run", str(job.run / RUN_CONFIG), "--out", str(job.run), *selection, *layout], devices
    )
    if code == stopping.EXIT_CODE:
        raise stopping.StoppedError
    if code:
        raise RanksFailedError


def _run_stage(job: Job, status: StageStatus, dist: DistributedContext) -> None:
    stage, began = status.stage, time.monotonic()
    index, count = job.part or (0, 1)
    part = (
        (index * dist.world_size + dist.rank, count * dist.world_size)
        if stage.kind == "split"
        else (0, 1)
    )
    context = Context(job.recipe, job.run, stage.name, dist, part)
    finishes = dist.is_main_process and not job.part
    if any(dist.gather(stopping.requested(), patient=True)):
        raise stopping.StoppedError
    module = importlib.import_module(f"scadapter.pipelines.stages.{stage.name}")
    if finishes:
        run_id = status.begin()
        remove_partials(status.folder)
        (status.folder / ERROR).unlink(missing_ok=True)
        context.tracker.start(job.recipe, job.run, wandb_group(job.run), stage.name, run_id)
    dist.barrier()
    with _recording_failure(context):
        with recording_usage(context.folder, dist):  # It is written before the manifest.
            with _stopping_together(context):
                if dist.is_main_process:
                    migrate_files(context)
                    if stage.trains:
                        withhold(context)
            with _stopping_together(context):
                if stage.kind != "single":
                    module.work(context)
            with _stopping_together(context):
                counts = module.finish(context) if finishes else {}
        with _stopping_together(context):
            if finishes:
                context.tracker.summarise(counts)
                status.complete(job.recipe, counts)
                context.tracker.finish()
                log.info("%s: finished in %.0f s.", stage.name, time.monotonic() - began)
    gc.collect()  # Trainers and modules refer to each other, and would keep their models alive.
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.empty_cache()


@contextlib.contextmanager
def _stopping_together(context: Context) -> Iterator[None]:
    """Wait for every process. If one was stopped, all stop."""
    stopped = False
    try:
        yield
    except stopping.StoppedError:
        stopped = True
    if any(context.dist.gather(stopped, patient=True)):
        context.tracker.finish()
        raise stopping.StoppedError


@contextlib.contextmanager
def _recording_failure(context: Context) -> Iterator[None]:
    try:
        yield
    except stopping.StoppedError:
        raise
    except Exception as error:
        path = context.folder / ERROR
        message = explain(error)
        # The other ranks fail next, of a lost connection; that must not hide the cause.
        if message or not path.exists():
            with contextlib.suppress(OSError):
                write_bytes(path, (message or repr(error)).encode(errors="replace"))
        context.tracker.finish(failed=True)
        raise
