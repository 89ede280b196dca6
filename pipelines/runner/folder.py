"""Make a run's folder ready for a recipe, without losing what is in it."""

import logging
import uuid
from collections.abc import Sequence
from pathlib import Path

from scadapter.configs.errors import UserError
from scadapter.configs.loading import dump_recipe, load_recipe
from scadapter.configs.locations import local_path
from scadapter.configs.recipe import Recipe
from scadapter.data.sources.key_list import read_keys
from scadapter.data.storage.files import read_json, write_bytes, write_json
from scadapter.pipelines.evaluation.inputs import check_protocols
from scadapter.pipelines.runner.inputs import count_examples
from scadapter.pipelines.runner.migration import RUN_VERSION, read_record
from scadapter.pipelines.runner.ownership import delete, refuse_inputs
from scadapter.pipelines.runner.planning import ADAPTER, EVALUATE, EXPORT, Stage, stages_of
from scadapter.pipelines.runner.stage_status import StageStatus
from scadapter.pipelines.runner.staleness import left_out, refuse_stale
from scadapter.pipelines.runtime.run_files import IDENTITY, REPORT, RUN_CONFIG, SETTINGS
lazy from scadapter.data.sources.source import find_source
lazy from scadapter.data.sources.triplets import list_triplets

log = logging.getLogger(__name__)


def check_folder(recipe: Recipe, run: Path) -> None:
    if run.exists() and not run.is_dir():
        raise UserError(f"{run} is a file. Give a folder as --out.")
    sources = [
        (stage, part.location) for stage, one in recipe.sources.items() for part in one.parts
    ]
    for stage, location in [*sources, ("triplets", recipe.triplets.source or "")]:
        source = local_path(location)
        if source and run.resolve().is_relative_to(source.resolve()):
            raise UserError(f"{run} is inside {stage}.source. Give an --out that is outside it.")
    start, stages = local_path(recipe.adapter.init or ""), stages_of(recipe)
    if start and any(
        start.resolve().is_relative_to(run.resolve() / stage.name) for stage in stages
    ):
        raise UserError(
            f"adapter.init is inside {run}, which would replace it. Give another --out."
        )
    names = (RUN_CONFIG, REPORT, *(stage.name for stage in stages))
    taken = [name for name in names if (run / name).exists()]
    if not read_record(run / IDENTITY) and taken:
        raise UserError(f"{run} is not a run's folder, and has its own {taken[0]}. Change --out.")


def check_inputs(recipe: Recipe, statuses: list[StageStatus]) -> None:
    """Check the images that stages will start from, so that a typing mistake deletes nothing."""
    waiting = {status.stage.name for status in statuses if not status.is_done}
    for status in statuses[: len(recipe.sources)]:
        stage, settings = status.stage.name, recipe.sources[status.stage.name]
        rereads = status.lost or f"{stage}.held_out" in status.changes
        for part in (
            settings.parts
            if status.state in ("new", "stale") or (rereads and not status.is_done)
            else ()
        ):
            source = find_source(part, stage)
            if status.state != "new":
                source.try_out(part)
    if recipe.triplets.reject and "triplets" in waiting:
        read_keys(Path(recipe.triplets.reject))
    if recipe.triplets.source and "triplets" in waiting:
        list_triplets(recipe.triplets.source)
    for name, style in recipe.styles.items():
        if style.examples and "loras" in waiting:
            count_examples(name, style.examples)
    if "evaluate" in waiting:
        check_protocols(recipe.evaluate)
        full = load_recipe(recipe.scale_to) if recipe.scale_to else recipe
        if full.stages != recipe.stages:
            raise UserError(
                f"scale_to names {recipe.scale_to}, which has other stages than this "
                "recipe. Name the recipe that this one is a pilot of, or set scale_to=null."
            )


def is_set_aside(status: StageStatus, stages: Sequence[Stage]) -> bool:
    """Results of another step stay in place until a run gets as far as `adapter`."""
    return status.state == "outgrown" and stages[-1] in (ADAPTER, EXPORT, EVALUATE)


def find_doomed(
    recipe: Recipe, run: Path, statuses: list[StageStatus], stages: Sequence[Stage]
) -> list[Path]:
    """All that running `stages` deletes. The last stage is first: no result outlives its inputs."""
    doomed = [*status.doomed() for status in reversed(statuses)]
    moved = [status.folder for status in statuses if is_set_aside(status, stages)]
    refuse_inputs(recipe, run, [*doomed, *moved])
    return doomed


def prepare_folder(
    recipe: Recipe,
    run: Path,
    statuses: list[StageStatus],
    discard_stale: bool,
    stages: Sequence[Stage],
) -> None:
    """Clear away what `recipe` outdates, and save it as the run's. Needs the run's lock."""
    if not discard_stale:
        refuse_stale(statuses)
    doomed = find_doomed(recipe, run, statuses, stages)
    check_inputs(recipe, statuses)
    mark_as_run(run)
    for remark in left_out(statuses):
        log.warning("%s", remark)
    for status in statuses:
        if status.state == "stale":
            log.info("Discarding %s%s.", status.folder, " in part" * bool(status.outdated))
        if status.lost and status.state == "unfinished":
            log.warning(
                "%s has lost %d files, such as %s.", status.folder, len(status.lost), status.lost[0]
            )
    delete(run, doomed)
    for status in reversed(statuses):
        if is_set_aside(status, stages):
            _set_aside(status)
            status.state = "new"
        elif status.state == "stale":
            status.state = "unfinished" if status.outdated else "new"
    for status in statuses:
        # Jobs that come later must not decide again which images it takes.
        if status.is_adding:
            status.begin()
        else:
            status.note_moves()
    if not (run / RUN_CONFIG).exists() or differs_from_saved(recipe, run):
        save_recipe(recipe, run)


def mark_as_run(run: Path, group: str | None = None, version: int = RUN_VERSION) -> None:
    if not (run / IDENTITY).exists():
        group = group or f"{run.name}-{uuid.uuid4().hex[:6]}"
        write_json(run / IDENTITY, {"version": version, "group": group})


def save_recipe(recipe: Recipe, run: Path) -> None:
    write_bytes(run / RUN_CONFIG, dump_recipe(recipe).encode())


def differs_from_saved(recipe: Recipe, run: Path) -> bool:
    """Whether `recipe` is not the run's. Devices and nodes differ by job, so they do not count."""
    layout = {"trainer.devices": None, "trainer.nodes": None}
    return load_recipe(str(run / RUN_CONFIG)).flat() | layout != recipe.flat() | layout


def _set_aside(status: StageStatus) -> None:
    run, record = status.folder.parent, read_json(status.folder / SETTINGS)
    shelf = run / "earlier" / f"step-{record['settings']['adapter.steps']}"
    shelf.mkdir(parents=True, exist_ok=True)
    if status.stage is EVALUATE and (run / REPORT).exists():
        (run / REPORT).replace(shelf / REPORT)
    target = shelf / status.folder.name
    target = target.with_name(f"{target.name}-{record['id']}") if target.exists() else target
    status.folder.rename(target)
    log.info("adapter.steps has changed, so %s is now %s.", status.folder, target)
