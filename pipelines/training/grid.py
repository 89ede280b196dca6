"""The grid of sample transfers that the ranks draw together during training."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from PIL import Image

from scadapter.data.sheets import contact_sheet, thumbnail_side
from scadapter.pipelines.running import stopping
from scadapter.pipelines.running.context import Context

Content = TypeVar("Content")


def shared_grid(
    context: Context,
    contents: Sequence[Content],
    draw_row: Callable[[Content], list[Image.Image]],
    references: dict[str, Image.Image],
) -> Image.Image | None:
    """Contents down the left, references along the top. Every rank must call this."""
    team = context.team
    mine = {
        number: draw_row(contents[number])
        for number in range(team.rank, len(contents), team.size)
        if not stopping.requested()  # Saving matters more.
    }
    drawn = {number: row for share in team.gather(mine) for number, row in share.items()}
    if len(drawn) < len(contents):
        return None
    rows = [[None, *references.values()], *(drawn[number] for number in sorted(drawn))]
    side = thumbnail_side(context.recipe.resolution)
    return contact_sheet(rows, ["content", *references], side)
