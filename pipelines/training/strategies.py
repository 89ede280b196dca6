"""One device, DDP or DeepSpeed ZeRO-2, on the team's process group."""

import logging
import os
from typing import Any

import torch
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy
from torch import Tensor
lazy import deepspeed

from scadapter.configs.recipe import Recipe
from scadapter.pipelines.running.team import Team
from scadapter.pipelines.training.layout import Layout


def strategy_name(recipe: Recipe, team: Team) -> str:
    """On one node ZeRO has too little to shard to pay for its all-gather."""
    name = recipe.trainer.strategy
    if name == "deepspeed" or (name == "auto" and team.nodes > 1):
        return "deepspeed"
    return "ddp" if team.size > 1 else "single"


def trainer_options(recipe: Recipe, team: Team, layout: Layout) -> dict[str, Any]:
    name = strategy_name(recipe, team)
    options: dict[str, Any] = {"accumulate_grad_batches": layout.passes}
    if name == "single":
        return options
    team.connect()
    place: dict[str, Any] = {"cluster_environment": _TeamEnvironment(team)}
    if name == "ddp":
        strategy = DDPStrategy(parallel_devices=[team.device] * team.local_size, **place)
    else:
        # The engine reads a device's index, even a CPU's.
        device = torch.device(team.device.type, team.device.index or 0)
        _prepare_deepspeed(device)
        config = _zero_config(recipe, layout)
        strategy = Zero2(config=config, parallel_devices=[device] * team.local_size, **place)
    # The strategy's own list counts. Lightning would check a larger number against the GPUs that
    # this process sees, which may be only its own.
    return options | {"strategy": strategy, "num_nodes": team.nodes, "devices": 1}


def _zero_config(recipe: Recipe, layout: Layout) -> dict[str, Any]:
    """No bf16 or fp16 section: either would cast the adapter and its inputs, S among them."""
    return {
        "train_micro_batch_size_per_gpu": layout.size,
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


class _TeamEnvironment(LightningEnvironment):
    def __init__(self, team: Team) -> None:
        super().__init__()
        self.team = team

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def local_rank(self) -> int:
        return self.team.local_rank

    def node_rank(self) -> int:
        return self.team.rank // self.team.local_size
