"""What each command does. The imports are lazy, so that quick commands stay quick."""

import logging
import os
import shlex
import sys
import warnings
from argparse import Namespace
from collections.abc import Iterable
from dataclasses import fields
from pathlib import Path
from typing import Any

from tqdm.contrib import DummyTqdmFile

from scadapter.configs.errors import UserError
from scadapter.pipelines.runtime import stopping
from scadapter.pipelines.runtime.distributed import DistributedContext
lazy from scadapter.configs.cluster import load_cluster
lazy from scadapter.configs.export import WEIGHTS, read_config
lazy from scadapter.configs.loading import load_recipe
lazy from scadapter.configs.locations import STANDIN, anchor_model, local_path
lazy from scadapter.configs.recipe import Recipe
lazy from scadapter.models.inference.options import TransferOptions
lazy from scadapter.models.inference.pipeline import load_pipeline
lazy from scadapter.models.loading.export import locate_export
lazy from scadapter.pipelines.commands import stylize as files
lazy from scadapter.pipelines.commands.ablation import plan_ablation
lazy from scadapter.pipelines.commands.ablation_table import write_table
lazy from scadapter.pipelines.commands.doctor import diagnose
lazy from scadapter.pipelines.commands.evaluate import describe_scores, score_folder
lazy from scadapter.pipelines.commands.export import export_step
lazy from scadapter.pipelines.commands.preflight import run_preflight
lazy from scadapter.pipelines.commands.status import (
    describe_plan,
    describe_run,
    describe_verdict,
    read_saved_recipe,
)
lazy from scadapter.pipelines.commands.ui import server as web
lazy from scadapter.pipelines.runner.execution import Job, RanksFailedError, execute
lazy from scadapter.pipelines.runner.inputs import (
    fetch_for_export,
    fetch_metric_weights,
    fetch_models,
)
lazy from scadapter.pipelines.runner.planning import find_stage, select_stages, stages_of
lazy from scadapter.pipelines.runner.signatures import sources_read_once
lazy from scadapter.pipelines.runtime.run_files import ERROR
lazy from scadapter.pipelines.standins import ensure_standins
lazy from scadapter.slurm.ablation import submit_ablation
lazy from scadapter.slurm.queue import jobs_by_stage, requeue_this_job
lazy from scadapter.slurm.submission import Submission

log = logging.getLogger("scadapter")


def dispatch(arguments: Namespace) -> int:
    set_up_logging()
    commands = (
        run,
        submit,
        status,
        doctor,
        preflight,
        prefetch,
        export,
        stylize,
        evaluate,
        ablate,
        ui,
    )
    return {command.__name__: command for command in commands}[arguments.command](arguments)


def run(arguments: Namespace) -> int:
    with stopping.listening():  # From the start: a signal may come while torch is being imported.
        recipe, out = _recipe(arguments), _out(arguments)
        stages = select_stages(recipe, arguments.only, arguments.until)
        if arguments.dry_run:
            print(describe_plan(recipe, out, stages, arguments.discard_stale, arguments.origin))
            return 0
        job = Job(recipe, out, stages, arguments.part, arguments.discard_stale, arguments.origin)
        speaks = DistributedContext.from_environment().is_main_process and not arguments.part
        try:
            code = _execute([job], arguments.stop_file)
        except UserError:
            if speaks and any((out / stage.name / ERROR).exists() for stage in stages):
                log.info("%s", describe_verdict(recipe, out))
            raise
    if speaks and code in (0, 1) and stages[-1].name == "evaluate":
        if not code:
            log.info(
                "The adapter is in %s, and the report is %s.", out / "export", out / "report.html"
            )
        log.info("%s", describe_verdict(recipe, out))
    return code


def preflight(arguments: Namespace) -> int:
    with stopping.listening():
        recipe, dist = _recipe(arguments), DistributedContext.from_environment()
        stages = [find_stage(recipe, name) for name in arguments.stages or recipe.stages]
        try:
            run_preflight(recipe, _out(arguments), stages, dist)
        except stopping.StoppedError:
            return _stopped(dist, arguments.stop_file)
    dist.disconnect()
    return 0


