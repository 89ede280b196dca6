"""A user's picture, with all that has been worked out from it, so that nothing is done twice."""

import math
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

from PIL import Image
from torch import Tensor

from scadapter.configs.errors import UserError
from scadapter.data.imaging.images import as_srgb, load_image
from scadapter.data.imaging.pixels import to_tensor
from scadapter.models.inference.options import check_size

ImageSource = Image.Image | str | Path


class InputImage:
    """A user's image, which is worked on at about `side` x `side` pixels, in its own aspect."""

    def __init__(self, source: ImageSource, side: int) -> None:
        if not isinstance(source, ImageSource):
            raise UserError(
                f"A picture is a path or a Pillow image, not a {type(source).__name__}."
            )
        self.source, self.side = source, side
        self.name = "The picture" if isinstance(source, Image.Image) else str(source)
        self._known: dict[Any, Any] = {}

    def full(self, ground: str = "white") -> Image.Image:
        """Upright and in sRGB, at its own size."""
        if isinstance(self.source, Image.Image):
            return as_srgb(self.source, ground=ground)
        return load_image(Path(self.source), ground=ground).image

    @property
    def size(self) -> tuple[int, int]:
        return self._small[1]

    @property
    def pixels(self) -> Tensor:
        return to_tensor(self._small[0])

    def cached(self, what: Any, compute: Callable[[Tensor], Any]) -> Any:
        """`compute` of the pixels (1, 3, H, W). It runs once for each `what`."""
        if what not in self._known:
            self._known[what] = compute(self.pixels[None])
        return self._known[what]

    def forget_pixels(self) -> None:
        """Free the pixels and keep the features. The pixels are read again if they are needed."""
        vars(self).pop("_small", None)

    @cached_property
    def _small(self) -> tuple[Image.Image, tuple[int, int]]:
        if isinstance(self.source, Image.Image):
            image = self.full()
            size = image.size
        else:
            image, size = load_image(Path(self.source), 4 * self.side)
        check_size(size, self.name)
        return image.resize(working_size(size, self.side), Image.Resampling.LANCZOS), size


def working_size(size: tuple[int, int], side: int) -> tuple[int, int]:
    scale = side / math.sqrt(size[0] * size[1])
    width, height = (max(1, round(length * scale / 8)) * 8 for length in size)
    return width, height
