"""The learning rate as a function of the step alone, so that resuming needs no state."""

from collections.abc import Callable

import torch
from diffusers.optimization import get_scheduler

from scadapter.configs.training import AdapterConfig


def rate_schedule(settings: AdapterConfig) -> Callable[[int], float]:
    """Steps count from 0. Unlike diffusers' own, `constant` warms up too, from above 0."""
    rate = settings.learning_rate
    if settings.lr_schedule == "constant":
        return lambda step: rate * min(1.0, (step + 1) / max(1, settings.warmup_steps))
    unused = torch.optim.SGD([torch.zeros(())], rate)
    lengths = {"num_warmup_steps": settings.warmup_steps, "num_training_steps": settings.steps}
    (share,) = get_scheduler(settings.lr_schedule, unused, **lengths).lr_lambdas
    return lambda step: rate * share(step)
