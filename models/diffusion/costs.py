"""What the frozen models and a method's samples cost, in floating-point operations."""

from collections.abc import Collection
from itertools import takewhile
from typing import Any, NamedTuple

TRAINING_FACTOR = 2.08  # Forward and backward through frozen weights, over forward alone.
_CONTROLNET_FACTOR = 0.4  # Over the UNet: 0.35 on SD1.5, 0.45 on SDXL.


class UnitCosts(NamedTuple):
    """The operations of each frozen model on one image."""

    unet: float
    vae_encode: float
    vae_decode: float
    blocks: dict[str, float]  # The UNet's operations in each block, in the order in which they run.
    cropped: float  # The share of them that is left at half the side.
    meta_unet: Any  # The UNet without weights, on which a method can build its adapter.
    clip: float = 0  # These three are for methods that train on triplets.
    embedding_size: int = 0
    cached_view_bytes: int = 0

    @property
    def has_same_halves(self) -> bool:
        """Whether the empty prompt equals the negative one, which it does not on SDXL."""
        return not self.meta_unet.config.addition_embed_type

    @property
    def encoding(self) -> float:
        return self.vae_encode + 2 * self.clip

    @property
    def controlnet(self) -> float:
        return _CONTROLNET_FACTOR * self.unet

    @property
    def training(self) -> float:
        return TRAINING_FACTOR * self.unet

    def training_from(self, layers: Collection[str]) -> float:
        """The backward pass ends at the first block that has one of the trained `layers`."""
        reached = {name for name in self.blocks for one in layers if one.startswith(f"{name}.")}
        spared = sum(
            self.blocks[name] for name in takewhile(lambda n: n not in reached, self.blocks)
        )
        return self.training - (TRAINING_FACTOR - 1) * spared

    @property
    def shallow(self) -> float:
        """What is left of the UNet in a step that reuses its deep blocks."""
        return self.unet - sum(list(self.blocks.values())[1:-1])


class SampleCost(NamedTuple):
    """The operations for each slot of a training batch, and for each validation pair."""

    training: float
    validation: float = 0
    parameters: int = 0  # The adapter's, for the size of its checkpoints.
