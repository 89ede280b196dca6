"""Aspect-ratio buckets: the few image sizes at which a run trains."""

import math
from typing import NamedTuple


class Size(NamedTuple):
    width: int
    height: int

    def __str__(self) -> str:
        return f"{self.width}x{self.height}"


class Buckets:
    """Sizes with at most the area of the square, and at most `max_aspect` between their sides."""

    def __init__(self, resolution: int, max_aspect: float) -> None:
        step = min(64, max(8, resolution // 64 * 8))
        self.sizes = [Size(resolution, resolution)]
        for short in range(resolution - step, 0, -step):
            long = resolution**2 // short // step * step
            if long / short <= max_aspect:
                self.sizes += [Size(long, short), Size(short, long)]

    def nearest(self, width: int, height: int) -> Size:
        return min(
            self.sizes, key=lambda size: abs(math.log(size.width * height / (size.height * width)))
        )
