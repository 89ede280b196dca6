"""Validation, for every method: held-out losses under fixed noise, and a grid of transfers.

Every rank must call both functions. On a signal they return nothing, since saving matters more.
"""

from lightning.pytorch.utilities import move_data_to_device
from PIL import Image

from scadapter.data.grouping import in_batches
from scadapter.data.imaging.sheets import contact_sheet, thumbnail_side
from scadapter.models.diffusion.adapters import StyleAdapter
from scadapter.models.inference.requests import make_requests
from scadapter.models.inference.transfer import sample_transfers
from scadapter.pipelines.runtime import stopping
from scadapter.pipelines.runtime.trainers import BatchLoader
from scadapter.pipelines.training.module import MethodModule


def validation_losses(module: MethodModule, adapter: StyleAdapter) -> dict[str, float]:
    context, dist = module.context, module.context.dist
    mine = module.validation_samples[dist.rank :: dist.world_size]
    batches = in_batches(mine, context.recipe.trainer.batch_size, module.validation_group)
    sums = {term: [0.0, 0.0] for term in module.terms}  # Of the losses, and of the samples.
    for batch in BatchLoader(context, batches, module.load_validation):
        if stopping.requested():
            break
        losses = module.sample_losses(adapter, move_data_to_device(batch, dist.device), False)
        for term, values in losses.items():
            sums[term] = [sums[term][0] + values.sum().item(), sums[term][1] + len(values)]
    if dist.any(stopping.requested()):
        return {}
    overall = {term: dist.sum(own) for term, own in sums.items()}
    return {term: total / count for term, (total, count) in overall.items() if count}


def sample_grid(module: MethodModule, adapter: StyleAdapter) -> Image.Image | None:
    """Contents down the left, and references along the top."""
    recipe, dist = module.context.recipe, module.context.dist
    contents, references = module.grid_images()
    styles = [[style] for style in references.values()]

    def draw_row(number: int) -> list[Image.Image]:
        content = contents[number]
        requests = make_requests(lambda one: one, 0, content, styles, randomness=recipe.seed)
        conditioning = module.grid_conditioning(adapter, number, requests)
        results = sample_transfers(module.backbone, recipe.sampling, requests, conditioning)
        return [content.full(), *results]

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
