"""The processes that run a stage together, as torchrun, srun or our own launcher started them."""

import os
import re
import subprocess
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cached_property
from typing import TYPE_CHECKING, Any

from scadapter.configs.errors import UserError

if TYPE_CHECKING:
    import torch


@dataclass
class Team:
    """A team of one needs no torch, which keeps a finished run quick."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    _control: Any = field(default=None, repr=False)

    @classmethod
    def from_environment(cls) -> "Team":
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
            return cls(rank, size, local_rank, size // nodes)
        return cls()

    @property
    def leads(self) -> bool:
        return self.rank == 0

    @property
    def nodes(self) -> int:
        return self.size // self.local_size

    @property
    def cores(self) -> int:
        """This process's share. srun has bound each task to its own already."""
        bound = "SLURM_CPUS_PER_TASK" in os.environ and "SLURM_STEP_ID" in os.environ
        available = len(os.sched_getaffinity(0))
        if bound:
            return min(available, int(os.environ["SLURM_CPUS_PER_TASK"]))
        return max(1, available // self.local_size)

    @cached_property
    def device(self) -> "torch.device":
        import torch

        if not torch.cuda.is_available():
            return torch.device("cpu")
        device = torch.device("cuda", self.local_rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
        return device

    def connect(self) -> None:
        """Join the process group, which Lightning and DeepSpeed then find and use."""
        import torch.distributed as dist

        if dist.is_initialized():
            return
        backend = "nccl" if self.device.type == "cuda" else "gloo"
        if self.size == 1:
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
            return
        if "MASTER_ADDR" not in os.environ:
            hosts = ["scontrol", "show", "hostnames", os.environ["SLURM_STEP_NODELIST"]]
            os.environ["MASTER_ADDR"] = subprocess.check_output(hosts, text=True).split()[0]
        job = int(os.environ.get("SLURM_JOB_ID", 0))
        os.environ.setdefault("MASTER_PORT", str(15000 + job % 15000))
        dist.init_process_group(backend, rank=self.rank, world_size=self.size)
        # On the CPU, so that agreeing never waits for a GPU; and patient, as stages take days.
        self._control = dist.new_group(backend="gloo", timeout=timedelta(days=14))

    def disconnect(self) -> None:
        if self._control:
            import torch.distributed as dist

            dist.destroy_process_group()
            self._control = None

    def sum(self, values: list[float]) -> list[float]:
        if self.size == 1:
            return values
        import torch

        total = torch.tensor(values, dtype=torch.float64)
        torch.distributed.all_reduce(total, group=self._control)
        return total.tolist()

    def any(self, flag: bool) -> bool:
        return self.sum([float(flag)])[0] > 0

    def barrier(self) -> None:
        self.sum([0.0])

    def broadcast(self, value: Any) -> Any:
        """The leader's `value`."""
        if self.size == 1:
            return value
        import torch.distributed as dist

        box = [value]
        dist.broadcast_object_list(box, 0, group=self._control)
        return box[0]
