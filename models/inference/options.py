"""What a user sets for a transfer, and the limits of each setting."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral

from scadapter.configs.documents import validate
from scadapter.configs.errors import UserError
from scadapter.configs.sampling import PresetConfig

MAX_ASPECT = 16
MAX_RESOLUTION = 4096


@dataclass(frozen=True)
class TransferOptions:
    """The numbers and choices of a transfer, under the names that the pipeline's call has."""

    omega: float = 1.0
    content_strength: float = 1.0
    style_strength: float = 1.0
    seed: int = 0
    preset: str | None = None
    num_inference_steps: int | None = None
    guidance_scale: float | None = None
    control: str | None = None
    control_scale: float | None = None
    resolution: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.seed, Integral) or not 0 <= self.seed < 2**63:
            raise UserError(
                f"The seed is {self.seed}. It must be a whole number below 2^63, from 0."
            )
        if not 0 <= self.omega <= 1:
            raise UserError(f"omega is {self.omega}. It must be from 0 to 1.")
        if not all(0 <= value < math.inf for value in (self.content_strength, self.style_strength)):
            raise UserError("content_strength and style_strength must not be negative.")
        if self.resolution is not None and not 16 <= self.resolution <= MAX_RESOLUTION:
            raise UserError(f"The resolution must be from 16 to {MAX_RESOLUTION}.")

    def applied_to(self, preset: PresetConfig) -> PresetConfig:
        changes = {
            "steps": self.num_inference_steps,
            # To diffusers, any value up to 1 means no guidance.
            "guidance": self.guidance_scale
            if self.guidance_scale is None
            else max(self.guidance_scale, 1),
            "control": self.control,
            "control_scale": self.control_scale,
        }
        given = {key: value for key, value in changes.items() if value is not None}
        return validate(PresetConfig, preset.model_dump() | given)


def check_size(size: tuple[int, int], name: object) -> None:
    if max(size) > MAX_ASPECT * min(size):
        raise UserError(
            f"{name} is {size[0]} x {size[1]}, over {MAX_ASPECT} times as long as wide. Crop it."
        )


def check_mask(size: tuple[int, int], content: tuple[int, int], name: object) -> None:
    if abs(size[0] * content[1] - size[1] * content[0]) > 0.02 * size[0] * content[1]:
        raise UserError(
            f"{name} is {size[0]} x {size[1]}, and its content {content[0]} x {content[1]}. "
            "Give a mask of the content's shape."
        )


def normalised(weights: Sequence[float] | None, styles: int) -> list[float]:
    weights = [1.0] * styles if weights is None else weights
    if len(weights) != styles or not 0 < sum(weights) < math.inf or min(weights) < 0:
        raise UserError("Give one weight for each style: none negative, and not all zero.")
    return [weight / sum(weights) for weight in weights]
