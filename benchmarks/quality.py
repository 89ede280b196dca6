"""`make bench-quality ARGS=RUN`: what fewer and cheaper steps cost, on a finished run of `mini`.

The run needs `evaluate.artistic`. Its pictures are made again with each sampler, and scored.
Give `sampling.guidance=3` after the run, since `mini` has no guidance of its own.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

from scadapter.commands import set_up_logging
from scadapter.configs.loading import change_recipe, load_recipe
from scadapter.configs.recipe import Recipe
from scadapter.configs.sampling import SamplingConfig
from scadapter.data.storage.shards import HELD_OUT
from scadapter.pipelines.estimates.operations import PLAIN_SAMPLING
from scadapter.pipelines.evaluation.protocols import FolderPairs
from scadapter.pipelines.evaluation.scoring import GridScorer
from scadapter.pipelines.evaluation.stylers import run_pipeline
from scadapter.pipelines.runtime.context import Context
from scadapter.pipelines.stages.triplets import RenderUnit, ShardRenderer

SD15, PLUS = load_recipe("sd15"), load_recipe("sd15-plus")
SLOW = PLAIN_SAMPLING | {"scheduler": "ddim"}
METRICS = ["resnet_gm", "found", "edges", "ssim"]


def sampler_of(settings: SamplingConfig) -> dict[str, Any]:
    return settings.model_dump(include=set(SLOW))


def sampling(recipe: Recipe, run: Path, scratch: Path) -> None:
    context = Context(recipe, run, "evaluate")
    pipe = run_pipeline(context)
    protocol = FolderPairs(Context(recipe, scratch, ""), "", recipe.evaluate.artistic)
    scorer, default = GridScorer(METRICS, recipe.resolution, context.dist.device), SD15.sampling
    whole = default.model_copy(update={"cache_interval": 1})
    for sampler in (sampler_of(default), sampler_of(whole), SLOW):
        preset = recipe.sampling.model_copy(update=sampler)
        pipe.settings = pipe.settings.model_copy(update={"sampling": preset})
        for row in range(len(protocol.contents)):
            styles = [[style] for style in protocol.references(row)]
            results = pipe(protocol.content(row), styles, seed=row).images
            for image, path in zip(results, protocol.paths(row), strict=True):
                image.save(path)
        scores = scorer.score(protocol.grid)
        print(sampler, {name: round(one["value"], 4) for name, one in scores.items()}, flush=True)


def triplets(recipe: Recipe, run: Path) -> None:
    """The held-out images, in each style that diffusion renders."""
    for sampler in (SLOW, *(sampler_of(one.triplets.sampling) for one in (SD15, PLUS))):
        changed = change_recipe(recipe, {"triplets": {"sampling": sampler}}, run)
        context = Context(changed, run, "triplets")
        renderer, samples = ShardRenderer(context), list(context.shards("curate").scan([HELD_OUT]))
        metas = [
            record.meta
            for name, style in recipe.styles.items()
            if style.uses_lora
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
