"""`scadapter doctor`: find now what would fail hours later."""

import os
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Literal, NamedTuple, Protocol

lazy import torch

from scadapter.configs.errors import UserError, explain
from scadapter.configs.locations import STANDIN, is_url, local_path
from scadapter.configs.recipe import Recipe
from scadapter.configs.registry import find_method
from scadapter.data.sources.source import find_source
from scadapter.data.sources.triplets import list_triplets
from scadapter.data.storage import remote
from scadapter.models.diffusion.costs import UnitCosts
from scadapter.models.loading import hub
from scadapter.models.loading.export import locate_start
from scadapter.models.loading.weight_files import locate_model
from scadapter.models.metrics import catalogue
from scadapter.pipelines.evaluation.inputs import check_protocols
from scadapter.pipelines.runner.folder import check_folder
from scadapter.pipelines.runner.inputs import count_examples, needed_models
from scadapter.pipelines.runner.launch import count_devices
from scadapter.pipelines.runner.planning import stages_of
from scadapter.pipelines.runner.staleness import refuse_stale, stage_statuses
from scadapter.pipelines.runtime.distributed import DistributedContext
from scadapter.pipelines.runtime.run_files import read_counts
from scadapter.pipelines.runtime.tracking import is_logged_in
from scadapter.pipelines.training.batch_plan import split_batch
lazy from scadapter.pipelines.commands import estimates

Level = Literal["ok", "warn", "FAIL"]
Verdict = tuple[Level, str]
_ASSUMED_RATE = 150e12  # Operations a second, for turning a count into hours.


class Finding(NamedTuple):
    subject: str
    level: Level
    text: str

    def __str__(self) -> str:
        return f"{self.level:<5} {self.subject:<16} " + self.text.replace("\n", "\n" + " " * 23)


class ClusterChecker(Protocol):
    """The cluster that the run would be submitted to."""

    @property
    def processes(self) -> int: ...

    def check(self) -> None: ...


def diagnose(recipe: Recipe, run: Path, cluster: ClusterChecker | None) -> Iterator[Finding]:
    doctor = _Doctor(recipe, run, cluster)
    checks: dict[str, Callable[[], Verdict]] = {"run folder": doctor.folder}
    for stage, subject in zip(recipe.sources, ("data", "style data"), strict=False):
        checks[subject] = partial(doctor.data, stage)
    if recipe.triplets.source:
        checks["triplets"] = doctor.triplets
    checks["storage"] = doctor.storage
    for role, location in needed_models(recipe, stages_of(recipe)).items():
        checks[f"models.{role}"] = partial(_model, location, partial(locate_model, role))
    checks["method"] = doctor.method
    for name, style in recipe.styles.items():
        if style.lora:
            checks[f"styles.{name}"] = partial(_model, style.lora, hub.locate_file)
        if style.examples:
            checks[f"styles.{name}"] = partial(_examples, name, style.examples)
    if recipe.adapter.init:
        checks["adapter.init"] = partial(_model, recipe.adapter.init, locate_start)
    for name, preset in recipe.presets.items():
        if preset.lora:
            checks[f"presets.{name}"] = partial(_model, preset.lora, hub.locate_file)
    checks["evaluation"] = doctor.evaluation
    checks |= {"GPUs": doctor.gpus, "batch": doctor.batch, "SLURM": doctor.slurm}
    checks |= {"W&B": doctor.wandb, "disk": doctor.disk, "compute": doctor.compute}
    for subject, check in checks.items():
        try:
            yield Finding(subject, *check())
        except Exception as error:
            if explain(error) is None:
                raise
            yield Finding(subject, "FAIL", str(explain(error)))


def _model(location: str, locate: Callable[..., Path]) -> Verdict:
    try:
        locate(location, download=False)
    except UserError:
        if local_path(location):
            raise
        if is_url(location):
            return "warn", f"{location} is not yet here. See `scadapter prefetch`."
        hub.check_on_hub(location)
        return "warn", f"{location} is on the hub, and not yet here. See `scadapter prefetch`."
    return "ok", location


def _examples(name: str, location: str) -> Verdict:
    return "ok", f"{count_examples(name, location)} examples"


