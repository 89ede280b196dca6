"""`make bench` takes minutes at the real size, so its code is kept alive on `smoke`."""

from benchmarks.measuring import Row, Usage
from benchmarks.plan import Plan
from benchmarks.real_models import write_few_step_lora
from benchmarks.speed import JOBS, benchmark, benchmark_stydiff
from scadapter.configs.loading import load_recipe
from scadapter.models.diffusion.backbone import load_backbone


def test_every_row_is_measured(smoke, stydiff, tmp_path):
    write_few_step_lora(load_backbone(load_recipe("smoke").models).unet, tmp_path / "lora")
    settings = ["presets.paper.steps=3", f"presets.fast.lora={tmp_path / 'lora'}"]
    settings += ["presets.fast.steps=2", "presets.fast.scheduler=lcm", "curate.limit=99"]
    recipe = load_recipe("smoke", settings)
    plan = Plan.of(recipe, 2, compiled=False)
    rows, figures = benchmark(recipe, tmp_path, plan)
    rows += benchmark_stydiff(load_recipe("stydiff-smoke"), tmp_path, plan)[0]
    assert len(rows) == len(JOBS)
    assert all(min(row.ratio, row.operations, row.ours.gigabytes) > 0 for row in rows)
    assert figures["cache_bytes_per_image"] > 2 * 8 * 8 * 8 * 2  # Two views of fp16 moments.


def test_the_ratio_is_of_medians_and_its_spread_of_the_extremes():
    ours, theirs = (Usage.of_runs(list(map(Usage, runs))) for runs in ([1, 2, 4], [6, 8, 12]))
    row = Row("", "", ours, theirs, 1, 1)
    assert (row.ratio, row.spread) == (4, (1.5, 12))
