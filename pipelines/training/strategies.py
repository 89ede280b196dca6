"""One device, DDP or DeepSpeed ZeRO, on the ranks' own process group."""

import logging
import os
from typing import Any

import torch
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy
from torch import Tensor
lazy import deepspeed

from scadapter.configs.recipe import Recipe
from scadapter.pipelines.runtime.distributed import DistributedContext
from scadapter.pipelines.training.batch_plan import BatchPlan

_BUCKET = 6_250_000  # Numbers: 25 MB, as in DDP.


def strategy_name(recipe: Recipe, dist: DistributedContext) -> str:
    """DeepSpeed on several nodes. On one, ZeRO has too little to shard to be worth its start."""
    name = recipe.trainer.strategy
    if name == "deepspeed" or (name == "auto" and dist.nodes > 1):
        return "deepspeed"
    return "ddp" if dist.world_size > 1 else "single"


def trainer_options(recipe: Recipe, dist: DistributedContext, plan: BatchPlan) -> dict[str, Any]:
    name = strategy_name(recipe, dist)
    options: dict[str, Any] = {"accumulate_grad_batches": plan.passes}
    if name == "single":
        return options
    dist.connect()
    placement: dict[str, Any] = {"cluster_environment": _LaunchedEnvironment(dist)}
    if name == "ddp":
        strategy = DDPStrategy(parallel_devices=[dist.device] * dist.local_size, **placement)
    else:
        # The engine reads a device's index, even a CPU's.
        device = torch.device(dist.device.type, dist.device.index or 0)
        _prepare_deepspeed(device)
        config = _zero_config(recipe, plan)
        strategy = ZeroStrategy(
            config=config, parallel_devices=[device] * dist.local_size, **placement
        )
    # The strategy's own list counts. Lightning would check a larger number against the GPUs that
    # this process sees, which may be only its own.
    return options | {"strategy": strategy, "num_nodes": dist.nodes, "devices": 1}


def _zero_config(recipe: Recipe, plan: BatchPlan) -> dict[str, Any]:
    """ZeRO-1, since ZeRO-2 would send the gradients after every accumulated pass.

    It has no bf16 or fp16 section, which would cast the adapter and its inputs.
    """
    return {
        "train_micro_batch_size_per_gpu": plan.size,
        "gradient_clipping": recipe.adapter.max_grad_norm,
        "zero_optimization": {
            "stage": 1,
            "overlap_comm": True,  # A bucket is sent as soon as the backward pass has filled it.
            "use_multi_rank_bucket_allreduce": False,  # A gradient goes only to its owner.
            "reduce_bucket_size": _BUCKET,
            "allgather_bucket_size": _BUCKET,
        },
    }


def _prepare_deepspeed(device: torch.device) -> None:
    os.environ.setdefault("DS_ACCELERATOR", device.type)
    deepspeed.utils.logging.logger.setLevel(logging.ERROR)
    if device.type == "cpu":  # It would compile this optional all-reduce: a minute, and g++.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        deepspeed.comm.reduce = _reduce_on_cpus


def _reduce_on_cpus(tensor: Tensor, owner: int, group: Any) -> None:
    """Each other rank sends its `tensor` once, as under NCCL. Gloo's own `reduce` sends more."""
    is_owner, size = torch.distributed.get_rank() == owner, torch.distributed.get_world_size(group)
    parts = [torch.empty_like(tensor) for _ in range(size)] if is_owner else None
    torch.distributed.gather(tensor, parts, owner, group)
    if parts:
        torch.sum(torch.stack(parts), 0, out=tensor)


class ZeroStrategy(DeepSpeedStrategy):
    """Lightning's strategy without its insistence on CUDA devices numbered from 0."""

    def setup_environment(self) -> None:
        DDPStrategy.setup_environment(self)

    def setup_distributed(self) -> None:
        self.set_world_ranks()
        self._init_deepspeed_distributed()

    def backward(self, closure_loss: Tensor, optimizer: Any, *args: Any, **kwargs: Any) -> Tensor:
        # Lightning has divided the loss by the number of passes. The engine would do so again,
        # which Adam hides, but which moves the clipping threshold.
        return super().backward(closure_loss, optimizer, *args, scale_wrt_gas=False, **kwargs)


class _LaunchedEnvironment(LightningEnvironment):
    def __init__(self, dist: DistributedContext) -> None:
        super().__init__()
        self.dist = dist

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def local_rank(self) -> int:
        return self.dist.local_rank

    def node_rank(self) -> int:
        return self.dist.rank // self.dist.local_size
