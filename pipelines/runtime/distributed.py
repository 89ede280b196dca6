"""The processes that run a stage together, as torchrun, srun or our own launcher started them."""

import os
import re
import resource
import shutil
import subprocess
import warnings
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cached_property
from typing import Any

lazy import torch
lazy import torch.distributed as torch_dist

from scadapter.configs.errors import UserError

_HOUR = timedelta(hours=1)


@dataclass
class DistributedContext:
    """This process's rank among all. A single one needs no torch, so a finished run is quick."""

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_size: int = 1
    from_srun: bool = False
    # Both on the CPU, so that agreeing never waits for a GPU.
    _patient: Any = field(default=None, repr=False)  # Between stages, which take days.
    _prompt: Any = field(default=None, repr=False)  # Within training, where silence is a fault.

    @classmethod
    def from_environment(cls) -> DistributedContext:
        env = os.environ
        if int(env.get("WORLD_SIZE", 1)) > 1 and "LOCAL_RANK" in env:
            rank, size, local_rank = (int(env[n]) for n in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))
            return cls(rank, size, local_rank, int(env.get("LOCAL_WORLD_SIZE", 1)))
        # Only srun sets the STEP variables. A batch script has SLURM_NTASKS, but is one process.
        if int(env.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
            rank, size, local_rank, nodes = (
                int(env[f"SLURM_{name}"])
                for name in ("PROCID", "STEP_NUM_TASKS", "LOCALID", "STEP_NUM_NODES")
            )
            if not re.fullmatch(r"\d+(\(x\d+\))?", env["SLURM_STEP_TASKS_PER_NODE"]):
                raise UserError("Every node must run as many tasks. Set --ntasks-per-node.")
            return cls(rank, size, local_rank, size // nodes, from_srun=True)
        return cls()

    @property
    def is_main_process(self) -> bool:
        return self.rank == 0

    @property
    def nodes(self) -> int:
        return self.world_size // self.local_size

    @property
    def cores(self) -> int:
        """The cores that this process may use. Only srun gives each process cores of its own."""
        available = len(os.sched_getaffinity(0))
        granted = min(available, int(os.environ.get("SLURM_CPUS_PER_TASK", available)))
        return granted if self.from_srun else max(1, granted // self.local_size)

    @cached_property
    def device(self) -> torch.device:
        if not torch.cuda.is_available():
            if torch.cuda.device_count() or os.environ.get("SLURM_STEP_GPUS"):
                raise UserError(
                    f"There are GPUs here, but torch (built for CUDA {torch.version.cuda}) cannot "
                    "use them. Update the driver, or install a build of torch that suits it."
                )
            return torch.device("cpu")
        device = torch.device("cuda", self.local_rank % torch.cuda.device_count())
        _try_kernel(device)
        return device

    def peak_memory(self, on_gpu: bool) -> int:
        """The most bytes that this process has held on its GPU, or else in main memory."""
        if on_gpu:
            return torch.cuda.max_memory_allocated(self.device)
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

    def connect(self, timeout: timedelta = _HOUR) -> None:
        """Join the process group, which Lightning and DeepSpeed then find and use."""
        if torch_dist.is_initialized():
            return
        backend = "nccl" if self.device.type == "cuda" else "gloo"
        if self.world_size == 1:
            torch_dist.init_process_group(
                backend, store=torch_dist.HashStore(), rank=0, world_size=1
            )
            return
        if "MASTER_ADDR" not in os.environ:
            if not shutil.which("scontrol"):
                raise UserError(
                    "There is no scontrol here. Set MASTER_ADDR to the job's first node."
                )
            hosts = ["scontrol", "show", "hostnames", os.environ["SLURM_STEP_NODELIST"]]
            os.environ["MASTER_ADDR"] = subprocess.check_output(hosts, text=True).split()[0]
        job = int(os.environ.get("SLURM_JOB_ID", 0))
        os.environ.setdefault("MASTER_PORT", str(15000 + job % 15000))
        try:
            torch_dist.init_process_group(
                backend, timeout=timeout, rank=self.rank, world_size=self.world_size
            )
            self._patient = torch_dist.new_group(backend="gloo", timeout=timedelta(days=14))
            self._prompt = torch_dist.new_group(backend="gloo", timeout=_HOUR)
        except RuntimeError as error:
            raise UserError(
                f"The processes cannot reach each other: {str(error).splitlines()[0]}\nSet "
                "GLOO_SOCKET_IFNAME to the network interface that joins the nodes."
            ) from None

    def disconnect(self) -> None:
        if self._patient:
            torch_dist.destroy_process_group()
            self._patient = self._prompt = None

    def sum(self, values: list[float]) -> list[float]:
        if self.world_size == 1:
            return values
        total = torch.tensor(values, dtype=torch.float64)
        torch.distributed.all_reduce(total, group=self._prompt)
        return total.tolist()

    def any(self, flag: bool) -> bool:
        return self.sum([float(flag)])[0] > 0

    def barrier(self) -> None:
        """Wait for every process, for as long as it takes."""
        self.gather(None, patient=True)

    def broadcast(self, value: Any) -> Any:
        """The main process's `value`."""
        return self.gather(value, patient=True)[0]

    def gather(self, value: Any, patient: bool = False) -> list[Any]:
        """Every process's `value`, by rank."""
        values = [value] * self.world_size
        if self.world_size > 1:
            torch_dist.all_gather_object(values, value, self._patient if patient else self._prompt)
        return values


def _try_kernel(device: torch.device) -> None:
    """A build of torch may lack kernels for a GPU. Only its warning names one that has them."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            torch.cuda.set_device(device)
            torch.ones(1, device=device).add_(1).item()
        except RuntimeError as error:
            advice = "\n".join(str(warning.message).strip() for warning in caught)
            raise UserError(
                f"torch cannot compute on this GPU: {str(error).splitlines()[0]}\n"
                + (advice or "Install a build of torch that suits it.")
            ) from None
