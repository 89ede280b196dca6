"""Queue the stages of a run that are neither finished nor already queued, as a chain of jobs."""

import logging
import os
import shlex
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from scadapter.configs.cluster import ClusterConfig
from scadapter.configs.errors import UserError
from scadapter.configs.loading import dump_recipe
from scadapter.configs.recipe import Recipe
from scadapter.data.storage.files import remove, write_bytes
from scadapter.data.storage.locks import lock
from scadapter.pipelines.commands.status import deletion_lines
from scadapter.pipelines.runner.branching import branch
from scadapter.pipelines.runner.folder import (
    check_folder,
    differs_from_saved,
    find_doomed,
    prepare_folder,
    save_recipe,
)
from scadapter.pipelines.runner.inputs import check_online, fetch_models
from scadapter.pipelines.runner.planning import ADAPTER, Stage, stages_of
from scadapter.pipelines.runner.stage_status import StageStatus
from scadapter.pipelines.runner.staleness import plan_run, refuse_stale, stage_statuses
from scadapter.pipelines.runtime.run_files import PREFLIGHT, RUN_CONFIG
from scadapter.pipelines.training.batch_plan import split_batch
from scadapter.slurm.queue import PARTS, call, queued_jobs, record_job
from scadapter.slurm.scripts import (
    RECIPE,
    TABLE,
    Script,
    adapter_layout,
    job_prefix,
    preflight_script,
    stage_scripts,
)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Submission:
    recipe: Recipe
    run: Path
    cluster: ClusterConfig
    discard_stale: bool = False
    only: tuple[Stage, ...] = ()  # In place of all the stages.
    borrowed: Collection[Stage] = ()  # Links to another run's stages, which its own jobs see to.
    origin: Path | None = None  # A run whose work it takes, if it is new.

    @property
    def stages(self) -> tuple[Stage, ...]:
        return self.only or stages_of(self.recipe)

    @property
    def processes(self) -> int:
        nodes, tasks = adapter_layout(self.recipe, self.cluster)
        return nodes * tasks

    def describe(self) -> str:
        """Shell commands that write the job scripts and submit them. Nothing is done."""
        statuses, flags = self._statuses(), ["--discard-stale"] * self.discard_stale
        doomed = find_doomed(self.recipe, self.run, statuses, self.stages)
        scripts = self._scripts(statuses, flags + [f"--from={self.origin}"] * bool(self.origin))
        if not scripts:
            return "# Every stage is finished."
        blocks = [
            *("# " + line.replace("\n", "\n# ") for line in deletion_lines(self.run, doomed)),
            "set -e\nmkdir -p " + shlex.quote(str(self.run / "slurm" / "logs")),
            _here_document(self.run / RECIPE, dump_recipe(self.recipe)),
        ]
        for number, script in enumerate(scripts):
            after = ' --dependency="afterok:${job%%;*}"' if number else ""
            submit = f"job=$(sbatch --parsable{after} {shlex.quote(str(self._path(script)))})"
            blocks.append(f"{_here_document(self._path(script), script.text)}\n{submit}")
        return "\n\n".join(blocks)

    def submit(self, after: Sequence[str] = ()) -> dict[str, str]:
        """The first job waits for those in `after`. Returns the id of each job by its name."""
        # Whatever can fail now, and not in a job hours later, does so before anything is queued.
        queued_jobs()
        if self.origin:
            branch(self.recipe, self.origin, self.run)
        statuses = self._statuses()
        unfinished = self._unfinished(statuses)
        fetch_models(self.recipe, unfinished)
        with lock(self.run, "submit", wait=True):
            queued = self._queued()
            after = [*after, *self._earlier_jobs(statuses, queued)]
            if queued:
                self._refuse_change(queued)
                statuses = self._statuses(adds=False)
            else:
                with lock(self.run, "run"):
                    statuses = self._statuses()
                    prepare_folder(self.recipe, self.run, statuses, self.discard_stale, self.stages)
                    save_recipe(self.recipe, self.run)
                    write_bytes(self.run / RECIPE, dump_recipe(self.recipe).encode())
            jobs = self._queue(self._scripts(statuses), queued, after)
        if not unfinished:
            log.info("Every stage is finished.")
        return jobs

    def check(self) -> None:
        """Ask SLURM whether it would take each job."""
        statuses = stage_statuses(self.recipe, self.run, ())
        self._check_online(statuses)
        for script in self._scripts(statuses):
            try:
                call("sbatch", "--test-only", script=script.text)
            except UserError as error:
                raise UserError(f"SLURM refuses the job {script.name}. {error}") from None

    def _queue(
        self, scripts: list[Script], queued: dict[str, str], after: Sequence[str]
    ) -> dict[str, str]:
        jobs, rewire = {}, False
        for script in scripts:
            job = queued.get(script.job_name)
            if script.name == PREFLIGHT and not job:
                if queued:  # Their own has passed.
                    continue
                remove(self.run / PREFLIGHT)
            if job and rewire:  # Its own parent is gone, so SLURM is about to cancel it.
                call("scancel", job)
                job = None
            if job:
                log.info("%s: already queued as job %s.", script.name, job)
            elif script.name.endswith(PARTS) and self._only_finishing_is_left(script, queued):
                continue
            else:
                job, rewire = self.sbatch(script, after), True
                log.info("%s: queued as job %s.", script.name, job)
            record_job(self.run, script.name, job)
            jobs[script.name] = job
            after = [*after, job] if script.name == PREFLIGHT else [job]
        return jobs

    def sbatch(self, script: Script, after: Sequence[str]) -> str:
        (self.run / "slurm" / "logs").mkdir(parents=True, exist_ok=True)
        write_bytes(self._path(script), os.fsencode(script.text))
        dependency = [f"--dependency=afterok:{':'.join(after)}"] if after else []
        try:
            return call("sbatch", "--parsable", *dependency, str(self._path(script))).split(";")[0]
        except UserError as error:
            raise UserError(
                f"SLURM refuses the job {script.name}. {error}\nChange the cluster file and submit "
                "again. Jobs that are queued already stay so."
            ) from None

    def _only_finishing_is_left(self, array: Script, queued: dict[str, str]) -> bool:
        """The job after an array does whatever the array has left undone."""
        job = queued.get(array.job_name.removesuffix(PARTS))
        if not job:
            return False
        reason = call("squeue", "--noheader", f"--jobs={job}", "--format=%r")
        return reason != "DependencyNeverSatisfied"

    def _statuses(self, adds: bool = True) -> list[StageStatus]:
        check_folder(self.recipe, self.run)
        try:
            if ADAPTER in self.stages:
                split_batch(self.recipe, self.processes)
        except UserError as error:
            raise UserError(
                f"{error} The cluster file's stages.adapter sets their number."
            ) from None
        place = self.recipe, self.run
        statuses = (
            plan_run(*place, self.stages, self.discard_stale) if adds else stage_statuses(*place)
        )
        for status in statuses:
            if status.stage in self.borrowed and status.folder.is_symlink():
                status.state = "new"
        if not self.discard_stale:
            refuse_stale(statuses)
        self._check_online(statuses)
        return statuses

    def _check_online(self, statuses: list[StageStatus]) -> None:
        for stage in self._unfinished(statuses):
            check_online(self.recipe, [stage], os.environ | self.cluster.resources(stage.name).env)

    def _earlier_jobs(self, statuses: list[StageStatus], queued: dict[str, str]) -> list[str]:
        """The jobs that the first stage must wait for, which `--only` leaves out of the chain."""
        jobs, first = [], self.stages[0]
        for status in statuses[: stages_of(self.recipe).index(first)]:
            if job := queued.get(job_prefix(self.run) + status.stage.name):
                jobs.append(job)
            elif not status.is_done and status.stage not in self.borrowed:
                raise UserError(
                    f"{first.name} needs {status.stage.name}, which is neither finished nor "
                    f"queued. Submit with --until {first.name}."
                )
        return jobs

    def _scripts(self, statuses: list[StageStatus], flags: Sequence[str] = ()) -> list[Script]:
        place, stages = (self.recipe, self.run, self.cluster), self._unfinished(statuses)
        scripts = [*stage_scripts(*place, stage, flags) for stage in stages]
        return [preflight_script(*place, stages), *scripts] if stages else []

    def _unfinished(self, statuses: list[StageStatus]) -> list[Stage]:
        return [s.stage for s in statuses if not s.is_done and s.stage in self.stages]

    def _queued(self) -> dict[str, str]:
        """By job name, the id of this run's job that is waiting or running."""
        return {
            name: job
            for name, jobs in queued_jobs().items()
            if name.startswith(job_prefix(self.run)) and not name.endswith(TABLE)
            for job in jobs
        }

    def _refuse_change(self, queued: dict[str, str]) -> None:
        if not (self.run / RUN_CONFIG).exists() or differs_from_saved(self.recipe, self.run):
            raise UserError(
                f"Jobs of {self.run} are queued with other settings. Wait for them, or stop them "
                f"first: scancel {' '.join(queued.values())}"
            )

    def _path(self, script: Script) -> Path:
        return self.run / "slurm" / f"{script.name}.sbatch"


def _here_document(path: Path, text: str) -> str:
    end = "END"
    while end in text.splitlines():
        end += "_"
    return f"cat > {shlex.quote(str(path))} <<'{end}'\n{text}{end}"
