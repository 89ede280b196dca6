"""What each stage has really taken, over all of its processes and attempts."""

import contextlib
import sys
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from scadapter.data.storage.files import read_json, write_json
from scadapter.pipelines.runtime.distributed import DistributedContext


class StageUsage(NamedTuple):
    seconds: float  # Summed over the processes, without any wait in a queue.
    gpu_seconds: float  # Those of them that used a GPU.
    memory: int  # The most bytes that one held, on its GPU if it had one.


@contextlib.contextmanager
def recording_usage(folder: Path, dist: DistributedContext) -> Iterator[None]:
    def uses_gpu() -> bool:  # Without importing torch, or waking a GPU that is not in use.
        return "torch" in sys.modules and sys.modules["torch"].cuda.is_initialized()

    if uses_gpu():
        sys.modules["torch"].cuda.reset_peak_memory_stats()
    began = time.monotonic()
    try:
        yield
    finally:
        seconds, on_gpu = time.monotonic() - began, uses_gpu()
        usage = StageUsage(seconds, seconds * on_gpu, dist.peak_memory(on_gpu))
        with contextlib.suppress(OSError):  # A full disk has an error of its own.
            write_json(folder / "progress" / f"usage-{uuid.uuid4().hex}.json", usage._asdict())


def read_usage(folder: Path) -> StageUsage | None:
    parts = [StageUsage(**read_json(path)) for path in folder.glob("progress/usage-*.json")]
    if not parts:
        return None
    seconds, gpu_seconds, memory = zip(*parts, strict=True)
    return StageUsage(sum(seconds), sum(gpu_seconds), max(memory))
