"""`scadapter doctor`: find now what would fail hours later."""

import os
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

lazy import torch

from scadapter.configs.errors import UserError
from scadapter.configs.locations import STANDIN, is_url, local_path
from scadapter.configs.recipe import Recipe
from scadapter.configs.registry import find_method
from scadapter.data.sources.source import find_source
from scadapter.data.sources.triplets import list_triplets
from scadapter.data.storage import remote
from scadapter.models.loading import hub
from scadapter.models.loading.export import locate_start
from scadapter.models.loading.weight_files import locate_model
from scadapter.models.metrics import catalogue
from scadapter.pipelines.commands.findings import Finding, Outcome, examine
from scadapter.pipelines.commands.forecast import ClusterChecker, Forecast
from scadapter.pipelines.evaluation.inputs import check_protocols, unused_metrics
from scadapter.pipelines.runner.folder import check_folder
from scadapter.pipelines.runner.inputs import count_examples, needed_models
from scadapter.pipelines.runner.planning import stages_of
from scadapter.pipelines.runner.staleness import refuse_stale, stage_statuses
from scadapter.pipelines.runtime.distributed import DistributedContext
from scadapter.pipelines.runtime.run_files import read_counts
from scadapter.pipelines.runtime.tracking import is_logged_in
from scadapter.pipelines.training.batch_plan import split_batch


def diagnose(recipe: Recipe, run: Path, cluster: ClusterChecker | None) -> Iterator[Finding]:
    doctor = Doctor(recipe, run, cluster)
    checks: dict[str, Callable[[], Outcome]] = {"run folder": doctor.folder}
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
    checks |= {"W&B": doctor.wandb, "download": doctor.download, "disk": doctor.disk}
    checks |= {"compute": doctor.compute, "memory": doctor.memory}
    return (examine(subject, check) for subject, check in checks.items())


def _model(location: str, locate: Callable[..., Path]) -> Outcome:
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


def _examples(name: str, location: str) -> Outcome:
    return "ok", f"{count_examples(name, location)} examples"


class Doctor(Forecast):
    """Each check is a method. Those of the data count the images, which the forecast then uses."""

    def folder(self) -> Outcome:
        check_folder(self.recipe, self.run)
        refuse_stale(stage_statuses(self.recipe, self.run))
        if not os.access(self._existing, os.W_OK):
            return "FAIL", f"{self._existing} is not writable. Give another --out."
        return "ok", str(self.run)

    def data(self, stage: str) -> Outcome:
        settings = self.recipe.sources[stage]
        if stage in self._finished:
            return "ok", f"{self.images[stage]:,} images, already curated"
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

    def triplets(self) -> Outcome:
        if "triplets" in self._finished:
            self.ready_made = read_counts(self.run, "triplets")["ready_made"]
        else:
            self.ready_made = len(list_triplets(str(self.recipe.triplets.source))[1])
        return "ok", f"{self.ready_made:,} ready-made, so none is rendered"

    def method(self) -> Outcome:
        method, models = find_method(self.recipe.method), self.recipe.models
        try:
            for role in method.models:
                locate_model(role, models.location(role), download=False)
        except UserError:  # The model's own line has said why.
            return "warn", f"{method.title} checks its models once they are here."
        method.check_models(self.recipe)
        return "ok", method.title

    def storage(self) -> Outcome:
        settings = self.recipe.storage
        if not settings.url or not settings.upload:
            return "ok", f"read-only: {settings.url}" if settings.url else "the run's folder"
        probe = f"{settings.url.rstrip('/')}/doctor-{uuid.uuid4().hex}"
        with tempfile.NamedTemporaryFile() as file:
            remote.upload(Path(file.name), probe)
        remote.delete(probe)
        return "ok", f"{settings.url} can be written"

    def evaluation(self) -> Outcome:
        settings = self.recipe.evaluate
        check_protocols(settings)
        if not self.recipe.takes_metrics:
            remark = unused_metrics(self.recipe)
            return ("warn", remark) if remark else ("ok", "on held-out images alone")
        absent = catalogue.locate_weights(settings.metrics, download=False)[1]
        if absent:
            return "warn", f"No weights here yet for {', '.join(absent)}. See `scadapter prefetch`."
        return "ok", ", ".join(settings.protocols) or "on the test pairs"

    def gpus(self) -> Outcome:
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

    def batch(self) -> Outcome:
        count = self.processes
        plan, total = split_batch(self.recipe, count), self.recipe.adapter.global_batch_size
        return "ok", f"{total} = {count} processes x {plan.passes} passes x {plan.size} samples"

    def slurm(self) -> Outcome:
        if not self.cluster:
            here = shutil.which("sbatch")
            return "ok", "give --cluster to test the jobs" if here else "not here, and not needed"
        self.cluster.check()
        return "ok", "it would accept every job"

    def wandb(self) -> Outcome:
        mode = os.environ.get("WANDB_MODE", self.recipe.wandb.mode)
        if mode in ("offline", "disabled"):
            return "ok", mode
        return ("ok", "logged in") if is_logged_in() else ("warn", "no login: it will log offline")
