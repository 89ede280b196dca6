"""What a run has yet to download, store, compute and hold in memory."""

import shutil
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Protocol

from scadapter.configs.errors import UserError
from scadapter.configs.locations import STANDIN, local_path
from scadapter.configs.recipe import Recipe
from scadapter.models.diffusion.costs import UnitCosts
from scadapter.models.loading.architectures import find_known
from scadapter.models.loading.weight_files import locate_model
from scadapter.pipelines.commands.findings import Outcome
from scadapter.pipelines.runner.inputs import needed_models
from scadapter.pipelines.runner.launch import count_devices
from scadapter.pipelines.runner.planning import stages_of
from scadapter.pipelines.runner.staleness import stage_statuses
from scadapter.pipelines.runtime.distributed import DistributedContext
from scadapter.pipelines.runtime.run_files import MANIFEST, read_counts
from scadapter.pipelines.training.batch_plan import split_batch
lazy from scadapter.models.diffusion.precision import choose_precision
lazy from scadapter.pipelines.estimates import memory, operations

_ORIGINAL_BYTES = 2.3e6  # Of a remote image: PD12M's mean.
_UNITS = {3: "GFLOP", 4: "TFLOP", 5: "PFLOP", 6: "EFLOP"}  # By their power of 1000.
_UNKNOWN = "An estimate needs curate.limit, and the config files of the models."


class ClusterChecker(Protocol):
    """The cluster that the run would be submitted to."""

    @property
    def processes(self) -> int: ...

    def check(self) -> None: ...


@dataclass
class Forecast:
    recipe: Recipe
    run: Path
    cluster: ClusterChecker | None = None
    stages: Collection[str] | None = None  # In place of all.
    ready_made: int = 0  # Triplets.

    @cached_property
    def images(self) -> dict[str, int]:
        """What each source has yielded, or will at most. A look at the source may lower it."""
        sources = self.recipe.sources.items()
        limits = {stage: one.limit * len(one.parts) for stage, one in sources if one.limit}
        done = self._finished & self.recipe.sources.keys()
        done = {stage for stage in done if (self.run / stage / MANIFEST).exists()}
        return limits | {stage: read_counts(self.run, stage)["images"] for stage in done}

    @property
    def processes(self) -> int:
        return self.cluster.processes if self.cluster else count_devices(self.recipe.trainer)

    @property
    def _existing(self) -> Path:
        return next(folder for folder in (self.run, *self.run.parents) if folder.exists())

    @cached_property
    def _finished(self) -> set[str]:
        """With those whose files are gone, and which no stage needs."""
        return {s.stage.name for s in stage_statuses(self.recipe, self.run, ()) if s.is_done}

    @cached_property
    def _unit(self) -> UnitCosts | None:
        try:
            return operations.measure_models(self.recipe)
        except UserError:  # The models' own lines have said why.
            return None

    @cached_property
    def _costs(self) -> dict[str, tuple[float, float]] | None:
        """The operations and the disk of each stage that is not finished."""
        if not self._unit or self.images.keys() < self.recipe.sources.keys():
            return None
        costs = operations.recipe_costs(self.recipe, self._unit, self.images, self.ready_made)
        left = set(self.stages or costs) - self._finished
        return {stage: cost for stage, cost in costs.items() if stage in left}

    def download(self) -> Outcome:
        known, unknown = 0.0, []
        for role, location in needed_models(self.recipe, stages_of(self.recipe)).items():
            try:
                locate_model(role, location, download=False)
            except UserError:
                model = find_known(location)
                known += model.gigabytes if model else 0
                unknown += [f"models.{role}"] * (not model and not local_path(location))
        parts = [f"about {known:,.1f} GB of models" + "".join(f", and {one}" for one in unknown)]
        for stage, source in self.recipe.sources.items():
            remote = [part for part in source.parts if not local_path(part.location)]
            if not remote or stage in self._finished:
                continue
            if stage not in self.images:
                parts.append(f"all of {stage}.source, which has no limit")
                continue
            count = self.images[stage] * len(remote) // len(source.parts)
            parts.append(
                f"about {count * _ORIGINAL_BYTES / 1e9:,.1f} GB for {count:,} images of "
                f"{stage}.source, at PD12M's {_ORIGINAL_BYTES / 1e6} MB each"
            )
        return "ok", ";\n".join(parts)

    def disk(self) -> Outcome:
        free = shutil.disk_usage(self._existing).free
        if self._costs is None:
            return "warn", f"{free / 1e9:,.0f} GB free. {_UNKNOWN}"
        needed = sum(disk for _, disk in self._costs.values())
        text = f"about {needed / 1e9:,.1f} GB needed, and {free / 1e9:,.0f} GB free"
        if needed <= free:
            return "ok", text
        if self.recipe.storage.url:
            return "warn", f"{text}. The training shards, which are most of it, go to storage.url."
        return "FAIL", f"{text}. Give another --out, lower curate.limit, or set storage.url."

    def compute(self) -> Outcome:
        if self._costs is None:
            return "warn", _UNKNOWN
        counts = {stage: count for stage, (count, _) in self._costs.items() if count}
        total, rate = sum(counts.values()), operations.ASSUMED_RATE
        shares = ", ".join(f"{stage} {count / total:.0%}" for stage, count in counts.items())
        power = max((one for one in _UNITS if total >= 1000**one), default=min(_UNITS))
        remark = "Only the UNet and the VAE are counted"
        if self._unit and self.recipe.data == "triplets":
            share = operations.share_of_plain(self.recipe, self._unit, self.images["curate"])
            remark = f"The whole recipe takes {share:.0%} of the plain way's operations"
        return "ok", (
            f"about {total / 1000**power:.3g} {_UNITS[power]} ({shares or 'nothing is left'}):\n"
            f"{total / rate / 3600:,.1f} GPU-hours if a GPU sustains {rate / 1e12:.0f} TFLOP/s.\n"
            + remark
        )

    def memory(self) -> Outcome:
        """A real backbone is taken to be for a recent GPU, even if there is none here."""
        recipe, device = self.recipe, DistributedContext().device
        precision = choose_precision(recipe.trainer.precision, device)
        is_for_elsewhere = device.type == "cpu" and not recipe.models.backbone.startswith(STANDIN)
        if is_for_elsewhere and recipe.trainer.precision == "auto":
            precision = "bf16"
        if not self._unit:
            return "warn", "An estimate needs the config files of the models."
        capacity = memory.capacity_of(recipe, device)
        recipe = memory.with_trainer(recipe, precision=precision)
        try:
            split_batch(recipe, self.processes)
        except UserError:
            return "warn", "An estimate needs a batch that the devices can share."
        fitted = memory.fit_to_memory(recipe, self.processes, capacity)
        if not (peaks := memory.estimate_memory(fitted)):
            return (
                "warn",
                f"method={recipe.method} has no rehearsal, so its batch stays as it is set.",
            )
        settings = fitted.trainer
        word = "with" if settings.gradient_checkpointing else "without"
        text = (
            f"about {max(peaks) / 1e9:.1f} GB at the peak, for {settings.batch_size} samples at a "
            f"time in {precision}, {word} checkpointing.\n"
        )
        if capacity:
            return "ok", f"{text}That is chosen to fit {capacity / 1e9:.0f} GB."
        return "ok", (
            f"{text}On a card of under {memory.capacity_for(max(peaks)) / 1e9:.0f} GB it takes "
            "less by itself. Give trainer.memory_gb to see how."
        )
