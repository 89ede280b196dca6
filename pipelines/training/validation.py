"""Both losses on held-out images under fixed noise, and a grid of sample transfers."""

import torch
from lightning.pytorch.utilities import move_data_to_device
from PIL import Image

from scadapter.configs.schema import ORIGINAL
from scadapter.data.batches import Batches
from scadapter.data.files import write_bytes
from scadapter.data.images import to_jpeg
from scadapter.data.pixels import to_image, to_tensor
from scadapter.data.renderings import Rendering
from scadapter.data.seeds import derive_rng
from scadapter.data.sheets import contact_sheet
from scadapter.models.adapter import Adapter, Condition
from scadapter.models.controls import Controls
from scadapter.models.transfer import transfer
from scadapter.pipelines.running import stopping
from scadapter.pipelines.running.context import Context
from scadapter.pipelines.trainers import in_batches
from scadapter.pipelines.training.module import Frozen

_MAX_SAMPLES = 128  # For each term.


class Validation:
    def __init__(self, context: Context, frozen: Frozen, batches: Batches) -> None:
        """`batches` is over the held-out renderings, with no drops."""
        self.context, self.frozen, self.batches = context, frozen, batches
        rows = batches.renderings.rows
        order = derive_rng(context.recipe.seed, "validation").permutation(len(rows))
        self.plain = [row for row in rows if row.style == ORIGINAL][:_MAX_SAMPLES]
        self.styled = [rows[number] for number in order[:_MAX_SAMPLES]]

    @torch.no_grad()
    def losses(self, adapter: Adapter) -> dict[str, float]:
        """Every rank must call this."""
        team, recipe, results = self.context.team, self.context.recipe, {}
        terms = {
            "val_vanilla": (self.plain, self.batches.vanilla),
            "val_consistency": (self.styled, self.batches.consistency),
        }
        for name, (rows, make) in terms.items():
            total, mine = 0.0, rows[team.rank :: team.size]
            for samples in in_batches(mine, recipe.trainer.batch_size, lambda row: row.size):
                batch = make(samples, [(recipe.seed, row.content, row.style) for row in samples])
                losses = self.frozen.loss(adapter, move_data_to_device(batch, team.device))
                total += losses.sum().item()
            results[name] = team.sum([total])[0] / len(rows)
        return results

    def draw_grid(self, adapter: Adapter, step: int) -> None:
        """Contents down the left, references along the top. Every rank must call this."""
        recipe, renderings, team = self.context.recipe, self.batches.renderings, self.context.team
        styles = list(recipe.styles)[: recipe.adapter.sample_images]
        references = [renderings.get(renderings.contents[-1], style) for style in styles]
        contents = self.plain[:-1][: recipe.adapter.sample_images]
        mine = {
            content: [self._picture(content), *self._transfers(adapter, content, references)]
            for content in contents[team.rank :: team.size]
            if not stopping.requested()  # Saving matters more.
        }
        drawn = {content: row for share in team.gather(mine) for content, row in share.items()}
        if not team.leads or len(drawn) < len(contents):
            return
        rows = [[None, *map(self._picture, references)], *(drawn[content] for content in contents)]
        path = self.context.folder / "samples" / f"step-{step:09d}.jpg"
        sheet = contact_sheet(rows, ["content", *styles], min(256, max(128, recipe.resolution)))
        write_bytes(path, to_jpeg(sheet))
        self.context.tracker.image("samples", path, step)

    def _picture(self, row: Rendering) -> Image.Image:
        # The cache has its source's shard names and rows.
        return self.context.shards("triplets").read(row.place).image()

    def _transfers(
        self, adapter: Adapter, content: Rendering, references: list[Rendering]
    ) -> list[Image.Image]:
        frozen, recipe = self.frozen, self.context.recipe
        read = [self.batches.styled.read(row.place, 0)[0] for row in (content, *references)]
        own, *others = move_data_to_device(read, self.context.team.device)
        styles = frozen.extractors.style(frozen.encoders.features_of_each(others))
        features = frozen.encoders.features_of_each([own])
        condition = Condition.of(frozen.extractors, features, styles[:, None])
        pixels = to_tensor(self._picture(content))
        controls = Controls(seed=recipe.seed)
        results = transfer(frozen.backbone, adapter, condition, pixels, recipe.sampling, controls)
        return list(map(to_image, results))