def ablate(arguments: Namespace) -> int:
    with sources_read_once():
        return _ablate(arguments)


def _ablate(arguments: Namespace) -> int:
    seeds = (1 if arguments.sweep else 3) if arguments.seeds is None else arguments.seeds
    recipe, choices = _recipe(arguments), (arguments.variants, seeds, arguments.sweep)
    ablation = plan_ablation(recipe, _out(arguments), arguments.plan, *choices)
    if arguments.dry_run:
        print(ablation.describe(arguments.discard_stale))
        return 0
    if arguments.cluster:
        ensure_standins(recipe.flat().values())
        cluster = load_cluster(arguments.cluster)
        submit_ablation(ablation, cluster, arguments.discard_stale)
        return 0
    if not arguments.table_only:
        with stopping.listening():
            if code := _execute(ablation.jobs(arguments.discard_stale), arguments.stop_file):
                return code
    if DistributedContext.from_environment().is_main_process:
        print(write_table(ablation.finished()))
        log.info("The table and its pictures are in %s.", ablation.folder / "report.html")
    return 0


def execute_jobs(jobs: Iterable[Job], dist: DistributedContext | None = None) -> None:
    dist = dist or DistributedContext.from_environment()
    for job in jobs:
        ensure_standins(job.recipe.flat().values())
        execute(job, dist)
    dist.disconnect()


def _execute(jobs: Iterable[Job], stop_file: Path | None) -> int:
    dist = DistributedContext.from_environment()
    try:
        execute_jobs(jobs, dist)
    except RanksFailedError:
        return 1
    except stopping.StoppedError:
        return _stopped(dist, stop_file)
    return 0


def _stopped(dist: DistributedContext, stop_file: Path | None) -> int:
    log.info("Stopped. The same command goes on from here.")
    if dist.is_main_process and not stopping.by_user():
        stop_file.touch() if stop_file else requeue_this_job()
    dist.barrier()  # The first rank to exit makes srun end the others.
    dist.disconnect()
    return stopping.EXIT_CODE


def evaluate(arguments: Namespace) -> int:
    folders = arguments.content, arguments.style, arguments.stylized
    options = arguments.metrics, arguments.size, arguments.adapter
    print(describe_scores(score_folder(*folders, arguments.out, *options)))
    return 0


def submit(arguments: Namespace) -> int:
    recipe, out = _recipe(arguments), _out(arguments)
    cluster = load_cluster(arguments.cluster or "single-node")
    stages = select_stages(recipe, arguments.only, arguments.until)
    submission = Submission(
        recipe, out, cluster, arguments.discard_stale, stages, (), arguments.origin
    )
    if arguments.dry_run:
        print(submission.describe())
    else:
        ensure_standins(recipe.flat().values())
        submission.submit()
        log.info("Watch it with: scadapter status %s", shlex.quote(str(out)))
    return 0


def status(arguments: Namespace) -> int:
    folder = arguments.folder.absolute()
    print(describe_run(folder, jobs_by_stage(folder)))
    return 0


def doctor(arguments: Namespace) -> int:
    recipe, out = _recipe(arguments), _out(arguments)
    submission = arguments.cluster and Submission(recipe, out, load_cluster(arguments.cluster))
    ensure_standins(recipe.flat().values())
    failed = False
    for finding in diagnose(recipe, out, submission or None):
        print(finding, flush=True)
        failed |= finding.level == "FAIL"
    return int(failed)


def prefetch(arguments: Namespace) -> int:
    name = arguments.recipe
    is_on_hub = not local_path(anchor_model(name)) and not name.endswith((".yaml", ".yml"))
    if is_on_hub or Path(name, WEIGHTS).exists():
        config = read_config(locate_export(name))
        ensure_standins(config.models.model_dump().values())
        paths = fetch_for_export(config)
    else:
        paths = _fetch_for_recipe(_recipe(arguments))
    for location, path in paths.items():
        print(f"{location}: {path}")
    return 0


