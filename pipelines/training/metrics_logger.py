"""`metrics.csv`, the record of training, and the same figures in W&B."""

import csv
import math
import resource
import time
import zlib
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from scadapter.configs.errors import UserError
from scadapter.data.storage.files import write_csv
from scadapter.pipelines.runtime.context import Context

_FIGURES = (
    *("grad_norm", "learning_rate", "samples_per_second", "data_wait", "memory_gb"),
    "sample_checksum",
)


def read_metrics(path: Path) -> list[dict[str, float]]:
    """Each row's filled cells. A last line that a kill cut short is left out."""
    whole_lines = path.read_text().rpartition("\n")[0].splitlines()
    rows = csv.DictReader(whole_lines)
    return [{name: float(cell) for name, cell in row.items() if cell} for row in rows]


class MetricsLogger:
    """Sums stay on the device between rows, so that a step need not wait for the GPU."""

    def __init__(self, context: Context, terms: Sequence[str], start: int) -> None:
        self.context, self.path = context, context.folder / "metrics.csv"
        self.terms = terms
        losses, validated = ([f"{kind}_{term}" for term in terms] for kind in ("loss", "val"))
        self.columns = ["step", *losses, *_FIGURES, *validated]
        self.reset()
        if context.dist.is_main_process:  # Steps after the checkpoint are about to be taken again.
            rows = read_metrics(self.path) if self.path.exists() else []
            rows = [row for row in rows if row["step"] <= start]
            self._rewrite(rows)
            # A signal to the whole job kills W&B's service too, with the rows that it still held.
            for row in rows:
                if (step := int(row.pop("step"))) > context.tracker.delivered:
                    context.tracker.log(row, step)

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
            "data_wait": waited / dist.world_size / seconds,  # A share of the time.
            "memory_gb": _peak_memory(dist.device) / 1e9,
            "sample_checksum": checksum % 1e9,  # Equal in runs that saw the same samples.
        }

    def write(self, step: int, row: dict[str, float]) -> None:
        if self.context.dist.is_main_process:
            with self.path.open("a", newline="") as file:
                csv.writer(file).writerow(self._cells(row | {"step": step}))
            self.context.tracker.log(row, step)
        self.reset()

    def add_validation(self, step: int, losses: dict[str, float]) -> None:
        """Complete the row of `step`, which is the last one."""
        if losses and self.context.dist.is_main_process:
            figures = {f"val_{term}": value for term, value in losses.items()}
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


def _peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
