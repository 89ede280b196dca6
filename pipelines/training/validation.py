"""Validation, for every method: held-out losses under fixed noise, and a grid of transfers.

Every rank must call these functions. On a signal they return nothing, since saving matters more.
"""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from lightning.pytorch.utilities import move_data_to_device
from PIL import Image

from scadapter.data.grouping import in_batches
from scadapter.data.imaging.sheets import contact_sheet, thumbnail_side
from scadapter.models.diffusion.adapters import StyleAdapter
from scadapter.models.diffusion.sampling import sampling_batch
from scadapter.models.inference.requests import make_requests
from scadapter.models.inference.transfer import sample_transfers
from scadapter.pipelines.runtime import stopping
from scadapter.pipelines.runtime.run_files import GAIN, GAIN_ERROR, SHUFFLED, TOTAL
from scadapter.pipelines.runtime.trainers import BatchLoader
from scadapter.pipelines.training.module import MethodModule


def validation_losses(module: MethodModule, adapter: StyleAdapter) -> dict[str, float]:
    """The mean of each term, and the learning score, under their names in `metrics.csv`."""
    context, dist = module.context, module.context.dist

    def load(samples: list[Any]) -> tuple[Any, Any]:
        return module.load_validation(samples), module.load_shuffled(samples)

    values: dict[str, list[float]] = defaultdict(list)
    for batches in BatchLoader(context, share_out(module, module.validation_samples), load):
        if stopping.requested():
            break
        batch, shuffled = move_data_to_device(batches, dist.device)
        losses = module.sample_losses(adapter, batch, False)
        for term, each in losses.items():
            values[f"val_{term}"] += each.tolist()
        if shuffled is not None:
            wrong = module.sample_losses(adapter, shuffled, False)[module.reference_term]
            values[SHUFFLED] += wrong.tolist()
            values[GAIN] += (losses[module.reference_term] / wrong).log().tolist()
    if dist.any(stopping.requested()):
        return {}
    values = join_ranks(module, values)
    figures = {name: statistics.fmean(each) for name, each in values.items()}
    means = {t: torch.tensor(figures[f"val_{t}"]) for t in module.terms if f"val_{t}" in figures}
    figures |= {TOTAL: module.total(means).item()} if means else {}
    return figures | reference_gain(values[GAIN]) if GAIN in values else figures


def reference_gain(log_ratios: Sequence[float]) -> dict[str, float]:
    """The share by which the right reference lowers a typical sample's loss, and its error.

    It is a geometric mean. A plain one would hear little of high noise, where the loss is small and
    where the reference matters most.
    """
    logs = torch.tensor(log_ratios, dtype=torch.float64)
    ratio = logs.mean().exp().item()
    error = ratio * logs.std().item() / len(logs) ** 0.5 if len(logs) > 1 else 1.0
    return {GAIN: 1 - ratio, GAIN_ERROR: error}


def share_out(module: MethodModule, samples: Sequence[Any]) -> list[list[Any]]:
    """This rank's share of the held-out `samples`, in batches no larger than training's."""
    dist, size = module.context.dist, module.context.recipe.trainer.batch_size
    return in_batches(samples[dist.rank :: dist.world_size], size, module.validation_group)


def join_ranks(module: MethodModule, own: dict[str, list[float]]) -> dict[str, list[float]]:
    shares = module.context.dist.gather(dict(own))
    names = sorted({*share for share in shares})
    return {name: [*share.get(name, []) for share in shares] for name in names}


def sample_grid(module: MethodModule, adapter: StyleAdapter) -> Image.Image | None:
    """Contents down the left, and references along the top."""
    recipe, dist = module.context.recipe, module.context.dist
    contents, references = module.grid_images()
    styles = [[style] for style in references.values()]
    size = sampling_batch(recipe.trainer.batch_size, recipe.resolution)

    def draw_row(number: int) -> list[Image.Image]:
        content = contents[number]
        requests = make_requests(lambda one: one, 0, content, styles, randomness=recipe.seed)
        pictures = [content.full()]
        for batch in in_batches(requests, size):
            conditioning = module.grid_conditioning(adapter, number, batch)
            pictures += sample_transfers(module.backbone, recipe.sampling, batch, conditioning)
        return pictures

    numbers = range(dist.rank, len(contents), dist.world_size)
    mine = {number: draw_row(number) for number in numbers if not stopping.requested()}
    drawn = {**share for share in dist.gather(mine)}
    if len(drawn) < len(contents):
        return None
    rows = [
        [None, *(one.full() for one in references.values())],
        *(drawn[n] for n in sorted(drawn)),
    ]
    return contact_sheet(rows, ["content", *references], thumbnail_side(recipe.resolution))
