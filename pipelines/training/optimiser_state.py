"""AdamW's state by parameter name, whether it is whole or sharded by ZeRO."""

from typing import Any

import torch
from torch import Tensor
lazy from deepspeed.utils import safe_get_full_optimizer_state, safe_set_full_optimizer_state

from scadapter.pipelines.training.module import MethodModule

MOMENTS = ("exp_avg", "exp_avg_sq")


def zero_optimiser(module: MethodModule) -> Any:
    """ZeRO's wrapper around the module's optimiser, or None."""
    (optimiser,) = module.trainer.optimizers
    return None if optimiser is module.optimiser else optimiser


def allocate(module: MethodModule, updates: int) -> None:
    """Create the state now, which AdamW would do at its first update, so that it can be filled."""
    (group,) = module.optimiser.param_groups  # Under ZeRO, this rank's flat partition.
    for weight in group["params"]:
        count = torch.tensor(float(updates), device=weight.device if group["fused"] else "cpu")
        moments = {moment: torch.zeros_like(weight) for moment in MOMENTS}
        module.optimiser.state[weight] = {"step": count, **moments}
    if zero := zero_optimiser(module):
        zero._lazy_init_hp_params_optimizer_state()


def count_updates(module: MethodModule) -> int:
    """The optimiser's updates so far. They are fewer than the steps if fp16 has skipped some."""
    return int(next(iter(module.optimiser.state.values()))["step"])


def gather(module: MethodModule, keep: bool) -> dict[str, Tensor]:
    """The whole state, for those ranks that `keep` it. Every rank must call this."""
    tensors = {}
    for name, weight in module.adapter.named_parameters():
        for moment in MOMENTS:
            if zero_optimiser(module):
                value = safe_get_full_optimizer_state(weight, moment)
            else:
                value = module.optimiser.state[weight][moment]
            if keep:
                tensors[f"{moment}.{name}"] = value.cpu()
    return tensors


def scatter(module: MethodModule, tensors: dict[str, Tensor]) -> None:
    for name, weight in module.adapter.named_parameters():
        for moment in MOMENTS:
            value = tensors[f"{moment}.{name}"].to(weight.device)
            if zero_optimiser(module):
                safe_set_full_optimizer_state(weight, value, moment)
            else:
                module.optimiser.state[weight][moment].copy_(value)
