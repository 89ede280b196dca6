"""`scadapter export`: any checkpoint of a run as an export. It only reads the run."""

from pathlib import Path

from scadapter.configs.errors import UserError
from scadapter.configs.recipe import Recipe
from scadapter.pipelines.runner.planning import ADAPTER
from scadapter.pipelines.runner.staleness import refuse_stale, stage_statuses
from scadapter.pipelines.runtime.context import Context
from scadapter.pipelines.runtime.run_files import MANIFEST, best_step, list_checkpoints
lazy from scadapter.pipelines.stages import adapter, export


def export_step(recipe: Recipe, run: Path, step: str | None, out: Path) -> int:
    """`step` is a number, `best`, or None for the latest. Returns the number."""
    if any(out.resolve().is_relative_to((run / stage).resolve()) for stage in recipe.stages):
        raise UserError(f"{out} is in a stage's own folder. Give another --out.")
    statuses = stage_statuses(recipe, run, ())
    refuse_stale([status for status in statuses if status.stage is ADAPTER])
    for status in statuses[: recipe.stages.index(ADAPTER.name)]:  # The card tells of them.
        if status.stage.name != "encode" and not (status.folder / MANIFEST).exists():
            raise UserError(
                f"An export needs {status.folder}. Run with --until {status.stage.name}."
            )
    if not (saved := list_checkpoints(run / ADAPTER.name)):
        raise UserError(f"{run} has no checkpoint yet.")
    chosen = best_step(run / ADAPTER.name) if step == "best" else int(step or max(saved))
    if chosen is None:
        raise UserError(
            f"No checkpoint has been validated. Name one of: {', '.join(map(str, saved))}."
        )
    context = Context(recipe, run, "export")
    export.write(context, *adapter.read_step(context, chosen), out)
    return chosen
