"""The job script of each stage."""

import hashlib
import os
import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jinja2

from scadapter.configs.cluster import ClusterConfig, ResourcesConfig
from scadapter.configs.errors import UserError
from scadapter.configs.recipe import Recipe
from scadapter.pipelines.runner.planning import ADAPTER, Stage
from scadapter.pipelines.runtime.run_files import PREFLIGHT
from scadapter.pipelines.runtime.stopping import EXIT_CODE
from scadapter.slurm.queue import FAILURE, PARTS

RECIPE = "slurm/recipe.yaml"  # What the jobs read, whatever becomes of the user's own file.
TABLE = "table"  # The job that ends an ablation.
TABLE_RECIPE = "slurm/ablation.yaml"
# SLURM signals every process of a job. A launcher that died of it would take the job down unsaved.
_SHIELD = ("sh", "-c", 'trap "" TERM USR1; exec "$@"', "sh")


class Script(NamedTuple):
    name: str  # The stage's, with PARTS added for its array.
    job_name: str
    text: str


def adapter_layout(recipe: Recipe, cluster: ClusterConfig) -> tuple[int, int]:
    """Nodes, and processes on each. The recipe's own values come before the cluster file's."""
    resources = cluster.resources("adapter")
    return recipe.trainer.nodes or resources.nodes, recipe.trainer.devices or resources.gpus or 1


def job_prefix(run: Path) -> str:
    """Jobs are found again by name, so none is lost if `submit` is killed before it records one."""
    digest = hashlib.sha256(os.fsencode(run.resolve())).hexdigest()[:6]
    return f"{re.sub(r'[^A-Za-z0-9_]+', '_', run.name)[:16]}.{digest}."


def stage_scripts(
    recipe: Recipe, run: Path, cluster: ClusterConfig, stage: Stage, flags: Sequence[str] = ()
) -> list[Script]:
    """An array shares a split stage's work. One job after it does any rest, and finishes."""
    resources = cluster.resources(stage.name)
    if recipe.scale_to:  # A pilot's array would spend most of its time on loading the models.
        resources = resources.model_copy(update={"array": 1})
    # `curate` downloads, and then runs CLIP to pick images: two jobs with different needs.
    picks_apart = stage.name == "curate" and recipe.data == "triplets" and "picks" in cluster.stages
    jobs = {stage.name: cluster.resources("picks") if picks_apart else resources}
    if stage.kind == "split" and (resources.array > 1 or picks_apart):
        jobs = {stage.name + PARTS: resources} | jobs
    layout = adapter_layout(recipe, cluster) if stage.kind == "together" else (1, 1)
    command = ["run", str(run / RECIPE), "--out", str(run)]
    command += ["--only", stage.name, *flags]
    return [
        Script(name, job_prefix(run) + name, _render(run, name, stage.kind, asked, layout, command))
        for name, asked in jobs.items()
    ]


def preflight_script(
    recipe: Recipe, run: Path, cluster: ClusterConfig, stages: Sequence[Stage]
) -> Script:
    """It takes the nodes of `adapter`, or in a chain without that, those of the last stage."""
    trains = ADAPTER in stages
    resources = cluster.preflight((ADAPTER if trains else stages[-1]).name)
    layout = adapter_layout(recipe, cluster) if trains else (1, 1)
    command = [
        PREFLIGHT,
        str(run / RECIPE),
        "--out",
        str(run),
        "--stages",
        ",".join(s.name for s in stages),
    ]
    text = _render(run, PREFLIGHT, "together", resources, layout, command)
    return Script(PREFLIGHT, job_prefix(run) + PREFLIGHT, text)


def table_script(run: Path, cluster: ClusterConfig, options: Sequence[str]) -> Script:
    command = [
        "ablate",
        str(run / TABLE_RECIPE),
        "--out",
        str(run),
        "--table-only",
        *options,
    ]
    text = _render(run, TABLE, "single", cluster.resources("export"), (1, 1), command)
    return Script(TABLE, job_prefix(run) + TABLE, text)


def _render(
    run: Path,
    name: str,
    kind: str,
    resources: ResourcesConfig,
    layout: tuple[int, int],
    command: list[str],
) -> str:
    (nodes, tasks), is_array = layout, name.endswith(PARTS)
    # A split stage's one task starts a process for each GPU. Other tasks are one process each.
    devices = max(1, resources.gpus) if kind == "split" else tasks
    options = {
        "job-name": job_prefix(run) + name,
        "output": f"{_literal(run)}/slurm/logs/{name}-{'%A_%a' if is_array else '%j'}.log",
        "array": f"0-{resources.array - 1}" if is_array else None,
        "nodes": str(nodes),
        "ntasks-per-node": str(tasks),
        "cpus-per-task": str(resources.cpus * devices // tasks),
    }
    launcher = (*_SHIELD, *resources.launcher) if resources.launcher else ()
    start = *resources.srun, *launcher, resources.python or sys.executable, "-P", "-m", "scadapter"
    return _template().render(
        options=_with_users_own(options | _requests(resources, devices), resources),
        tasks=tasks,
        cpus=options["cpus-per-task"],
        setup=resources.setup,
        env=resources.env,
        command=[*start, *command, f"trainer.nodes={nodes}", f"trainer.devices={devices}"],
        part=f' --part "$SLURM_ARRAY_TASK_ID/{resources.array}"' if is_array else "",
        stopped=str(run / "slurm" / "stopped-"),
        stop_code=EXIT_CODE,
        failure=FAILURE,
    )


def _requests(resources: ResourcesConfig, devices: int) -> dict[str, str | None]:
    gres = ":".join(filter(None, ["gpu", resources.gpu_type, str(devices)]))
    return {
        "gres": gres if resources.gpus else None,
        "mem": resources.memory and resources.memory.removesuffix("B"),
        "time": resources.time,
        "partition": resources.partition,
        "account": resources.account,
        "qos": resources.qos,
        "constraint": resources.constraint,
        "signal": f"USR1@{resources.warning_seconds}",
        "open-mode": "append",  # A requeued job keeps its log.
        "kill-on-invalid-dep": "yes",  # A failed stage leaves no job pending for ever.
    }


def _literal(run: Path) -> str:
    """The run's path for a log's name, in which SLURM would expand `%` and act on a backslash."""
    if "\\" in str(run):
        raise UserError(
            f"SLURM cannot write logs under {run}, which has a backslash. Change --out."
        )
    return str(run).replace("%", "%%")


def _with_users_own(
    ours: dict[str, str | None], resources: ResourcesConfig
) -> dict[str, str | bool]:
    """A null takes away one of our options, all of which need a value. Any other it gives bare."""
    theirs = {k: k not in ours if v is None else v for k, v in resources.sbatch.items()}
    options = ours | {"requeue": True} | theirs
    return {option: value for option, value in options.items() if value}


def _directive(value: str) -> str:
    """sbatch reads its own lines, not the shell: it knows quotes and backslashes, and no `$`."""
    if "\n" in value or "\r" in value:
        raise UserError(f"SLURM cannot take {value!r}, which has a line break in it.")
    if re.fullmatch(r"[\w%@:./,=+-]+", value):
        return value
    return '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'


def _template() -> jinja2.Template:
    environment = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True)
    environment.filters |= {"quote": shlex.quote, "directive": _directive}
    return environment.from_string(Path(__file__).with_name("job.sbatch").read_text())
