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
from scadapter.pipelines.commands.status import JobRecord

log = logging.getLogger(__name__)
PARTS = "-parts"  # Ends the name of a stage's array.
FAILURE = "The job failed"  # How a job's script begins its last line, if it did.
_LOG_BYTES, _LOG_LINES = 2000, 6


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


def jobs_by_stage(run: Path) -> dict[str, list[JobRecord]]:
    """The latest jobs of each stage."""
    path = run / "slurm" / "jobs.json"
    if not path.exists():
        return {}
    try:
        states = {job: state for named in queued_jobs().values() for job, state in named.items()}
    except UserError as error:
        log.warning("The jobs' states are unknown. %s", error)
        states = {}
    jobs: dict[str, list[JobRecord]] = {}
    for name, job in read_json(path)["jobs"].items():
        record = JobRecord(job, states[job]) if job in states else _ended(run, name, job)
        jobs.setdefault(name.removesuffix(PARTS), []).append(record)
    return jobs


def _ended(run: Path, name: str, job: str) -> JobRecord:
    """A job that has left the queue, with the end of its log, or of that of a task that failed."""
    endings = []
    for log_file in sorted((run / "slurm" / "logs").glob(f"{name}-{job}[._]*")):
        with log_file.open("rb") as file:
            file.seek(max(0, log_file.stat().st_size - _LOG_BYTES))
            endings.append(
                "\n".join(file.read().decode(errors="replace").splitlines()[-_LOG_LINES:])
            )
    failures = [ending for ending in endings if FAILURE in ending]
    return JobRecord(job, "", next(iter(failures + endings), ""), bool(failures))


def requeue_this_job() -> None:
    """Put the batch job that we run in back into the queue, if it is one that a user wrote."""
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
