"""`metrics.csv`, the record of training, and the same figures in W&B."""

import csv
import math
import time
import zlib
from collections.abc import Sequence

import torch
from torch import Tensor

from scadapter.configs.errors import UserError
from scadapter.data.storage.files import write_csv
from scadapter.pipelines.runtime.context import Context
from scadapter.pipelines.runtime.run_files import (
    GAIN,
    GAIN_ERROR,
    METRICS,
    SHUFFLED,
    TOTAL,
    read_metrics,
    sample_sheet_path,
)

_FIGURES = (
    *("grad_norm", "learning_rate", "samples_per_second", "data_wait", "memory_gb"),
    *("sample_checksum", "step_seconds"),
)


def replay_to_wandb(context: Context, start: int) -> None:
    """Send the rows and sample grids up to step `start` that W&B does not have."""
    for row in read_metrics(context.folder / METRICS):
        if (step := int(row.pop("step"))) <= start:
            context.tracker.log(row, step)
            if (sheet := sample_sheet_path(context.folder, step)).exists():
                context.tracker.image("samples", sheet, step)


class MetricsLogger:
    """Sums stay on the device between rows, so that a step need not wait for the GPU."""

    def __init__(self, context: Context, terms: Sequence[str], start: int) -> None:
        self.context, self.path = context, context.folder / METRICS
        self.terms, self._last_step = terms, start
        losses, validated = ([f"{kind}_{term}" for term in terms] for kind in ("loss", "val"))
        self.columns = ["step", *losses, *_FIGURES, *validated, TOTAL, SHUFFLED, GAIN, GAIN_ERROR]
        self.reset()
        if context.dist.is_main_process:  # Steps after the checkpoint are about to be taken again.
            self._rewrite([row for row in read_metrics(self.path) if row["step"] <= start])

    def reset(self) -> None:
        self._values: dict[str, list[Tensor]] = {name: [] for name in self.columns}
        self._samples = self._checksum = 0
        self._waited, self._began = 0.0, time.perf_counter()

    def add_pass(self, keys: list[str], losses: dict[str, Tensor], waited: float) -> None:
        for term in losses.keys() & self.terms:
            self._values[f"loss_{term}"].append(losses[term])
        self._samples += len(keys)
        self._checksum += sum(zlib.crc32(key.encode()) for key in keys)
        self._waited += waited

    def add_norm(self, norm: Tensor) -> None:
        self._values["grad_norm"].append(norm)

    def check_finite(self, step: int) -> dict[str, float]:
        """The means since the last row, over all ranks. Every rank must call this."""
        means = {}
        dist = self.context.dist
        for name, values in self._values.items():
            if values:
                means[name] = dist.sum([torch.stack(values).mean().item()])[0] / dist.world_size
        for name, value in means.items():
            if not math.isfinite(value):
                raise UserError(
                    f"{name} is not finite by step {step}. The checkpoints before it are kept. "
                    "Set trainer.precision=fp32 or bf16 and run again, or lower "
                    "adapter.learning_rate."
                )
        return means

    def close_row(self, step: int, learning_rate: float) -> dict[str, float]:
        """The figures since the last row, over all ranks. Every rank must call this."""
        dist, row = self.context.dist, self.check_finite(step)
        seconds = time.perf_counter() - self._began
        samples, checksum, waited = dist.sum([self._samples, self._checksum, self._waited])
        return row | {
            "learning_rate": learning_rate,
            "samples_per_second": samples / seconds,
            "step_seconds": seconds * dist.world_size / (step - self._last_step),  # Of all devices.
            "data_wait": waited / dist.world_size / seconds,  # A share of the time.
            "memory_gb": dist.peak_memory(dist.device.type == "cuda") / 1e9,
            "sample_checksum": checksum % 1e9,  # Equal in runs that saw the same samples.
        }

    def write(self, step: int, row: dict[str, float]) -> None:
        if self.context.dist.is_main_process:
            with self.path.open("a", newline="") as file:
                csv.writer(file).writerow(self._cells(row | {"step": step}))
            self.context.tracker.log(row, step)
        self._last_step = step
        self.reset()

    def add_validation(self, step: int, figures: dict[str, float]) -> None:
        """Complete the row of `step`, which is the last one."""
        if figures and self.context.dist.is_main_process:
            *earlier, last = read_metrics(self.path)
            self._rewrite([*earlier, last | figures])
            self.context.tracker.log(figures, step)

    def _rewrite(self, rows: list[dict[str, float]]) -> None:
        write_csv(self.path, [self.columns, *map(self._cells, rows)])

    def _cells(self, row: dict[str, float]) -> list[float | None]:
        """Numbers, not text, to which `write_csv` would add an apostrophe if they were negative."""
        values = (row.get(name) for name in self.columns)
        return [
            int(v) if v is not None and v == int(v) else v and float(f"{v:.7g}") for v in values
        ]
