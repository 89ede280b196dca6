"""Start one process for each device of this machine."""

import ctypes
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence

lazy import torch

from scadapter.configs.errors import UserError
from scadapter.configs.operations import TrainerConfig
from scadapter.pipelines.runtime import stopping

_PR_SET_PDEATHSIG = 1  # From linux/prctl.h.


def count_devices(settings: TrainerConfig) -> int:
    gpus = torch.cuda.device_count()
    if (settings.nodes or 1) > 1:
        raise UserError(
            f"trainer.nodes={settings.nodes} needs a launcher. Use `scadapter submit`, srun or "
            "torchrun."
        )
    if gpus and (settings.devices or 0) > gpus:
        raise UserError(f"trainer.devices={settings.devices}, but this machine has {gpus} GPUs.")
    return settings.devices or gpus or 1


def launch(arguments: Sequence[str], count: int) -> int:
    """Run `scadapter ARGUMENTS` as `count` ranks, and return the first exit code that is not 0.

    torchrun would give the ranks 30 seconds to save on a signal, and bury a short error message
    in its own traceback.
    """
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    defaults = {
        "OMP_NUM_THREADS": str(max(1, len(os.sched_getaffinity(0)) // count)),
        "GLOO_SOCKET_IFNAME": "lo",
    }
    shared = {"WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count, "MASTER_PORT": port}
    environment = defaults | dict(os.environ) | {key: str(value) for key, value in shared.items()}
    libc = ctypes.CDLL(None)
    ranks = [
        subprocess.Popen(
            [sys.executable, "-P", "-m", "scadapter", *arguments],
            env=environment | {"MASTER_ADDR": "127.0.0.1", "RANK": rank, "LOCAL_RANK": rank},
            # If we are killed, the ranks save and stop.
            preexec_fn=lambda: libc.prctl(_PR_SET_PDEATHSIG, signal.SIGTERM),
        )
        for rank in map(str, range(count))
    ]
    try:
        return _watch(ranks)
    finally:
        for process in ranks:
            process.kill()
            process.wait()


def _watch(ranks: list[subprocess.Popen[bytes]]) -> int:
    told = False
    while True:
        codes = [process.poll() for process in ranks]
        failures = [code for code in codes if code not in (None, 0, stopping.EXIT_CODE)]
        if failures:
            return abs(failures[0])
        if None not in codes:
            return max(code or 0 for code in codes)
        if stopping.requested() and not told:
            told = True
            for process in ranks:
                process.send_signal(signal.SIGTERM)
        time.sleep(0.1)
