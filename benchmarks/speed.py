"""`make bench`: each job against the plain way, on the real architectures, in one run."""

import argparse
import contextlib
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from benchmarks.measuring import DEVICE, DTYPE, ON_GPU, Row, in_new_process, matrix_peak
from benchmarks.ours import Ours, our_sampling
from benchmarks.plain import plain_sampling, plain_stages
from benchmarks.plan import PROMPT, Plan, photos
from benchmarks.real_models import snapshot
from benchmarks.stydiff import stydiff_usages, whole_steps
from scadapter.commands import set_up_logging
from scadapter.configs.errors import UserError
from scadapter.configs.loading import change_recipe, load_recipe
from scadapter.configs.recipe import Recipe
from scadapter.configs.registry import find_method
from scadapter.data.storage.files import write_json
from scadapter.models.loading import hub
from scadapter.models.loading.weight_files import locate_model
from scadapter.pipelines.estimates import operations

RESULTS = Path(__file__).parent / "results"
PIPELINE = "diffusers' ControlNet pipeline with an IP-Adapter, 50 steps"
# The work, its baseline, and the target ratios on a CPU and on an H100.
JOBS: dict[str, tuple[str, str, float, float]] = {
    "training": ("training, {full} px", "live encoders, diffusers' IP-Adapter processors", 2, 3),
    "paper": ("sampling, `paper`, {side} px", PIPELINE, 2, 2),
    "default": ("sampling, `default`", "the same", 6, 6),
    "fast": ("sampling, `fast`", "the same", 10, 15),
    "styleid": ("sampling, `default`", "StyleID, with its two inversions", 3, 8),
    "triplets": ("triplets, {side} px", "one at a time through diffusers, 50 steps", 3, 6),
    "extractor": ("extractor, with encoding", "targets once, then 10 live epochs", 5, 5),
    "plus training": ("`plus`, training without crops", "as for training", 2, 3),
    "plus paper": ("`plus`, sampling, `paper`", "as for sampling", 2, 2),
    "plus default": ("`plus`, sampling, `default`", "the same", 6, 6),
    "step": ("training, {side} px", "each input encoded in every step", 1.5, 1.5),
    "picture": ("a picture", "diffusers' img2img pipeline, at the same steps", 1.5, 1.5),
    "default picture": ("a picture, `default`", "the same", 1.5, 1.5),
}
type Measured = tuple[list[Row], dict[str, float]]


def with_models(name: str, cache: Path) -> tuple[Recipe, str]:
    """The real weights if all are in the hub's cache, or else random ones. Nothing is fetched."""
    recipe = load_recipe(name)
    named = {f"models.{role}": one for role, one in recipe.models if one and role != "vdvae"}
    loras = {f"presets.{key}.lora": one.lora for key, one in recipe.presets.items() if one.lora}
    with contextlib.suppress(UserError):
        for role, location in recipe.models:
            _ = location and locate_model(role, location, download=False)
        for location in loras.values():
            hub.locate_file(location, download=False)
        return recipe, "real"
    paths = {key: snapshot(cache, location) for key, location in (named | loras).items()}
    paths |= {"models.vdvae": cache / "vdvae.th"} if recipe.models.vdvae else {}
    if not all(path.exists() for path in paths.values()):
        subprocess.run([sys.executable, "-m", "benchmarks.real_models", cache, name], check=True)
    return load_recipe(name, [f"{key}={path}" for key, path in paths.items()]), "random"


def make_row(name: str, recipe: Recipe, plan: Plan, *measures: Any) -> Row:
    """The `measures` are our usage, the baseline's, and our operations."""
    work, baseline, *targets = JOBS[name]
    ours, theirs, count = measures
    work = work.format(side=plan.side, full=recipe.resolution)
    row = Row(work, baseline, ours, theirs, count, targets[ON_GPU])
    print(as_line(row), file=sys.stderr, flush=True)  # Before the next variant is measured.
    return row


def as_line(row: Row, name: str = "") -> str:
    return (
        f"| {name} {row.work} | {row.baseline} | {row.ours.seconds:.3g} / "
        f"{row.theirs.seconds:.3g} | {row.ratio:.2f} | "
        f"{row.spread[0]:.2f} to {row.spread[1]:.2f} | {row.target} | "
        f"{row.ours.gigabytes:.1f} / {row.theirs.gigabytes:.1f} | "
        f"{row.operations / row.ours.seconds / matrix_peak():.0%} |"
    )


def our_stages(recipe: Recipe, folder: Path, plan: Plan, is_all: bool) -> dict[str, Any]:
    """Leaves an export in `folder`."""
    ours, found = Ours(recipe, folder, plan.batch), dict[str, Any]()
    if is_all:
        found["encoding"], found["cached_bytes"] = ours.encoding()
        found["extractor"] = ours.extraction(photos(plan.fitted, recipe.resolution))
    ours.until("extractor")
    found["training"], found["waited"] = ours.training()
    found["loader"] = ours.loader_rate()
    if is_all:
        found["triplets"] = ours.rendering(plan.side, PROMPT)
        found["styleid"] = ours.styleid(*plan.pair)
    return found


