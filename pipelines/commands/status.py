"""A run's stages as a table, for `scadapter status` and `run --dry-run`."""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from pathlib import Path

from scadapter.configs.errors import UserError
from scadapter.configs.loading import load_recipe
from scadapter.configs.recipe import Recipe
from scadapter.data.storage.files import read_json
from scadapter.data.storage.locks import is_busy
from scadapter.pipelines.runner.folder import check_folder, check_inputs, is_set_aside
from scadapter.pipelines.runner.planning import Stage
from scadapter.pipelines.runner.staleness import StageStatus, refuse_stale, stage_statuses
from scadapter.pipelines.runtime.progress import read_progress
from scadapter.pipelines.runtime.run_files import ERROR, MANIFEST, RUN_CONFIG

Jobs = Mapping[str, Sequence[tuple[str, str]]]  # By stage: each job's id and its state in SLURM.
_PLANS = {
    "new": "run",
    "unfinished": "resume",
    "finished": "skip",
    "stale": "delete and run",
    "outgrown": "set aside and run",
}


def describe_plan(recipe: Recipe, run: Path, stages: Sequence[Stage], discard_stale: bool) -> str:
    check_folder(recipe, run)
    statuses = stage_statuses(recipe, run, stages)
    if not discard_stale:
        refuse_stale(statuses)
    if any(status.state == "stale" for status in statuses):
        check_inputs(recipe, statuses)
    rows = []
    for status in statuses:
        plan = _PLANS[status.state]
        if status.stage in stages:
            rows.append((status.stage.name, plan))
        elif status.state == "stale" or is_set_aside(status, stages):
            rows.append((status.stage.name, plan.removesuffix(" and run")))
    return f"{run}\n{_table(rows)}"


def describe_run(run: Path, jobs: Jobs) -> str:
    if not (run / RUN_CONFIG).is_file():
        raise UserError(f"{run} is not a run's folder: it has no {RUN_CONFIG}.")
    statuses = stage_statuses(load_recipe(str(run / RUN_CONFIG)), run, ())
    first_open = next((s for s in statuses if s.state != "finished"), None)
    rows, errors = [("stage", "state", "progress", "time", "jobs")], []
    for status in statuses:
        own = jobs.get(status.stage.name, ())
        states = {state for _, state in own}
        running = "RUNNING" in states or (status is first_open and is_busy(run))
        state = _state(status, running, "PENDING" in states)
        listed = ", ".join(f"{job} {state}".strip().lower() for job, state in own)
        rows.append((status.stage.name, state, *_progress(status, running), listed))
        if (status.folder / ERROR).exists():
            errors.append(
                f"Last error in {status.stage.name}: {(status.folder / ERROR).read_text()}"
            )
    return "\n".join([_table(rows), *errors])


def _state(status: StageStatus, running: bool, queued: bool) -> str:
    if status.state in ("finished", "stale", "outgrown"):
        return status.state
    if running or queued:
        return "running" if running else "queued"
    if (status.folder / ERROR).exists():
        return "failed"
    return "stopped" if status.state == "unfinished" else "not started"


def _progress(status: StageStatus, running: bool) -> tuple[str, str]:
    report = read_progress(status.folder)
    done = f"{report.done:,}/{report.total:,} {report.unit}" if report else ""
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