@dataclass
class _Doctor:
    recipe: Recipe
    run: Path
    cluster: ClusterChecker | None
    images: dict[str, int] = field(default_factory=dict)  # What each source will yield, if known.
    ready_made: int = 0  # Triplets.

    @property
    def _existing(self) -> Path:
        return next(folder for folder in (self.run, *self.run.parents) if folder.exists())

    @cached_property
    def _finished(self) -> set[str]:
        return {
            s.stage.name for s in stage_statuses(self.recipe, self.run, ()) if s.state == "finished"
        }

    def folder(self) -> Verdict:
        check_folder(self.recipe, self.run)
        refuse_stale(stage_statuses(self.recipe, self.run))
        if not os.access(self._existing, os.W_OK):
            return "FAIL", f"{self._existing} is not writable. Give another --out."
        return "ok", str(self.run)

    def data(self, stage: str) -> Verdict:
        settings = self.recipe.sources[stage]
        if stage in self._finished:
            self.images[stage] = read_counts(self.run, stage)["images"]
            return "ok", f"{self.images[stage]:,} images, already curated"
        if settings.limit:
            self.images[stage] = settings.limit * len(settings.parts)
        counts, found = [], []
        for part in settings.parts:
            source = find_source(part, stage)
            count = source.try_out(part)
            counts.append(settings.limit if count is None else min(count, settings.limit or count))
            size = f"{len(source.files):,} files" if count is None else f"{count:,} images"
            found.append(f"a {source.kind} of {size}")
        if all(counts):
            self.images[stage] = sum(filter(None, counts))
        if counts[0] and counts[0] < settings.held_out + 2:
            few = f"{counts[0]} images are too few for {stage}.held_out={settings.held_out}."
            return "FAIL", few
        return "ok", "; ".join(found)

    def triplets(self) -> Verdict:
        if "triplets" in self._finished:
            self.ready_made = read_counts(self.run, "triplets")["ready_made"]
        else:
            self.ready_made = len(list_triplets(str(self.recipe.triplets.source))[1])
        return "ok", f"{self.ready_made:,} ready-made, so none is rendered"

    def method(self) -> Verdict:
        method, models = find_method(self.recipe.method), self.recipe.models
        try:
            for role in method.models:
                locate_model(role, models.location(role), download=False)
        except UserError:  # The model's own line has said why.
            return "warn", f"{method.title} checks its models once they are here."
        method.check_models(self.recipe)
        return "ok", method.title

    def storage(self) -> Verdict:
        settings = self.recipe.storage
        if not settings.url or not settings.upload:
            return "ok", f"read-only: {settings.url}" if settings.url else "the run's folder"
        probe = f"{settings.url.rstrip('/')}/doctor-{uuid.uuid4().hex}"
        with tempfile.NamedTemporaryFile() as file:
            remote.upload(Path(file.name), probe)
        remote.delete(probe)
        return "ok", f"{settings.url} can be written"

    def evaluation(self) -> Verdict:
        settings = self.recipe.evaluate
        check_protocols(settings)
        if not self.recipe.takes_metrics:
            return "ok", "on held-out images alone"
        absent = catalogue.locate_weights(settings.metrics, download=False)[1]
        if absent:
            return "warn", f"No weights here yet for {', '.join(absent)}. See `scadapter prefetch`."
        return "ok", ", ".join(settings.protocols) or "on the test pairs"

    def gpus(self) -> Verdict:
        if DistributedContext().device.type != "cuda":
            if self.cluster:
                return (
                    "warn",
                    f"none here. The nodes' driver must support CUDA {torch.version.cuda}.",
                )
            is_small = self.recipe.models.backbone.startswith(STANDIN)
            return ("ok", "none needed") if is_small else ("warn", "none here. See --cluster.")
        native = torch.cuda.is_bf16_supported(including_emulation=False)
        if self.recipe.trainer.precision == "bf16" and not native:
            return "FAIL", "These GPUs have no bf16. Set trainer.precision=fp16."
        gpu = torch.cuda.get_device_properties(0)
        return "ok", f"{torch.cuda.device_count()} x {gpu.name}, {gpu.total_memory / 1e9:.0f} GB"

    def batch(self) -> Verdict:
        count = self.cluster.processes if self.cluster else count_devices(self.recipe.trainer)
        plan, total = split_batch(self.recipe, count), self.recipe.adapter.global_batch_size
        return "ok", f"{total} = {count} processes x {plan.passes} passes x {plan.size} samples"

    def slurm(self) -> Verdict:
        if not self.cluster:
            here = shutil.which("sbatch")
            return "ok", "give --cluster to test the jobs" if here else "not here, and not needed"
        self.cluster.check()
        return "ok", "it would accept every job"

    def wandb(self) -> Verdict:
        mode = os.environ.get("WANDB_MODE", self.recipe.wandb.mode)
        if mode in ("offline", "disabled"):
            return "ok", mode
        return ("ok", "logged in") if is_logged_in() else ("warn", "no login: it will log offline")

    @cached_property
    def _unit(self) -> UnitCosts | None:
        try:
            return estimates.measure_models(self.recipe)
        except UserError, OSError:  # The models' own lines have said why.
            return None

    @cached_property
    def _costs(self) -> dict[str, tuple[float, float]] | None:
        """The operations and the disk of each stage that is not finished."""
        if not self._unit or self.images.keys() < self.recipe.sources.keys():
            return None
        if self.recipe.data == "pairs":
            costs = estimates.pair_costs(self.recipe, self._unit, self.images)
        else:
            costs = estimates.stage_costs(
                self.recipe, self._unit, self.images["curate"], ready_made=self.ready_made
            )
        return {stage: cost for stage, cost in costs.items() if stage not in self._finished}

    def disk(self) -> Verdict:
        free = shutil.disk_usage(self._existing).free
        if self._costs is None:
            return (
                "warn",
                f"{free / 1e9:,.0f} GB free. An estimate needs the models and curate.limit.",
            )
        needed = sum(disk for _, disk in self._costs.values())
        text = f"about {needed / 1e9:,.1f} GB needed, and {free / 1e9:,.0f} GB free"
        if needed <= free:
            return "ok", text
        if self.recipe.storage.url:
            return "warn", f"{text}. The training shards, which are most of it, go to storage.url."
        return "FAIL", f"{text}. Give another --out, lower curate.limit, or set storage.url."

    def compute(self) -> Verdict:
        if self._costs is None:
            return "warn", "An estimate needs the models and curate.limit."
        operations = {stage: count for stage, (count, _) in self._costs.items() if count}
        total = sum(operations.values())
        shares = ", ".join(f"{stage} {count / total:.0%}" for stage, count in operations.items())
        hours = total / _ASSUMED_RATE / 3600
        remark = "Only the UNet and the VAE are counted"
        if self._unit and self.recipe.data == "triplets":
            share = estimates.share_of_plain(self.recipe, self._unit, self.images["curate"])
            remark = f"The whole recipe takes {share:.0%} of the plain way's operations"
        return "ok", (
            f"about {total / 1e15:,.2f} PFLOP ({shares or 'nothing is left'}):\n"
            f"{hours:,.1f} GPU-hours if a GPU sustains {_ASSUMED_RATE / 1e12:.0f} TFLOP/s.\n"
            + remark
        )
