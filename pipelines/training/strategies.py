"""One device, DDP or DeepSpeed ZeRO-2, on the ranks' own process group."""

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


def strategy_name(recipe: Recipe, dist: DistributedContext) -> str:
    """DeepSpeed on several nodes. On one, ZeRO has too little to shard to pay for its traffic."""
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
        strategy = Zero2(config=config, parallel_devices=[device] * dist.local_size, **placement)
    # The strategy's own list counts. Lightning would check a larger number against the GPUs that
    # this process sees, which may be only its own.
    return options | {"strategy": strategy, "num_nodes": dist.nodes, "devices": 1}


def _zero_config(recipe: Recipe, plan: BatchPlan) -> dict[str, Any]:
    """ZeRO-2 without a bf16 or fp16 section, which would cast the adapter and its inputs."""
    return {
        "train_micro_batch_size_per_gpu": plan.size,
        "gradient_clipping": recipe.adapter.max_grad_norm,
        "zero_optimization": {
            "stage": 2,
            "reduce_bucket_size": 25_000_000,  # The default would set 2 GB aside.
            "allgather_bucket_size": 25_000_000,
        },
    }


def _prepare_deepspeed(device: torch.device) -> None:
    os.environ.setdefault("DS_ACCELERATOR", device.type)
    deepspeed.utils.logging.logger.setLevel(logging.ERROR)
    if device.type == "cpu":  # It would compile this optional all-reduce: a minute, and g++.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


class Zero2(DeepSpeedStrategy):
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
