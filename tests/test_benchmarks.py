"""`make bench` takes minutes at the real size, so its code is kept alive on `smoke`."""

from benchmarks.real_models import write_few_step_lora
from benchmarks.speed import JOBS, benchmark
from scadapter.configs.loading import load_recipe
from scadapter.models.diffusion.backbone import load_backbone


def test_every_row_is_measured(smoke, tmp_path):
    write_few_step_lora(load_backbone(load_recipe("smoke").models).unet, tmp_path / "lora")
    settings = ["presets.paper.steps=3", f"presets.fast.lora={tmp_path / 'lora'}"]
    settings += ["presets.fast.steps=2", "presets.fast.scheduler=lcm", "curate.limit=99"]
    rows, figures = benchmark(load_recipe("smoke", settings), tmp_path, compiled=False)
    assert len(rows) == len(JOBS)
    assert all(min(row.ratio, row.operations, row.ours.gigabytes) > 0 for row in rows)
    assert figures["cache_bytes_per_image"] > 2 * 8 * 8 * 8 * 2  # Two views of fp16 moments.
