"""An ablation as SLURM jobs: a chain for each run, after the stages that it borrows."""

import logging
from pathlib import Path

from scadapter.configs.cluster import ClusterConfig
from scadapter.configs.loading import dump_recipe
from scadapter.data.storage.files import write_bytes
from scadapter.pipelines.commands.ablation import Ablation
from scadapter.slurm.queue import call, queued_jobs
from scadapter.slurm.scripts import TABLE_RECIPE, table_script
from scadapter.slurm.submission import Submission

log = logging.getLogger(__name__)


def submit_ablation(ablation: Ablation, cluster: ClusterConfig, discard_stale: bool) -> None:
    jobs: dict[tuple[Path, str], str] = {}
    ablation.base.claim()
    for trial, stages in ablation.with_freed_first():
        log.info("%s:", trial.run)
        trial.link(ablation.base, discard_stale)
        borrowed = [(owner.run, stage.name) for stage, owner in trial.owners.items()]
        after = [jobs[key] for key in borrowed if key in jobs]
        submission = Submission(
            trial.recipe, trial.run, cluster, discard_stale, stages, trial.owners
        )
        jobs |= {(trial.run, name): job for name, job in submission.submit(after[-1:]).items()}
    script, base = table_script(ablation.base.run, cluster, ablation.options), ablation.base
    write_bytes(base.run / TABLE_RECIPE, dump_recipe(base.recipe).encode())
    for earlier in queued_jobs().get(script.job_name, {}):
        call("scancel", earlier)
    last = [job for (_, name), job in jobs.items() if name == "evaluate"]
    job = Submission(base.recipe, base.run, cluster).sbatch(script, last)
    log.info("The table: queued as job %s.", job)
