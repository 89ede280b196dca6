"""`make bench`: each job against the plain way, on the real architectures, in one run."""

import argparse
import gc
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from benchmarks.measuring import DEVICE, DTYPE, ON_GPU, Row, Usage, matrix_peak, measured, timed
from benchmarks.ours import PHOTOS, Ours
from benchmarks.plain import Plain
from benchmarks.real_models import snapshot
from scadapter.commands import set_up_logging
from scadapter.configs.errors import UserError
from scadapter.configs.loading import load_recipe
from scadapter.configs.recipe import Recipe
from scadapter.data.storage.files import write_json
from scadapter.models.loading import hub
from scadapter.pipelines.estimates import operations
from scadapter.pipelines.evaluation.scoring import square

RESULTS = Path(__file__).parent / "results"
PROMPT = "an oil painting"
PIPELINE = "diffusers' ControlNet pipeline with an IP-Adapter, 50 steps"
# The work, its baseline, and the target ratios on a CPU and on an H100.
JOBS: dict[str, tuple[str, str, float, float]] = {
    "training": ("training, {full} px", "live encoders, diffusers' IP-Adapter processors", 2, 3),
    "paper": ("sampling, `paper`, {side} px", PIPELINE, 1.15, 1.8),
    "default": ("sampling, `default`", "the same", 3, 5),
    "fast": ("sampling, `fast`", "the same", 10, 15),
    "styleid": ("sampling, `default`", "StyleID, with its two inversions", 3, 8),
    "triplets": ("triplets, {side} px", "one at a time through diffusers, 50 steps", 3, 6),
    "extractor": ("extractor, with encoding", "targets once, then 10 live epochs", 5, 5),
}


def with_models(name: str, cache: Path) -> tuple[Recipe, str]:
    """The real weights if all are in the hub's cache, or else random ones. Nothing is fetched."""
    recipe = load_recipe(name)
    named = {f"models.{role}": location for role, location in recipe.models if location}
    try:
        for role, location in recipe.models:
            _ = location and hub.locate(location, hub.LAYOUTS[role], download=False)
        hub.locate_file(str(recipe.presets["fast"].lora), download=False)
        return recipe, "real"
    except UserError:
        named["presets.fast.lora"] = recipe.presets["fast"].lora
    if not snapshot(cache, named["presets.fast.lora"]).exists():
        subprocess.run([sys.executable, "-m", "benchmarks.real_models", cache, name], check=True)
    return load_recipe(name, [f"{k}={snapshot(cache, v)}" for k, v in named.items()]), "random"


def plain_usages(recipe: Recipe, side: int, batch: int, fitted: int) -> dict[str, Usage]:
    plain, (content, style) = Plain(recipe), (square(path, side) for path in PHOTOS[:2])
    images = [square(path, recipe.resolution) for path in PHOTOS[: max(batch, fitted)]]
    plain.warm_up()
    usages = {"triplets": timed(lambda: plain.render(content, PROMPT))}
    usages["extractor"] = timed(lambda: plain.fit_projector(images[:fitted]), fitted)
    usages["encoding"] = timed(lambda: plain.encode(images[:batch]), batch)
    plain.add_ip_adapter()
    usages["sampling"] = timed(lambda: plain.stylize(content, style))
    optimiser, steps = plain.optimiser(), 10 if ON_GPU else 2
    plain.train_step(images[:batch], optimiser)
    with measured(steps * batch) as usages["training"]:
        for _ in range(steps):
            plain.train_step(images[:batch], optimiser)
    return usages


