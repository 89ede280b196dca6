"""What each command does. Each imports only what it needs, so that quick ones stay quick."""

import logging
import os
import shlex
import sys
import warnings
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from tqdm.contrib import DummyTqdmFile

from scadapter.pipelines.running import stopping
from scadapter.pipelines.running.team import Team

if TYPE_CHECKING:
    from scadapter.configs.schema import Recipe

log = logging.getLogger("scadapter")


def dispatch(arguments: Namespace) -> int:
    _set_up_logging()
    commands = (run, submit, status, doctor, prefetch, stylize)
    return {command.__name__: command for command in commands}[arguments.command](arguments)


def run(arguments: Namespace) -> int:
    with stopping.listening():  # From the start: a signal may come while torch is being imported.
        from scadapter.pipelines.running.graph import select_stages
        from scadapter.pipelines.running.runner import Job, RanksFailedError, execute
        from scadapter.pipelines.standins import provide
        from scadapter.pipelines.status import describe_plan
        from scadapter.slurm.queue import requeue_this_job

        recipe, out = _recipe(arguments), _out(arguments)
        stages = select_stages(arguments.only, arguments.until)
        if arguments.dry_run:
            print(describe_plan(recipe, out, stages, arguments.discard_stale))
            return 0
        provide(recipe.flat().values())
        team = Team.from_environment()
        try:
            execute(Job(recipe, out, stages, arguments.part, arguments.discard_stale), team)
        except RanksFailedError:
            return 1
        except stopping.StoppedError:
            log.info("Stopped. The same command goes on from here.")
            if team.leads and not stopping.by_keyboard():
                requeue_this_job()
            team.barrier()  # The first rank to exit makes srun end the others, scontrol included.
            team.disconnect()
            return stopping.EXIT_CODE
        team.disconnect()
    if stages[-1].name == "evaluate" and not arguments.part:
        log.info("The adapter is in %s, and the report is %s.", out / "export", out / "report.html")
    return 0


def submit(arguments: Namespace) -> int:
    from scadapter.configs.cluster import load_cluster
    from scadapter.pipelines.standins import provide
    from scadapter.slurm.submission import Submission

    recipe, out = _recipe(arguments), _out(arguments)
    cluster = load_cluster(arguments.cluster or "single-node")
    submission = Submission(recipe, out, cluster, arguments.discard_stale)
    if arguments.dry_run:
        print(submission.describe())
    else:
        provide(recipe.flat().values())
        submission.submit()
        log.info("Watch it with: scadapter status %s", shlex.quote(str(out)))
    return 0


def status(arguments: Namespace) -> int:
    from scadapter.pipelines.status import describe_run
    from scadapter.slurm.queue import jobs_by_stage

    folder = arguments.folder.absolute()
    print(describe_run(folder, jobs_by_stage(folder)))
    return 0


def doctor(arguments: Namespace) -> int:
    from scadapter.configs.cluster import load_cluster
    from scadapter.pipelines.doctor import examine
    from scadapter.pipelines.standins import provide
    from scadapter.slurm.submission import Submission

    recipe, out = _recipe(arguments), _out(arguments)
    submission = arguments.cluster and Submission(recipe, out, load_cluster(arguments.cluster))
    provide(recipe.flat().values())
    failed = False
    for finding in examine(recipe, out, submission or None):
        print(finding, flush=True)
        failed |= finding.level == "FAIL"
    return int(failed)


def prefetch(arguments: Namespace) -> int:
    from scadapter.pipelines.running.graph import STAGES
    from scadapter.pipelines.running.inputs import fetch_models
    from scadapter.pipelines.standins import provide

    recipe = _recipe(arguments)
    provide(recipe.flat().values())
    for location, path in fetch_models(recipe, STAGES).items():
        print(f"{location}: {path}")
    return 0


def stylize(arguments: Namespace) -> int:
    from scadapter.models.controls import Controls
    from scadapter.models.export import read_config
    from scadapter.pipelines import stylize as files
    from scadapter.pipelines.standins import provide

    provide([*read_config(arguments.adapter).models.model_dump().values(), arguments.backbone])
    request = files.Request(
        arguments.adapter,
        arguments.content,
        [files.Reference.parse(style) for style in arguments.style],
        arguments.out,
        arguments.omega,
        arguments.preset,
        Controls(arguments.prompt, arguments.seed),
        {"backbone": arguments.backbone} if arguments.backbone else {},
        arguments.precision,
    )
    written = files.stylize(request)
    log.info("Wrote %s.", written[0] if len(written) == 1 else f"{len(written)} pictures")
    return 0


def _recipe(arguments: Namespace) -> "Recipe":
    from scadapter.configs.loading import load_recipe

    return load_recipe(_recipe_name(arguments), arguments.overrides)


def _recipe_name(arguments: Namespace) -> str:
    """A run's folder stands for its saved settings."""
    saved = Path(arguments.recipe) / "config.yaml"
    return str(saved) if "/" in arguments.recipe and saved.is_file() else arguments.recipe


def _out(arguments: Namespace) -> Path:
    """A run's own config.yaml, given as the recipe, goes on with that run."""
    recipe = Path(_recipe_name(arguments))
    is_saved = recipe.name == "config.yaml" and recipe.with_name("run.json").exists()
    default = recipe.parent if is_saved else Path("runs") / recipe.stem
    return Path(os.path.abspath((arguments.out or default).expanduser()))  # noqa: PTH100


def _set_up_logging() -> None:
    """Our own lines, from the first process alone, without the libraries' advice in between."""
    log.handlers, log.propagate = [logging.StreamHandler(DummyTqdmFile(sys.stderr))], False
    log.setLevel(logging.INFO if Team.from_environment().leads else logging.WARNING)
    if os.environ.get("SCADAPTER_VERBOSE"):
        return
    os.environ.setdefault("DIFFUSERS_VERBOSITY", "error")
    # transformers keeps its warnings: they alone tell of weights that are missing from a file.
    logging.getLogger("transformers.tokenization_utils_base").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module=r"(lightning|diffusers|peft|torch|deepspeed)\b")
    for chatty in (
        "pytorch.utilities.rank_zero",
        "fabric.utilities",
        "pytorch.accelerators",
        "pytorch.strategies",
    ):
        logging.getLogger(f"lightning.{chatty}").setLevel(logging.WARNING)
    logging.getLogger("DeepSpeed").addFilter(lambda record: record.levelno >= logging.ERROR)
