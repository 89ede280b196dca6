"""Take a recipe through its stages: skip what is finished, and resume what is not."""

import contextlib
import gc
import importlib
import logging
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from scadapter.configs.errors import UserError, explain
from scadapter.configs.recipe import Recipe
from scadapter.data.files import remove_partials, write_bytes
from scadapter.pipelines.running import stopping
from scadapter.pipelines.running.context import Context
from scadapter.pipelines.running.folder import CONFIG, adopt, check_folder, wandb_group
from scadapter.pipelines.running.graph import Stage, stages_of
from scadapter.pipelines.running.inputs import fetch_models, needed_models
from scadapter.pipelines.running.launch import count_devices, launch
from scadapter.pipelines.running.locks import lock
from scadapter.pipelines.running.records import ERROR, SETTINGS, Standing, refuse_stale, survey
from scadapter.pipelines.running.team import Team
from scadapter.pipelines.training.layout import split_batch
lazy from scadapter.pipelines.running.split import withhold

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


def execute(job: Job, team: Team) -> None:
    check_folder(job.recipe, job.run)
    if job.part and (len(job.stages) > 1 or job.stages[0].kind != "split"):
        splitting = ", ".join(
            stage.name for stage in stages_of(job.recipe) if stage.kind == "split"
        )
        raise UserError(f"--part needs --only with one of {splitting}.")
    if team.size > 1:
        _check_team(job.recipe, team, job.stages)
        team.connect()
    with contextlib.ExitStack() as locks:
        waiting = team.broadcast(_prepare(job, locks) if team.leads else None)
        if not waiting:
            return
        devices = count_devices(job.recipe.trainer) if team.size == 1 else 1
        if devices == 1:
            for standing in waiting:
                _run_stage(job, standing, team)
            return
        _check_team(job.recipe, Team(size=devices, local_size=devices), job.stages)
    _run_ranks(job, devices)


def _check_team(recipe: Recipe, team: Team, stages: tuple[Stage, ...]) -> None:
    for key, started in (("devices", team.local_size), ("nodes", team.nodes)):
        if getattr(recipe.trainer, key) not in (None, started):
            raise UserError(
                f"trainer.{key} is {getattr(recipe.trainer, key)}, but the launcher started "
                f"{started}. Make them agree, or leave trainer.{key} out."
            )
    if any(stage.kind == "together" for stage in stages):
        split_batch(recipe, team.size)


def _prepare(job: Job, locks: contextlib.ExitStack) -> list[Standing]:
    """Take the run's lock, and return the stages that have work to do."""
    locks.enter_context(lock(job.run, "run", shared=bool(job.part)))
    if job.part:
        locks.enter_context(lock(job.run, f"part-{job.part[0]}"))
    with lock(job.run, "setup", wait=True):  # The parts of an array start at the same moment.
        # One look at the inputs serves all parts. The job that finishes the stage looks again.
        begun = job.part and (job.run / job.stages[0].name / SETTINGS).exists()
        standings = survey(job.recipe, job.run, () if begun else job.stages)
        if not job.discard_stale:
            refuse_stale(standings)
        for earlier in standings[: stages_of(job.recipe).index(job.stages[0])]:
            if earlier.state != "finished":
                raise UserError(
                    f"{job.stages[0].name} needs {earlier.stage.name}, which is not finished. "
                    f"Run with --until {job.stages[0].name}."
                )
        chosen = [standing for standing in standings if standing.stage in job.stages]
        unfinished = [standing.stage for standing in chosen if standing.state != "finished"]
        fetch_models(job.recipe, unfinished)  # Fail now, and not hours from now.
        known = chosen[-1].inputs
        if any(f"models.{role}" not in known for role in needed_models(job.recipe, unfinished)):
            standings = survey(job.recipe, job.run, job.stages)
        adopt(job.recipe, job.run, standings, job.discard_stale, job.stages)
        if job.part and unfinished:
            standings[stages_of(job.recipe).index(unfinished[0])].begin()
    for standing in chosen:
        if standing.state == "finished":
            log.info("%s: finished earlier.", standing.stage.name)
    return [standing for standing in standings if standing.stage in unfinished]


def _run_ranks(job: Job, devices: int) -> None:
    selection = ["--only" if len(job.stages) == 1 else "--until", job.stages[-1].name]
    selection += ["--part", "{}/{}".format(*job.part)] if job.part else []
    layout = [f"trainer.devices={devices}", "trainer.nodes=1"]
    code = launch(
        ["run", str(job.run / CONFIG), "--out", str(job.run), *selection, *layout], devices
    )
    if code == stopping.EXIT_CODE:
        raise stopping.StoppedError
    if code:
        raise RanksFailedError


def _run_stage(job: Job, standing: Standing, team: Team) -> None:
    stage, began = standing.stage, time.monotonic()
    index, count = job.part or (0, 1)
    part = (index * team.size + team.rank, count * team.size) if stage.kind == "split" else (0, 1)
    context = Context(job.recipe, job.run, stage.name, team, part)
    finishes = team.leads and not job.part
    if any(team.gather(stopping.requested(), patient=True)):
        raise stopping.StoppedError
    module = importlib.import_module(f"scadapter.pipelines.stages.{stage.name}")
    if finishes:
        run_id = standing.begin()
        remove_partials(standing.folder)
        (standing.folder / ERROR).unlink(missing_ok=True)
        context.tracker.start(job.recipe, job.run, wandb_group(job.run), stage.name, run_id)
    team.barrier()
    with _recording_failure(context):
        with _stopping_together(context):
            if stage.trains and team.leads:
                withhold(context)
        with _stopping_together(context):
            if stage.kind != "single":
                module.work(context)
        with _stopping_together(context):
            if finishes:
                counts = module.finish(context)
                context.tracker.summarise(counts)
                standing.complete(job.recipe, counts)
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
    if any(context.team.gather(stopped, patient=True)):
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
