"""`scadapter preflight`: try on the nodes, in minutes, what the stages will do there for days."""

import contextlib
import shutil
import socket
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import torch

from scadapter.configs.errors import UserError
from scadapter.configs.locations import STANDIN, local_path
from scadapter.configs.recipe import Recipe
from scadapter.configs.registry import find_method
from scadapter.data.storage.files import remove, write_bytes
from scadapter.data.storage.locks import lock
from scadapter.models.loading.weight_files import locate_model
from scadapter.pipelines.commands.doctor import Doctor
from scadapter.pipelines.commands.findings import Finding, Outcome, examine
from scadapter.pipelines.estimates.memory import fit_to_device
from scadapter.pipelines.runner.inputs import needed_models
from scadapter.pipelines.runner.planning import ADAPTER, Stage
from scadapter.pipelines.runtime import stopping
from scadapter.pipelines.runtime.context import Context
from scadapter.pipelines.runtime.distributed import DistributedContext
from scadapter.pipelines.runtime.run_files import ERROR, PASSED, PREFLIGHT
from scadapter.pipelines.runtime.trainers import BatchLoader, Trainer
from scadapter.pipelines.standins import ensure_standins
from scadapter.pipelines.training.batch_plan import split_batch
from scadapter.pipelines.training.strategies import strategy_name, trainer_options

_PATIENCE = timedelta(minutes=10)  # For the other ranks to start, and for a collective.


def run_preflight(
    recipe: Recipe, run: Path, stages: Sequence[Stage], dist: DistributedContext
) -> None:
    """Every rank makes every check. The first that fails says why, and srun ends the others."""
    folder, findings = run / PREFLIGHT, list[Finding]()
    checks = _Preflight(recipe, run, stages, dist)
    if dist.is_main_process:
        remove(folder / PASSED)
        remove(folder / ERROR)
    for subject, check in checks.in_order().items():
        try:
            finding = examine(subject, check)
        except Exception as error:  # Here even an unforeseen error is the node's, and a finding.
            _record_failure(folder, Finding(subject, "FAIL", repr(error)))
            raise
        if finding.level == "FAIL":
            raise UserError(_record_failure(folder, finding))
        findings.append(finding)
        if dist.is_main_process:
            print(finding, flush=True)
    if dist.any(stopping.requested()):
        raise stopping.StoppedError
    if dist.is_main_process:
        write_bytes(folder / PASSED, "".join(f"{one}\n" for one in findings).encode())


def _record_failure(folder: Path, finding: Finding) -> str:
    message = f"{finding.subject}, on {socket.gethostname()}: {finding.text}"
    # The other ranks fail next, of a lost connection; that must not hide the cause.
    with contextlib.suppress(OSError):
        if not (folder / ERROR).exists():
            write_bytes(folder / ERROR, message.encode(errors="replace"))
    return message


@dataclass
class _Preflight:
    recipe: Recipe
    run: Path
    stages: Sequence[Stage]
    dist: DistributedContext

    def in_order(self) -> dict[str, Callable[[], Outcome]]:
        checks = {"device": self.device, "weights": self.weights, "collective": self.collective}
        checks |= {"run folder": self.folder, "disk": self.disk}
        return checks | ({"training step": self.step} if ADAPTER in self.stages else {})

    def device(self) -> Outcome:
        if self.dist.device.type == "cuda":
            return Doctor(self.recipe, self.run).gpus()
        is_small = self.recipe.models.backbone.startswith(STANDIN) or ADAPTER not in self.stages
        return "ok" if is_small else "warn", "the CPU: this job has no GPU"

    def weights(self) -> Outcome:
        ensure_standins(self.recipe.flat().values())
        models = needed_models(self.recipe, self.stages)
        for role, location in models.items():
            try:
                locate_model(role, location, download=False)
            except UserError as error:
                return "FAIL", f"{error} The nodes must see the same HF_HOME as `submit`."
        return "ok", ", ".join(models) or "none are needed"

    def collective(self) -> Outcome:
        if (count := self.dist.world_size) == 1:
            return "ok", "one process"
        self.dist.connect(_PATIENCE)
        numbers = torch.full([2**20], self.dist.rank + 1.0, device=self.dist.device)
        torch.distributed.all_reduce(numbers)
        if not (numbers == count * (count + 1) / 2).all():
            return "FAIL", "A sum over all ranks came out wrong. Check the nodes' network."
        return "ok", f"{count} ranks on {self.dist.nodes} nodes"

    def folder(self) -> Outcome:
        """Each rank writes a file under a lock, and reads those of the others."""
        marks, dist = (
            self.run / PREFLIGHT / f"ranks-{self.dist.broadcast(uuid.uuid4().hex)}",
            self.dist,
        )
        with lock(self.run, PREFLIGHT, wait=True):
            write_bytes(marks / str(dist.rank), b"")
        dist.barrier()
        seen = sum(1 for _ in marks.iterdir())
        dist.barrier()
        shutil.rmtree(marks, ignore_errors=True)
        if seen < dist.world_size:
            return "FAIL", f"The nodes do not share {self.run}. Give an --out on shared storage."
        return "ok", "every rank can write it, and lock it"

    def disk(self) -> Outcome:
        if not self.dist.is_main_process:
            return "ok", ""
        doctor = Doctor(self.recipe, self.run, stages=[stage.name for stage in self.stages])
        for stage, source in self.recipe.sources.items():  # These nodes may have no internet.
            if all(map(local_path, source.weights)):
                doctor.data(stage)
        return doctor.disk()

    def step(self) -> Outcome:
        """With the real weights, batch, compiler and strategy, on blank data."""
        dist, rehearsal = self.dist, find_method(self.recipe.method).rehearsal
        if not rehearsal:
            return "warn", f"method={self.recipe.method} has no rehearsal, so none was taken."
        recipe, began = fit_to_device(self.recipe, dist), time.monotonic()
        context, plan = (
            Context(recipe, self.run, PREFLIGHT, dist),
            split_batch(recipe, dist.world_size),
        )
        module, options = rehearsal(context), trainer_options(recipe, dist, plan)
        loader = BatchLoader(context, [plan.size] * plan.passes, module.load_blank)
        dist.barrier()
        Trainer(dist.device, max_epochs=1, **options).fit(module, loader)
        if not all(weight.isfinite().all() for weight in module.parameters()):
            return "FAIL", "It gave weights that are not finite. Change trainer.precision."
        text = (
            f"{dist.world_size} processes x {plan.passes} passes x {plan.size} samples on "
            f"{strategy_name(recipe, dist)}, in {recipe.trainer.precision}: "
            f"{dist.peak_memory(dist.device.type == 'cuda') / 1e9:.1f} GB, and "
            f"{time.monotonic() - began:.0f} s with loading and any compiling"
        )
        if failure := next(filter(None, dist.gather(module.backbone.compile_failure)), None):
            return "warn", f"{text}.\nIt will train without torch.compile, which failed: {failure}"
        return "ok", text
