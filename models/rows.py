"""From the arguments of a pipeline's call to one row for each picture that it makes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from scadapter.configs.errors import UserError
from scadapter.models.controls import MAX_RESOLUTION, Controls, check_size
from scadapter.models.masks import read_mask
from scadapter.models.pictures import Picture, working_size
from scadapter.models.sampling import seeded
from scadapter.models.transfer import Row


def make_rows(
    arguments: dict[str, Any], controls: Controls, prepare: Callable[[Any], Picture], side: int
) -> list[Row]:
    """A list among `arguments` has a value for each result; any other value serves them all."""
    columns = {name: _listed(arguments[name]) for name in ("prompt", "negative_prompt")}
    if not all(isinstance(text, str) for column in columns.values() for text in column):
        raise UserError("A prompt must be one string, or a list with one for each picture.")
    for name in ("content", "mask"):
        columns[name] = [None if one is None else prepare(one) for one in _listed(arguments[name])]
    styles = _listed(arguments["style"])
    blends = styles if styles and isinstance(styles[0], list | tuple) else [styles]
    columns["style"] = [[prepare(one) for one in _listed(blend)] for blend in blends]
    count, copies = _count(columns), arguments["num_images_per_prompt"]
    if copies < 1:
        raise UserError("num_images_per_prompt must be at least 1.")
    generators = iter(_generators(arguments["generator"], controls.seed, count, copies))
    rows = []
    for number in range(count):
        one = {name: column[number % len(column)] for name, column in columns.items()}
        content, mask = one["content"], one["mask"]
        if mask and not content:
            raise UserError("A mask needs a content image.")
        size, working = _sizes(content, arguments["width"], arguments["height"], side)
        rest = size, working, one["prompt"], one["negative_prompt"], mask and read_mask(mask, size)
        rows += [Row(content, one["style"], next(generators), *rest) for _ in range(copies)]
    return rows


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


def _generators(given: Any, seed: int, count: int, copies: int) -> Sequence[torch.Generator]:
    """With a seed, every content starts from the noise that it would have had alone."""
    if given is None:
        return seeded([seed + copy for _ in range(count) for copy in range(copies)])
    if isinstance(given, torch.Generator):
        return [given] * (count * copies)
    if len(given) != count * copies:
        raise UserError(f"There are {len(given)} generators for {count * copies} pictures.")
    return list(given)


def _sizes(
    content: Picture | None, width: int | None, height: int | None, side: int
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
