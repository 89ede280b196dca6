"""From what a pilot has measured to what its full recipe will take."""

import statistics
from pathlib import Path

from scadapter.configs.loading import load_recipe
from scadapter.configs.recipe import Recipe
from scadapter.pipelines.estimates.operations import measure_models, recipe_costs
from scadapter.pipelines.runtime.run_files import METRICS, read_counts, read_metrics
from scadapter.pipelines.runtime.usage import read_usage


def scale_factors(recipe: Recipe, run: Path) -> dict[str, list[float]]:
    """By stage, how many times the run's time, and its disk, the recipe `scale_to` will take."""
    # A user who has moved the models for the pilot will do so for the full recipe.
    full = load_recipe(str(recipe.scale_to)).model_copy(update={"models": recipe.models})
    images = {stage: read_counts(run, stage)["images"] for stage in recipe.sources}
    more = {
        stage: source.limit * len(source.parts) if source.limit else images[stage]
        for stage, source in full.sources.items()
    }
    ready_made = read_counts(run, "triplets")["ready_made"] if recipe.triplets.source else 0
    small = recipe_costs(recipe, measure_models(recipe), images, ready_made)
    large = recipe_costs(full, measure_models(full), more, ready_made)
    factors = {
        stage: [b / a if a else 1.0 for a, b in zip(small[stage], large[stage], strict=True)]
        for stage in small
    }
    for stage in images:  # Their time is that of reading the images.
        factors[stage][0] = more[stage] / images[stage]
    if "extractor" in factors:  # It reads the renderings' features.
        factors["extractor"][0] = factors["triplets"][1]
    factors["adapter"][0] = _without_start(factors["adapter"][0], run)
    return factors


def _without_start(factor: float, run: Path) -> float:
    """Loading and compiling are much of a pilot's training, and do not grow with the steps."""
    rows, usage = read_metrics(run / "adapter" / METRICS), read_usage(run / "adapter")
    paces = [row["step_seconds"] for row in rows if "step_seconds" in row]
    if not paces or not usage:
        return factor
    stepping = min(1.0, statistics.median(paces) * rows[-1]["step"] / usage.seconds)
    return 1 + stepping * (factor - 1)
