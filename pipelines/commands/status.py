"""A run's stages as a table, for `scadapter status` and `run --dry-run`."""

import os
from collections.abc import Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

from scadapter.configs.errors import UserError
from scadapter.configs.loading import load_recipe
from scadapter.configs.recipe import Recipe
from scadapter.data.storage.files import read_json
from scadapter.data.storage.locks import is_busy
from scadapter.pipelines.reporting.pilot import scaled_usage
from scadapter.pipelines.reporting.verdict import judge_run
from scadapter.pipelines.runner.branching import find_reusable
from scadapter.pipelines.runner.folder import check_folder, check_inputs, find_doomed, is_set_aside
from scadapter.pipelines.runner.inputs import check_online
from scadapter.pipelines.runner.ownership import describe_deletion
from scadapter.pipelines.runner.planning import Stage
from scadapter.pipelines.runner.stage_status import StageStatus
from scadapter.pipelines.runner.staleness import (
    left_out,
    plan_run,
    refuse_stale,
    stage_statuses,
)
from scadapter.pipelines.runtime.progress import read_progress
from scadapter.pipelines.runtime.run_files import ERROR, MANIFEST, PASSED, PREFLIGHT, RUN_CONFIG


class JobRecord(NamedTuple):
    id: str
    state: str  # In SLURM's queue. Empty once it has left.
    last_words: str = ""  # The end of its log, if it has left.
    has_failed: bool = False


type Jobs = Mapping[str, Sequence[JobRecord]]  # By stage.
_PLANS = {
    "new": "run",
    "unfinished": "resume",
    "finished": "skip",
    "stale": "delete and run",
    "outgrown": "set aside and run",
    "freed": "skip",
}


def describe_plan(
    recipe: Recipe,
    run: Path,
    stages: Sequence[Stage],
    discard_stale: bool,
    origin: Path | None = None,
) -> str:
    check_folder(recipe, run)
    statuses = plan_run(recipe, run, stages, discard_stale)
    if not discard_stale:
        refuse_stale(statuses)
    doomed = find_doomed(recipe, run, statuses, stages)
    if any(status.state == "stale" for status in statuses):
        check_inputs(recipe, statuses)
    taken = {one.stage: one for one in find_reusable(recipe, origin, run)} if origin else {}
    rows, working = [], []
    for status in statuses:
        plan = _PLANS[status.state].replace("delete", "delete" + " in part" * bool(status.outdated))
        if theirs := taken.get(status.stage):
            plan = f"take from {origin}" + ", and go on" * (not theirs.is_done)
        if status.stage in stages:
            rows.append((status.stage.name, plan))
            working += [status.stage] * (not (theirs or status).is_done)
        elif status.state == "stale" or is_set_aside(status, stages):
            rows.append((status.stage.name, plan.removesuffix(" and run")))
    check_online(recipe, working, os.environ)
    notes = [*left_out(statuses), *deletion_lines(run, doomed)]
    return "\n".join([str(run), _table(rows), *[""] * bool(notes), *notes])


def deletion_lines(run: Path, doomed: Sequence[Path]) -> list[str]:
    return [f"would delete {line}" for line in describe_deletion(run, doomed)]


def read_saved_recipe(run: Path) -> Recipe:
    if not (run / RUN_CONFIG).is_file():
        raise UserError(f"{run} is not a run's folder: it has no {RUN_CONFIG}.")
    return load_recipe(str(run / RUN_CONFIG))


def describe_run(run: Path, jobs: Jobs) -> str:
    recipe = read_saved_recipe(run)
    statuses = stage_statuses(recipe, run, ())
    first_open = next((s for s in statuses if not s.is_done), None)
    rows, errors = [("stage", "state", "progress", "time", "jobs")], {}
    if own := jobs.get(PREFLIGHT):
        state, errors[PREFLIGHT] = _preflight(run, own)
        rows.append((PREFLIGHT, state, "", "", _listed(own)))
    for status in statuses:
        name, own = status.stage.name, jobs.get(status.stage.name, ())
        states = {job.state for job in own}
        running = "RUNNING" in states or (status is first_open and is_busy(run))
        errors[name] = _error(status.folder, own if status is first_open else ())
        state = _state(status, running, "PENDING" in states, bool(errors[name]))
        rows.append((name, state, *_progress(status, running), _listed(own)))
    notes = [f"Last error in {name}: {error}" for name, error in errors.items() if error]
    verdict = [] if errors.get(PREFLIGHT) else ["", describe_verdict(recipe, run)]
    return "\n".join([_table(rows), *notes, *verdict])


def describe_verdict(recipe: Recipe, run: Path) -> str:
    verdict, usage = judge_run(recipe, run), scaled_usage(recipe, run)
    is_whole = all((run / stage / MANIFEST).exists() for stage in recipe.stages)
    lines = [_table(usage)] if usage else []
    lines += [*verdict.figures, *["Every stage worked."] * is_whole, verdict.headline]
    return "\n".join(lines)


def _preflight(run: Path, jobs: Sequence[JobRecord]) -> tuple[str, str]:
    """Its state, and why it failed."""
    if states := {job.state for job in jobs} - {""}:
        return "running" if "RUNNING" in states else "queued", ""
    if (run / PREFLIGHT / PASSED).exists():
        return "passed", ""
    # Even a launcher that cannot start Python, or a time limit, leaves its reason in the log.
    error = _error(run / PREFLIGHT, jobs) or "\n".join(job.last_words for job in jobs)
    return ("failed", f"{error}\nThe jobs after it are cancelled.") if error else ("cancelled", "")


def _error(folder: Path, jobs: Sequence[JobRecord]) -> str:
    if (folder / ERROR).exists():
        return (folder / ERROR).read_text()
    return next((job.last_words for job in jobs if job.has_failed), "")


def _listed(jobs: Sequence[JobRecord]) -> str:
    return ", ".join(f"{job.id} {job.state}".strip().lower() for job in jobs)


def _state(status: StageStatus, running: bool, queued: bool, failed: bool) -> str:
    if status.state in ("finished", "stale", "outgrown", "freed"):
        return status.state
    if running or queued:
        return "running" if running else "queued"
    if failed:
        return "failed"
    if status.lost:
        return "damaged"
    return "stopped" if status.state == "unfinished" else "not started"


def _progress(status: StageStatus, running: bool) -> tuple[str, str]:
    report = read_progress(status.folder)
    done = f"{report.done:,}/{report.total:,} {report.unit}" if report else ""
    if status.lost:
        return f"{len(status.lost):,} lost, such as {status.lost[0]}", ""
    if status.state == "finished":
        return "", f"took {_duration(read_json(status.folder / MANIFEST)['seconds'])}"
    if running and report and report.seconds_left:
        return done, f"{_duration(report.seconds_left)} left"
    return done, ""


def _duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def _table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows)
