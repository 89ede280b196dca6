"""Dynamic loss scaling, for a frozen UNet in fp16."""

import math

import torch
from torch import Tensor


class LossScale:
    """Keeps fp16's gradients from rounding to zero inside the UNet.

    The scale comes off again as each gradient reaches its fp32 weight, so clipping, DDP and ZeRO
    all see true gradients, and a checkpoint does not depend on the strategy.
    """

    INITIAL, GROWTH_STEPS = 2.0**14, 2000

    def __init__(self, network: torch.nn.Module, enabled: bool) -> None:
        self.enabled, self.value, self.clean_steps = enabled, self.INITIAL, 0
        if enabled:
            for weight in network.parameters():
                weight.register_hook(lambda gradient: gradient / self.value)

    def apply(self, loss: Tensor) -> Tensor:
        return loss * self.value if self.enabled else loss

    def update(self, gradient_norm: float) -> bool:
        """Whether the step overflowed, and so was skipped. At scale 1 that is a real failure."""
        overflowed = not math.isfinite(gradient_norm) and self.value > 1
        self.clean_steps = 0 if overflowed else self.clean_steps + 1
        if overflowed:
            self.value /= 2
        elif self.clean_steps % self.GROWTH_STEPS == 0:
            self.value *= 2
        return overflowed
