"""SLURM's commands, and the record of which jobs belong to a run."""

import getpass
import logging
import os
import re
import shutil
import subprocess
from pathlib import Path

from scadapter.configs.errors import UserError
from scadapter.data.storage.files import read_json, write_json

log = logging.getLogger(__name__)
PARTS = "-parts"  # Ends the name of a stage's array.


def call(*command: str, script: str | None = None) -> str:
    # From inside an allocation, sbatch would hand that job's variables on, and srun trip on them.
    inherited = re.compile(r"SLURM_(?!CONF|JWT|CLUSTERS)|MASTER_|(LOCAL_)?(RANK|WORLD_SIZE)$")
    environment = {name: value for name, value in os.environ.items() if not inherited.match(name)}
    if not shutil.which(command[0]):
        raise UserError(f"There is no {command[0]} here. Without SLURM, use `scadapter run`.")
    result = subprocess.run(
        command, input=script, capture_output=True, text=True, env=environment, check=False
    )
    if result.returncode:
        raise UserError(f"{command[0]} failed: {result.stderr.strip()}")
    return result.stdout.strip()


def queued_jobs() -> dict[str, dict[str, str]]:
    """This user's jobs that are not over, by job name and then id. An array has one id."""
    jobs: dict[str, dict[str, str]] = {}
    listing = call("squeue", "--noheader", f"--user={getpass.getuser()}", "--format=%F %T %j")
    for line in listing.splitlines():
        job, state, name = line.split(" ", 2)
        states = jobs.setdefault(name, {})
        if states.get(job) != "RUNNING":
            states[job] = state
    return jobs


def record_job(run: Path, name: str, job: str) -> None:
    path = run / "slurm" / "jobs.json"
    recorded = read_json(path)["jobs"] if path.exists() else {}
    write_json(path, {"version": 1, "jobs": recorded | {name: job}})


def jobs_by_stage(run: Path) -> dict[str, list[tuple[str, str]]]:
    """The latest job ids of each stage, with their states if they are still in the queue."""
    path = run / "slurm" / "jobs.json"
    if not path.exists():
        return {}
    try:
        states = {job: state for named in queued_jobs().values() for job, state in named.items()}
    except UserError as error:
        log.warning("The jobs' states are unknown. %s", error)
        states = {}
    jobs: dict[str, list[tuple[str, str]]] = {}
    for name, job in read_json(path)["jobs"].items():
        jobs.setdefault(name.removesuffix(PARTS), []).append((job, states.get(job, "")))
    return jobs


def requeue_this_job() -> None:
    """Put the batch job that we run in back into the queue, if there is one."""
    job = os.environ.get("SLURM_JOB_ID")
    if not job:
        return
    if "SLURM_ARRAY_JOB_ID" in os.environ:  # One task has the array's own id, which means all.
        job = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    try:
        # A job that its user has cancelled gets SIGTERM too, and must stay cancelled.
        if call("squeue", "--noheader", f"--jobs={job}", "--format=%T") == "RUNNING":
            log.info("Requeueing job %s.", job)
            call("scontrol", "requeue", job)
    except UserError as error:
        log.warning("Job %s was not requeued; submit again to go on. %s", job, error)
