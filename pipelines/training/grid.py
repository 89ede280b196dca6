"""The grid of sample transfers that the ranks draw together during training."""

from collections.abc import Callable, Sequence
from typing import Any

from PIL import Image

from scadapter.data.sheets import contact_sheet, thumbnail_side
from scadapter.models.pictures import Picture, working_size
from scadapter.models.sampling import seeded
from scadapter.models.transfer import Row, Transfer
from scadapter.pipelines.running import stopping
from scadapter.pipelines.running.context import Context


def shared_grid(
    context: Context,
    transfer: Transfer,
    contents: Sequence[Picture],
    references: dict[str, Picture],
    steering: Callable[[int], dict[str, Any] | None] = lambda _: None,
) -> Image.Image | None:
    """Contents down the left, references along the top. Every rank must call this.

    `steering` may give a row's conditions from a cache, in the place of the transfer's encoder.
    """
    team, styles = context.team, list(references.values())

    def draw_row(number: int) -> list[Image.Image]:
        content, generators = contents[number], seeded([context.recipe.seed] * len(styles))
        sizes = content.size, working_size(content.size, content.side)
        rows = [Row(content, [s], g, *sizes) for s, g in zip(styles, generators, strict=True)]
        return [
            content.full(),
            *map(transfer.finish, rows, transfer.sample(rows, steering(number)), strict=True),
        ]

    mine = {
        number: draw_row(number)
        for number in range(team.rank, len(contents), team.size)
        if not stopping.requested()  # Saving matters more.
    }
    drawn = {number: row for share in team.gather(mine) for number, row in share.items()}
    if len(drawn) < len(contents):
        return None
    rows = [[None, *(style.full() for style in styles)], *(drawn[n] for n in sorted(drawn))]
    side = thumbnail_side(context.recipe.resolution)
    return contact_sheet(rows, ["content", *references], side)
