"""What a user sets for one transfer, and the limits of each setting."""

import math
from collections.abc import Sequence
from numbers import Integral
from typing import NamedTuple

from scadapter.configs.errors import UserError

MAX_ASPECT = 16


class Controls(NamedTuple):
    prompt: str = ""
    seed: int = 0
    content_strength: float = 1.0
    style_strength: float = 1.0


def check_size(size: tuple[int, int], name: object) -> None:
    if max(size) > MAX_ASPECT * min(size):
        raise UserError(
            f"{name} is {size[0]} x {size[1]}, over {MAX_ASPECT} times as long as wide. Crop it."
        )


def check_controls(weights: Sequence[float], styles: int, omega: float, controls: Controls) -> None:
    if not isinstance(controls.prompt, str) or not isinstance(controls.seed, Integral):
        raise UserError("The prompt must be one string, and the seed one whole number.")
    if not 0 <= omega <= 1:
        raise UserError(f"omega is {omega}. It must be from 0 to 1.")
    if len(weights) != styles or not 0 < sum(weights) < math.inf or min(weights) < 0:
        raise UserError("Give one weight for each style: none negative, and not all zero.")
    if not all(0 <= value < math.inf for value in controls[2:]):
        raise UserError("content_strength and style_strength must not be negative.")
    if not 0 <= controls.seed < 2**63:
        raise UserError(f"The seed is {controls.seed}. It must be from 0 to 2^63 - 1.")