def _fetch_for_recipe(recipe: Recipe) -> dict[str, Path]:
    ensure_standins(recipe.flat().values())
    paths = fetch_models(recipe, stages_of(recipe))
    # Tables are made after training, and by then perhaps on nodes without a network.
    if not recipe.takes_metrics and not recipe.models.backbone.startswith(STANDIN):
        paths |= fetch_metric_weights(recipe)
    return paths


def export(arguments: Namespace) -> int:
    folder = arguments.folder.absolute()
    step = export_step(read_saved_recipe(folder), folder, arguments.step, arguments.out)
    log.info("Step %d is now the export %s.", step, arguments.out)
    return 0


def stylize(arguments: Namespace) -> int:
    adapter, models = _adapter(arguments)
    request = files.StylizeJob(
        adapter,
        arguments.content,
        [files.Reference.parse(style) for style in arguments.style],
        arguments.out,
        TransferOptions(
            **{one.name: getattr(arguments, one.name) for one in fields(TransferOptions)}
        ),
        arguments.prompt,
        arguments.negative_prompt,
        arguments.mask,
        models,
        arguments.precision,
        arguments.compile,
    )
    written, earlier = files.stylize(request)
    skipped = f" {earlier} had been made earlier, from the same images and settings." * bool(
        earlier
    )
    log.info(
        "Wrote %s.%s", written[0] if len(written) == 1 else f"{len(written)} pictures", skipped
    )
    return 0


def ui(arguments: Namespace) -> int:
    adapter, models = _adapter(arguments)
    with web.listen(arguments.port) as listener:
        examples = web.example_files(arguments.examples)
        pipe = load_pipeline(adapter, arguments.precision, DistributedContext().device, **models)
        job = files.StylizeJob(
            adapter, None, [], Path(), models=models, precision=arguments.precision
        )
        web.serve(pipe, job, listener, examples)
    return 0


def _adapter(arguments: Namespace) -> tuple[Path, dict[str, Any]]:
    """The export's folder, and the models that are to replace its own."""
    folder = locate_export(arguments.adapter)
    ensure_standins([*read_config(folder).models.model_dump().values(), arguments.backbone])
    return folder, {"backbone": arguments.backbone} if arguments.backbone else {}


def _recipe(arguments: Namespace) -> Recipe:
    return load_recipe(locate_recipe(arguments.recipe), arguments.overrides)


def _out(arguments: Namespace) -> Path:
    return locate_run(locate_recipe(arguments.recipe), arguments.out)


def locate_recipe(name: str) -> str:
    """A run's folder stands for its saved settings."""
    saved = Path(name) / "config.yaml"
    return str(saved) if "/" in name and saved.is_file() else name


def locate_run(recipe_name: str, out: str | os.PathLike[str] | None) -> Path:
    """A run's own config.yaml, given as the recipe, goes on with that run."""
    recipe = Path(recipe_name)
    is_saved = recipe.name == "config.yaml" and recipe.with_name("run.json").exists()
    default = recipe.parent if is_saved else Path("runs") / recipe.stem
    return Path(os.path.abspath(Path(out or default).expanduser()))  # noqa: PTH100


def set_up_logging() -> None:
    """Our own lines, from the first process alone, without the libraries' advice in between."""
    log.handlers, log.propagate = [logging.StreamHandler(DummyTqdmFile(sys.stderr))], False
    log.setLevel(
        logging.INFO if DistributedContext.from_environment().is_main_process else logging.WARNING
    )
    if os.environ.get("SCADAPTER_VERBOSE"):
        return
    os.environ.setdefault("DIFFUSERS_VERBOSITY", "error")
    # transformers keeps its warnings: they alone tell of weights that are missing from a file.
    logging.getLogger("transformers.tokenization_utils_base").setLevel(logging.ERROR)
    warnings.filterwarnings(
        "ignore", module=r"(lightning|diffusers|peft|torch(?!\.cuda)|deepspeed)\b"
    )
    for chatty in (
        "pytorch.utilities.rank_zero",
        "fabric.utilities",
        "pytorch.accelerators",
        "pytorch.strategies",
    ):
        logging.getLogger(f"lightning.{chatty}").setLevel(logging.WARNING)
    logging.getLogger("DeepSpeed").addFilter(lambda record: record.levelno >= logging.ERROR)
