"""`make bench-quality ARGS=RUN`: what fewer steps cost, on a finished run of `mini`.

The run needs `evaluate.artistic`. Its pictures are made again with each sampler, and scored.
"""

import argparse
import tempfile
from pathlib import Path

from scadapter.commands import set_up_logging
from scadapter.configs.loading import change_recipe, load_recipe
from scadapter.configs.recipe import Recipe
from scadapter.data.storage.shards import HELD_OUT
from scadapter.pipelines.estimates.operations import PLAIN_STEPS
from scadapter.pipelines.evaluation.protocols import FolderPairs
from scadapter.pipelines.evaluation.scoring import GridScorer
from scadapter.pipelines.evaluation.stylers import run_pipeline
from scadapter.pipelines.runtime.context import Context
from scadapter.pipelines.stages.triplets import RenderUnit, ShardRenderer

FULL_SIZE = load_recipe("sd15")
SLOW = {"steps": PLAIN_STEPS, "scheduler": "ddim"}
KEYS = {"steps", "scheduler"}


def sampling(recipe: Recipe, run: Path, scratch: Path) -> None:
    context = Context(recipe, run, "evaluate")
    pipe = run_pipeline(context)
    protocol = FolderPairs(Context(recipe, scratch, ""), "", recipe.evaluate.artistic)
    scorer, own = (
        GridScorer(["gm", "ssim", "pd"], recipe.resolution, context.dist.device),
        pipe.settings,
    )
    for sampler in (SLOW, *(one.sampling.model_dump(include=KEYS) for one in (FULL_SIZE, recipe))):
        pipe.settings = own.model_copy(update={"sampling": own.sampling.model_copy(update=sampler)})
        for row in range(len(protocol.contents)):
            styles = [[style] for style in protocol.references(row)]
            results = pipe(protocol.content(row), styles, seed=row).images
            for image, path in zip(results, protocol.paths(row), strict=True):
                image.save(path)
        scores = scorer.score(protocol.grid)
        print(sampler, {name: round(one["value"], 4) for name, one in scores.items()}, flush=True)


def triplets(recipe: Recipe, run: Path) -> None:
    """The held-out images, in each style that diffusion renders."""
    for sampler in (SLOW, FULL_SIZE.triplets.sampling.model_dump(include=KEYS)):
        changed = change_recipe(recipe, {"triplets": {"sampling": sampler}}, run)
        context = Context(changed, run, "triplets")
        renderer, samples = ShardRenderer(context), list(context.shards("curate").scan([HELD_OUT]))
        metas = [
            record.meta
            for name, style in recipe.styles.items()
            if not style.filter
            for record in renderer.render(RenderUnit("", HELD_OUT, name, samples))
        ]
        means = {
            k: sum(m[k] for m in metas) / len(metas) for k in ("structure_score", "style_score")
        }
        print(sampler, f"{len(metas)} renderings", means, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    arguments = parser.parse_args()
    set_up_logging()
    given = load_recipe(str(arguments.run / "config.yaml"), arguments.overrides)
    with tempfile.TemporaryDirectory() as folder:
        sampling(given, arguments.run, Path(folder))
    triplets(given, arguments.run)
