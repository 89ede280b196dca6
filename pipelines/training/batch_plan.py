"""How the global batch is divided among processes and passes."""

from typing import NamedTuple

from scadapter.configs.errors import UserError
from scadapter.configs.recipe import Recipe


class BatchPlan(NamedTuple):
    size: int  # Samples in one pass on one device.
    passes: int  # Accumulated for each step.

    def slots(self, rank: int, number: int) -> range:
        """The slots of the global batch that `rank` takes in its pass `number`."""
        start = (rank * self.passes + number) * self.size
        return range(start, start + self.size)


def split_batch(recipe: Recipe, processes: int) -> BatchPlan:
    total = recipe.adapter.global_batch_size
    share, left = divmod(total, processes)
    if left:
        fitting = [count for count in range(1, min(total, 1024) + 1) if total % count == 0]
        raise UserError(
            f"adapter.global_batch_size={total} cannot be shared evenly by {processes} devices. "
            f"Change it, or use one of these counts: {', '.join(map(str, fitting))}."
        )
    size = max(n for n in range(1, min(share, recipe.trainer.batch_size) + 1) if share % n == 0)
    return BatchPlan(size, share // size)
