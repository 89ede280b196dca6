"""Both losses on held-out images under fixed noise, and a grid of sample transfers."""

from typing import Any

from lightning.pytorch.utilities import move_data_to_device
from PIL import Image

from scadapter.configs.schema import ORIGINAL
from scadapter.data.batches import Batches
from scadapter.data.grouping import in_batches
from scadapter.data.renderings import Rendering
from scadapter.data.seeds import derive_rng
from scadapter.models.adapter import Condition, PromptAdapter
from scadapter.models.controls import Controls
from scadapter.models.pictures import Picture
from scadapter.models.steering import ImageEncoder
from scadapter.models.transfer import Transfer
from scadapter.pipelines.methods.scadapter_objective import Frozen
from scadapter.pipelines.running.context import Context
from scadapter.pipelines.training.grid import shared_grid

_MAX_SAMPLES = 128  # For each term.


class Validation:
    def __init__(self, context: Context, frozen: Frozen, batches: Batches) -> None:
        """`batches` is over the held-out renderings, with no drops."""
        self.context, self.frozen, self.batches = context, frozen, batches
        rows, targets = batches.renderings.rows, batches.renderings.targets
        order = derive_rng(context.recipe.seed, "validation").permutation(len(targets))
        self.plain = [row for row in rows if row.style == ORIGINAL][:_MAX_SAMPLES]
        self.styled = [targets[number] for number in order[:_MAX_SAMPLES]]

    def losses(self, adapter: PromptAdapter) -> dict[str, float]:
        """Every rank must call this."""
        team, recipe, results = self.context.team, self.context.recipe, {}
        terms = {
            "vanilla": (self.plain, self.batches.vanilla),
            "consistency": (self.styled, self.batches.consistency),
        }
        for name, (rows, make) in terms.items():
            total, mine = 0.0, rows[team.rank :: team.size]
            for samples in in_batches(mine, recipe.trainer.batch_size, lambda row: row.size):
                batch = make(samples, [(recipe.seed, row.content, row.style) for row in samples])
                losses = self.frozen.loss(adapter, move_data_to_device(batch, team.device))
                total += losses.sum().item()
            results[name] = team.sum([total])[0] / len(rows)
        return results

    def draw_grid(self, adapter: PromptAdapter) -> Image.Image | None:
        recipe, renderings = self.context.recipe, self.batches.renderings
        styles = list(recipe.styles)[: recipe.adapter.sample_images]
        references = [renderings.get(renderings.contents[-1], style) for style in styles]
        contents = self.plain[:-1][: recipe.adapter.sample_images]
        return shared_grid(
            self.context,
            Transfer(
                self.frozen.backbone, adapter, ImageEncoder(), recipe.sampling, Controls(), [1]
            ),
            list(map(self._picture, contents)),
            dict(zip(styles, map(self._picture, references), strict=True)),
            lambda number: self._steering(adapter, contents[number], references),
        )

    def _picture(self, row: Rendering) -> Picture:
        # The cache has its source's shard names and rows.
        image = self.context.shards("triplets").read(row.place).image()
        return Picture(image, self.context.recipe.resolution)

    def _steering(
        self, adapter: PromptAdapter, content: Rendering, references: list[Rendering]
    ) -> dict[str, Any]:
        frozen, guided = self.frozen, self.context.recipe.sampling.guidance > 1
        read = [self.batches.styled.read(row.place, 0)[0] for row in (content, *references)]
        own, *others = move_data_to_device(read, self.context.team.device)
        styles = frozen.extractors.style(frozen.encoders.features_of_each(others))
        features = frozen.encoders.features_of_each([own])
        condition = Condition.of(frozen.extractors, features, styles[:, None])
        return adapter(condition.for_guidance() if guided else condition).as_kwargs()