def benchmark(recipe: Recipe, folder: Path, compiled: bool) -> tuple[list[Row], dict[str, float]]:
    side, batch, fitted = recipe.resolution, recipe.trainer.batch_size, 64
    if not ON_GPU:
        side, batch, fitted = min(side, 256), 1, 6
    unit = operations.measure_models(recipe)
    sampled = operations.measure_models(recipe.model_copy(update={"resolution": side}))
    plain = plain_usages(recipe, side, batch, fitted)
    gc.collect()
    ours = Ours(recipe, folder, batch)
    encoding, cached_bytes = ours.encoding()
    extraction = ours.extraction([square(path, recipe.resolution) for path in PHOTOS[:fitted]])
    training, waited = ours.training()
    loader, rendering = ours.loader_rate(), ours.rendering(side, PROMPT)
    sampling = ours.sampling(square(PHOTOS[0], side), square(PHOTOS[1], side), compiled)

    presets, triplets = recipe.presets | {"default": recipe.sampling}, recipe.triplets

    def row(name: str, ours: Usage, theirs: Usage, count: float) -> Row:
        work, baseline, *targets = JOBS[name]
        return Row(
            work.format(side=side, full=recipe.resolution),
            baseline,
            ours,
            theirs,
            count,
            targets[ON_GPU],
        )

    def cost(preset: str) -> float:
        return (
            operations.sampling_cost(sampled, presets[preset], same_halves=sampled.has_same_halves)
            + 3 * sampled.clip
        )

    rendered = operations.sampling_cost(sampled, triplets.sampling, triplets.denoise)
    rows = [
        row("training", training, plain["training"], unit.training),
        *(row(n, sampling[n], plain["sampling"], cost(n)) for n in ("paper", "default", "fast")),
        row("styleid", sampling["default"], sampling["styleid"], cost("default")),
        row("triplets", rendering, plain["triplets"], rendered + sampled.encoding),
        row("extractor", extraction, plain["extractor"], 2 * unit.clip),
    ]
    images = recipe.curate.limit or 0
    return rows, {
        "loader_samples_per_second": loader,
        "data_wait": waited,
        "cache_seconds_per_image": encoding.seconds,
        "cache_bytes_per_image": cached_bytes,
        "passes_at_which_the_cache_pays": encoding.seconds / plain["encoding"].seconds,
        "recipe_operations_over_plain": operations.share_of_plain(recipe, unit, images),
    }


def hardware() -> str:
    if ON_GPU:
        return torch.cuda.get_device_name()
    (name, *_) = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or ["CPU"]
    return f"{name}, {len(os.sched_getaffinity(0))} cores"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", default=["sd15", "sdxl"] if ON_GPU else ["sd15"])
    parser.add_argument("--models", type=Path, help="keep the random weights in this folder")
    parser.add_argument("--eager", action="store_true", help="on a GPU, sample without compiling")
    set_up_logging()
    arguments, peak = parser.parse_args(), matrix_peak()
    results: dict[str, Any] = {"version": 1, "hardware": hardware(), "torch": torch.__version__}
    results |= {"precision": str(DTYPE), "matrix_peak": peak}
    lines = ["| work | baseline | seconds | ratio | target | GB | of peak |", "|---" * 7 + "|"]
    notes = [
        f"{hardware()}; {DTYPE} on {DEVICE.type}; {peak / 1e9:,.0f} GFLOP/s in a matrix product"
    ]
    for name in arguments.recipes:
        with tempfile.TemporaryDirectory() as folder:
            recipe, weights = with_models(name, arguments.models or Path(folder) / "models")
            rows, figures = benchmark(recipe, Path(folder), ON_GPU and not arguments.eager)
        for row in rows:
            lines.append(
                f"| {name} {row.work} | {row.baseline} | {row.ours.seconds:.3g} / "
                f"{row.theirs.seconds:.3g} | {row.ratio:.2f} | {row.target} | "
                f"{row.ours.gigabytes:.1f} / {row.theirs.gigabytes:.1f} | "
                f"{row.operations / row.ours.seconds / peak:.0%} |"
            )
        notes += [f"{name}, {weights} weights: {key} {value:.4g}" for key, value in figures.items()]
        results[name] = {
            "weights": weights,
            "rows": [asdict(r) | {"ratio": r.ratio} for r in rows],
        } | figures
        write_json(RESULTS / f"{re.sub(r'[^a-z0-9]+', '-', hardware().lower())}.json", results)
    print(*lines, "", "Seconds and GB are ours / the baseline's.", *notes, sep="\n")


if __name__ == "__main__":
    main()
