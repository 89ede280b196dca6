"""A run's stages as a table, for `scadapter status` and `run --dry-run`."""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from pathlib import Path

from scadapter.configs.errors import UserError
from scadapter.configs.loading import load_recipe
from scadapter.configs.recipe import Recipe
from scadapter.data.files import read_json
from scadapter.pipelines.running.folder import CONFIG, check_folder, check_inputs, is_set_aside
from scadapter.pipelines.running.graph import Stage
from scadapter.pipelines.running.locks import is_busy
from scadapter.pipelines.running.progress import read_progress
from scadapter.pipelines.running.records import ERROR, MANIFEST, Standing, refuse_stale, survey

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
    standings = survey(recipe, run, stages)
    if not discard_stale:
        refuse_stale(standings)
    if any(standing.state == "stale" for standing in standings):
        check_inputs(recipe, standings)
    rows = []
    for standing in standings:
        plan = _PLANS[standing.state]
        if standing.stage in stages:
            rows.append((standing.stage.name, plan))
        elif standing.state == "stale" or is_set_aside(standing, stages):
            rows.append((standing.stage.name, plan.removesuffix(" and run")))
    return f"{run}\n{_table(rows)}"


def describe_run(run: Path, jobs: Jobs) -> str:
    if not (run / CONFIG).is_file():
        raise UserError(f"{run} is not a run's folder: it has no {CONFIG}.")
    standings = survey(load_recipe(str(run / CONFIG)), run, ())
    first_open = next((s for s in standings if s.state != "finished"), None)
    rows, errors = [("stage", "state", "progress", "time", "jobs")], []
    for standing in standings:
        own = jobs.get(standing.stage.name, ())
        states = {state for _, state in own}
        running = "RUNNING" in states or (standing is first_open and is_busy(run))
        state = _state(standing, running, "PENDING" in states)
        listed = ", ".join(f"{job} {state}".strip().lower() for job, state in own)
        rows.append((standing.stage.name, state, *_progress(standing, running), listed))
        if (standing.folder / ERROR).exists():
            errors.append(
                f"Last error in {standing.stage.name}: {(standing.folder / ERROR).read_text()}"
            )
    return "\n".join([_table(rows), *errors])


def _state(standing: Standing, running: bool, queued: bool) -> str:
    if standing.state in ("finished", "stale", "outgrown"):
        return standing.state
    if running or queued:
        return "running" if running else "queued"
    if (standing.folder / ERROR).exists():
        return "failed"
    return "stopped" if standing.state == "unfinished" else "not started"


def _progress(standing: Standing, running: bool) -> tuple[str, str]:
    report = read_progress(standing.folder)
    done = f"{report.done:,}/{report.total:,} {report.unit}" if report else ""
    if standing.state == "finished":
        return "", f"took {_duration(read_json(standing.folder / MANIFEST)['seconds'])}"
    if running and report and report.seconds_left:
        return done, f"{_duration(report.seconds_left)} left"
    return done, ""


def _duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def _table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows)
