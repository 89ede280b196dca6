"""From the arguments of a pipeline's call to one request for each picture that it makes."""

from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import torch
from PIL import Image

from scadapter.configs.errors import UserError
from scadapter.models.diffusion.sampling import seeded
from scadapter.models.inference.input_images import InputImage, working_size
from scadapter.models.inference.masks import read_mask
from scadapter.models.inference.options import MAX_RESOLUTION, check_size


class Request(NamedTuple):
    """One picture to be made."""

    content: InputImage | None
    styles: Sequence[InputImage]
    generator: torch.Generator
    size: tuple[int, int]  # The result's.
    working_size: tuple[int, int]
    prompt: str = ""
    negative_prompt: str = ""
    mask: Image.Image | None = None


def make_requests(
    prepare: Callable[[Any], InputImage],
    side: int,
    content: Any,
    style: Any,
    mask: Any = None,
    prompt: str | Sequence[str] = "",
    negative_prompt: str | Sequence[str] = "",
    size: tuple[int | None, int | None] = (None, None),
    copies: int = 1,
    randomness: int | torch.Generator | Sequence[torch.Generator] = 0,
) -> list[Request]:
    """A list among the images and prompts has a value for each result. Any other serves them all.

    Each result is made in `copies`. `size` and `side` count only where there is no content.
    """
    columns = {"prompt": _listed(prompt), "negative_prompt": _listed(negative_prompt)}
    if not all(isinstance(text, str) for column in columns.values() for text in column):
        raise UserError("A prompt must be one string, or a list with one for each picture.")
    for name, given in (("content", content), ("mask", mask)):
        columns[name] = [None if one is None else prepare(one) for one in _listed(given)]
    styles = _listed(style)
    blends = styles if styles and isinstance(styles[0], list | tuple) else [styles]
    columns["style"] = [[prepare(one) for one in _listed(blend)] for blend in blends]
    count = _count(columns)
    if copies < 1:
        raise UserError("num_images_per_prompt must be at least 1.")
    generators, requests = iter(_generators(randomness, count, copies)), []
    for number in range(count):
        one = {name: column[number % len(column)] for name, column in columns.items()}
        content, mask = one["content"], one["mask"]
        if mask and not content:
            raise UserError("A mask needs a content image.")
        final, working = _sizes(content, *size, side)
        mask = mask and read_mask(mask, final)
        rest = final, working, one["prompt"], one["negative_prompt"], mask
        requests += [Request(content, one["style"], next(generators), *rest) for _ in range(copies)]
    return requests


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _count(columns: dict[str, list[Any]]) -> int:
    lengths = {name: len(column) for name, column in columns.items() if len(column) != 1}
    if 0 in lengths.values() or len(set(lengths.values())) > 1:
        given = ", ".join(f"{name} has {length}" for name, length in lengths.items())
        raise UserError(f"Lists must be of one length, and not empty: {given}.")
    if len({len(blend) for blend in columns["style"]}) > 1 or not columns["style"][0]:
        raise UserError("Give at least one style, and as many for each picture.")
    return max(lengths.values(), default=1)


def _generators(given: Any, count: int, copies: int) -> Sequence[torch.Generator]:
    """With a seed, every content starts from the noise that it would have had alone."""
    if isinstance(given, Integral):
        return seeded([int(given) + copy for _ in range(count) for copy in range(copies)])
    if isinstance(given, torch.Generator):
        return [given] * (count * copies)
    if len(given) != count * copies:
        raise UserError(f"There are {len(given)} generators for {count * copies} pictures.")
    return list(given)


def _sizes(
    content: InputImage | None, width: int | None, height: int | None, side: int
) -> tuple[tuple[int, int], tuple[int, int]]:
    """The result's size, and the one at which it is sampled."""
    if content and (width or height):
        raise UserError("A result has its content's size. Set `resolution`, not width or height.")
    if content:
        return content.size, working_size(content.size, content.side)
    size = (width or side, height or side)
    if not all(16 <= length <= MAX_RESOLUTION for length in size):
        raise UserError(f"The width and height must be from 16 to {MAX_RESOLUTION}.")
    check_size(size, "The picture")
    return size, (round(size[0] / 8) * 8, round(size[1] / 8) * 8)
