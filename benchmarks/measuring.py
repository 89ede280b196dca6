"""Time and peak memory of a piece of work, and the table's rows."""

import contextlib
import gc
import multiprocessing
import re
import signal
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch

from scadapter.models.diffusion.precision import choose_dtype
from scadapter.pipelines.runtime.distributed import DistributedContext

DEVICE = DistributedContext().device
DTYPE = choose_dtype("auto", DEVICE)
ON_GPU = DEVICE.type == "cuda"
_PROBE = torch.ones(1280, 1280)
_peak = 0.0


@dataclass
class Usage:
    seconds: float = 0.0  # For each item.
    gigabytes: float = 0.0
    correction: float = 1.0  # Of the clock's seconds, for how fast the cores were meanwhile.
    runs: tuple[float, ...] = ()  # If there were several, `seconds` is their median.

    @classmethod
    def of_runs(cls, usages: Sequence[Usage]) -> Usage:
        runs = tuple(one.seconds for one in usages)
        return cls(statistics.median(runs), max(one.gigabytes for one in usages), runs=runs)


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

    @property
    def spread(self) -> tuple[float, float]:
        """The lowest and the highest ratio between any run of ours and any of the baseline's."""
        ours, theirs = (one.runs or (one.seconds,) for one in (self.ours, self.theirs))
        return min(theirs) / max(ours), max(theirs) / min(ours)


def now() -> float:
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


@contextlib.contextmanager
def measured(items: int = 1) -> Iterator[Usage]:
    """The peak includes the models that are loaded, and on a CPU their mapped files."""
    gc.collect()
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
    else:
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak of resident memory.
    usage = Usage()
    with _probing() as probes:
        began = now()
        yield usage
        elapsed = now() - began
    if probes:
        usage.correction = (1 - sum(probes) / elapsed) * _usual_probe() / statistics.mean(probes)
    usage.seconds = elapsed * usage.correction / items
    resident = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    usage.gigabytes = (torch.cuda.max_memory_allocated() if ON_GPU else 1024 * int(resident)) / 1e9


@contextlib.contextmanager
def _probing() -> Iterator[list[float]]:
    """The times of one fixed product, taken twice a second between the work's own operations.

    Shared cores may change their speed between a job and its baseline, which are minutes apart.
    """
    probes: list[float] = []
    earlier = signal.signal(signal.SIGALRM, lambda *_: probes.append(_product_seconds(_PROBE)))
    if not ON_GPU:
        signal.setitimer(signal.ITIMER_REAL, 0.5, 0.5)
    try:
        yield probes
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, earlier)


def _product_seconds(matrix: torch.Tensor) -> float:
    began = now()
    matrix @ matrix
    return now() - began


def _usual_probe() -> float:
    """What the probe would take at the peak."""
    return 2 * len(_PROBE) ** 3 / matrix_peak()


def timed(work: Callable[[], object], items: int = 1, runs: int = 1) -> Usage:
    """A GPU first runs it once, to choose kernels and compile. On a CPU that would take minutes."""
    if ON_GPU:
        work()
    usages = []
    for _ in range(runs):
        with measured(items) as usage:
            work()
        usages.append(usage)
    return Usage.of_runs(usages)


def in_new_process[Result](job: Callable[..., Result], *arguments: object) -> Result:
    """So that its memory holds nothing of an earlier job's. A stopped run has shown its results."""
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, _set_peak, (matrix_peak(),)) as pool:
        result = pool.submit(job, *arguments).result()
    print(f"{job.__name__}: {result}", file=sys.stderr, flush=True)
    return result


def matrix_peak() -> float:
    """Operations a second in the best of several large products. One figure serves all jobs."""
    if not _peak:
        side = 8192 if ON_GPU else 2048
        matrix = torch.randn(side, side, device=DEVICE, dtype=DTYPE)
        _set_peak(2 * side**3 / min(_product_seconds(matrix) for _ in range(12)))
    return _peak


def _set_peak(peak: float) -> None:
    global _peak
    _peak = peak
