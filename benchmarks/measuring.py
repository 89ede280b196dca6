"""Time and peak memory of a piece of work, and the table's rows."""

import contextlib
import gc
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from scadapter.models.precision import choose_dtype
from scadapter.pipelines.running.team import Team

DEVICE = Team().device
DTYPE = choose_dtype("auto", DEVICE)
ON_GPU = DEVICE.type == "cuda"


@dataclass
class Usage:
    seconds: float = 0.0  # For each item.
    gigabytes: float = 0.0


@dataclass
class Row:
    work: str
    baseline: str
    ours: Usage
    theirs: Usage
    operations: float  # Ours, for each item, as `doctor` counts them.
    target: float

    @property
    def ratio(self) -> float:
        return self.theirs.seconds / self.ours.seconds


def now() -> float:
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


@contextlib.contextmanager
def measured(items: int = 1) -> Iterator[Usage]:
    """The peak includes the models that are loaded."""
    gc.collect()
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
    else:
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak of resident memory.
    usage, began = Usage(), now()
    yield usage
    usage.seconds = (now() - began) / items
    resident = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    usage.gigabytes = (torch.cuda.max_memory_allocated() if ON_GPU else 1024 * int(resident)) / 1e9


def timed(work: Callable[[], object], items: int = 1) -> Usage:
    """A GPU first runs it once, to choose kernels and compile. On a CPU that would take minutes."""
    if ON_GPU:
        work()
    with measured(items) as usage:
        work()
    return usage


def matrix_peak() -> float:
    """Operations a second in the best of several large products, at the precision in use."""
    side = 8192 if ON_GPU else 2048
    matrix = torch.randn(side, side, device=DEVICE, dtype=DTYPE)
    times = []
    for _ in range(12):
        began = now()
        matrix @ matrix
        times.append(now() - began)
    return 2 * side**3 / min(times)