def benchmark(recipe: Recipe, folder: Path, plan: Plan) -> Measured:
    """SCAdapter as the `recipe` has it, and then with `plus`, against the same baselines."""
    unit, images = operations.measure_models(recipe), recipe.curate.limit or 0
    sampled = operations.measure_models(recipe.model_copy(update={"resolution": plan.side}))
    plain = in_new_process(plain_stages, recipe, plan)
    plain_picture = in_new_process(plain_sampling, recipe, plan)
    rows, figures = [], {}
    for prefix, variant in (
        ("", recipe),
        ("plus ", change_recipe(recipe, {"extends": "plus"}, folder)),
    ):
        scratch = Path(tempfile.mkdtemp(dir=folder))
        ours = in_new_process(our_stages, variant, scratch, plan, not prefix)
        presets = ["paper", "default", *["fast"] * (not prefix)]
        ours |= in_new_process(our_sampling, scratch / "run/export", presets, plan)
        measures = {"training": (ours["training"], plain["training"], unit.training)}
        for name in presets:
            preset = variant.presets.get(name, variant.sampling)
            count = operations.sampling_cost(sampled, preset, same_halves=sampled.has_same_halves)
            measures[name] = ours[name], plain_picture, count + 3 * sampled.clip
        if not prefix:
            rendered = operations.sampling_cost(
                sampled, recipe.triplets.sampling, recipe.triplets.denoise
            )
            measures |= {
                "styleid": (ours["default"], ours["styleid"], measures["default"][2]),
                "triplets": (ours["triplets"], plain["triplets"], rendered + sampled.encoding),
                "extractor": (ours["extractor"], plain["extractor"], 2 * unit.clip),
            }
            encoding = ours["encoding"].seconds
            figures = {
                "cache_seconds_per_image": encoding,
                "cache_bytes_per_image": ours["cached_bytes"],
                "passes_at_which_the_cache_pays": encoding / plain["encoding"].seconds,
                "recipe_operations_over_plain": operations.share_of_plain(recipe, unit, images),
            }
        rows += [make_row(prefix + name, recipe, plan, *one) for name, one in measures.items()]
        figures[f"{prefix}loader_samples_per_second"] = ours["loader"]
        figures[f"{prefix}data_wait"] = ours["waited"]
    return rows, figures


def benchmark_stydiff(recipe: Recipe, folder: Path, plan: Plan) -> Measured:
    ours, plain = (
        in_new_process(stydiff_usages, recipe, folder, plan, is_plain) for is_plain in (False, True)
    )
    unit = operations.measure_models(recipe.model_copy(update={"resolution": plan.side}))
    counts = {"step": find_method(recipe.method).cost(recipe, unit).training}
    for name, preset in (("picture", whole_steps(recipe)), ("default picture", recipe.sampling)):
        counts[name] = operations.sampling_cost(unit, preset, preset.denoise)
    plain["default picture"] = plain["picture"]
    return [make_row(n, recipe, plan, ours[n], plain[n], counts[n]) for n in counts], {}


def hardware() -> str:
    if ON_GPU:
        return torch.cuda.get_device_name()
    (name, *_) = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or ["CPU"]
    return f"{name}, {len(os.sched_getaffinity(0))} cores"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", default=["sd15", *["sdxl"] * ON_GPU, "stydiff"])
    parser.add_argument("--runs", type=int, default=3, help="of each row of training and sampling")
    parser.add_argument("--models", type=Path, help="keep the random weights in this folder")
    parser.add_argument("--eager", action="store_true", help="on a GPU, sample without compiling")
    set_up_logging()
    arguments, peak = parser.parse_args(), matrix_peak()
    machine: dict[str, Any] = {"hardware": hardware(), "torch": torch.__version__}
    machine |= {"precision": str(DTYPE), "matrix_peak": peak}
    lines = [
        "| work | baseline | seconds | ratio | spread | target | GB | of peak |",
        "|---" * 8 + "|",
    ]
    notes = [
        f"{hardware()}; {DTYPE} on {DEVICE.type}; {peak / 1e9:,.0f} GFLOP/s in a matrix product"
    ]
    for name in arguments.recipes:
        with tempfile.TemporaryDirectory() as folder:
            recipe, weights = with_models(name, arguments.models or Path(folder) / "models")
            plan = Plan.of(recipe, arguments.runs, ON_GPU and not arguments.eager)
            measure = benchmark_stydiff if recipe.method == "stydiff" else benchmark
            rows, figures = measure(recipe, Path(folder), plan)
        lines += [as_line(row, name) for row in rows]
        notes += [f"{name}, {weights} weights: {key} {value:.4g}" for key, value in figures.items()]
        results = {"weights": weights, "rows": [asdict(r) | {"ratio": r.ratio} for r in rows]}
        stem = re.sub(r"\W+", "-", f"{name} {hardware()}".lower())
        write_json(RESULTS / f"{stem}.json", machine | results | figures)
    print(*lines, "", "Seconds and GB are ours / the baseline's.", *notes, sep="\n")


if __name__ == "__main__":
    main()
