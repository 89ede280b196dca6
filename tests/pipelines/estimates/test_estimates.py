import os
import re
import shutil
import subprocess
import sys

import pytest
import torch

from scadapter.configs.errors import UserError
from scadapter.configs.loading import load_recipe
from scadapter.models.diffusion.weightless import build_backbone
from scadapter.models.loading.architectures import KNOWN
from scadapter.pipelines.estimates import memory, operations
from tests.support.runs import cli, run
from tests.support.training import ONLY, assert_same_training

# A real step in a process of its own, and what the kernel says that it took.
MEASURE = """
import re, sys, pathlib, torch
from scadapter.configs.loading import load_recipe
from scadapter.configs.registry import find_method
from scadapter.pipelines.runtime.context import Context

def resident(name):
    status = pathlib.Path("/proc/self/status").read_text()
    return 1024 * int(re.search(name + r":\\s+(\\d+)", status)[1])

recipe = load_recipe(sys.argv[1], sys.argv[2:])
module = find_method(recipe.method).rehearsal(Context(recipe, pathlib.Path(), "adapter"))
module.training_step(module.load_blank(1))["loss"].backward()  # Libraries load their kernels.
before = resident("VmRSS")
module.training_step(module.load_blank(recipe.trainer.batch_size))["loss"].backward()
print(resident("VmHWM") - before)
"""


@pytest.mark.parametrize(
    ("fixture", "name", "size"), [("smoke", "smoke", 48), ("stydiff", "stydiff-smoke", 24)]
)
def test_the_estimate_is_within_15_percent_of_a_real_steps_memory(fixture, name, size, request):
    request.getfixturevalue(fixture)  # It builds the stand-ins.
    settings = ["resolution=128", f"trainer.batch_size={size}"]
    environment = os.environ | {
        "MALLOC_MMAP_THRESHOLD_": "16384",
        "MALLOC_TRIM_THRESHOLD_": "0",
        "MALLOC_TOP_PAD_": "0",
    }
    measured = int(
        subprocess.check_output([sys.executable, "-c", MEASURE, name, *settings], env=environment)
    )
    assert measured > 2e8
    assert memory.estimate_memory(load_recipe(name, settings)).training == pytest.approx(
        measured, rel=0.15
    )


def test_doctor_gives_the_cost_of_the_papers_recipe_without_weights_or_a_network(tmp_path):
    output = cli("doctor", "sd15", "--out", tmp_path / "run")[1]
    for words in (
        "about 20 EFLOP",
        "37.1 GPU-hours",
        "11.0 GB of models",
        "2,300.0 GB for 1,000,000",
    ):
        assert words in output
    assert re.search(r"about 33\d\.\d GB needed", output)
    assert re.search(r"about 15\.\d GB at the peak, for 8 samples at a time in bf16", output)


@pytest.mark.parametrize("name", ["sd15", "sdxl"])
def test_validation_needs_less_than_training(name):
    settings = [
        "trainer.precision=bf16",
        "trainer.batch_size=2",
        "trainer.gradient_checkpointing=true",
    ]
    peaks = memory.estimate_memory(load_recipe(name, settings))
    assert peaks.validation < peaks.training


@pytest.mark.parametrize(("name", "parameters"), [("sd15", 859_520_964), ("sdxl", 2_567_463_684)])
def test_the_known_architectures_have_the_real_sizes_and_a_pilot_takes_a_gpu_hour(name, parameters):
    recipe = load_recipe(f"{name}-pilot")
    with torch.device("meta"):
        backbone = build_backbone(recipe.models, torch.float32, {"canny"})

    def gigabytes(*parts):
        return sum(
            4e-9 * part.num_parameters() for part in parts if isinstance(part, torch.nn.Module)
        )

    assert backbone.unet.num_parameters() == parameters
    assert gigabytes(*backbone.pipe.components.values()) == pytest.approx(
        KNOWN[recipe.models.backbone].gigabytes, abs=0.05
    )
    assert gigabytes(backbone._controlnets["canny"]) == pytest.approx(
        KNOWN[recipe.models.canny].gigabytes, abs=0.05
    )
    costs = operations.stage_costs(recipe, operations.measure_models(recipe), recipe.curate.limit)
    assert 0.7 < sum(cost.operations for cost in costs.values()) / 150e12 / 3600 < 1
    assert recipe.models == load_recipe(recipe.scale_to).models


@pytest.mark.parametrize(
    ("gigabytes", "setting", "expected"),
    [
        (80, "seed=0", (8, False)),
        (24, "seed=0", (4, False)),
        (12, "seed=0", (4, True)),
        (12, "trainer.gradient_checkpointing=false", (1, False)),
        (80, "trainer.gradient_checkpointing=true", (8, True)),
    ],
)
def test_the_batch_and_checkpointing_fit_the_card(gigabytes, setting, expected, monkeypatch):
    def peaks(recipe):
        each = 1e9 if recipe.trainer.gradient_checkpointing else 3e9
        return memory.MemoryPeaks(5e9 + each * recipe.trainer.batch_size, 0)

    monkeypatch.setattr(memory, "estimate_memory", peaks)
    recipe = load_recipe("sd15", [setting])
    fitted = memory.fit_to_memory(recipe, 8, gigabytes * 1e9)
    assert (fitted.trainer.batch_size, fitted.trainer.gradient_checkpointing) == expected
    assert fitted.adapter == recipe.adapter
    with pytest.raises(UserError, match="Even one sample"):
        memory.fit_to_memory(recipe, 8, 6e9)


def test_a_small_card_changes_the_passes_and_not_the_result(smoke, untrained):
    two = memory.estimate_memory(load_recipe("smoke", ["trainer.batch_size=2"]))
    output = run(
        untrained, *ONLY, f"trainer.memory_gb={memory.capacity_for(1.05 * max(two)) / 1e9}"
    )
    assert "2 passes x 2 samples" in output
    assert_same_training(untrained, smoke)


def test_a_vae_that_is_widened_in_fp16_has_an_estimate(smoke_xl):
    half, full = (
        memory.estimate_memory(load_recipe("smoke-xl", [f"trainer.precision={one}"]))
        for one in ("fp16", "fp32")
    )
    assert 0 < half.training < full.training


def test_a_stage_that_was_deleted_to_free_the_disk_is_not_work_that_is_left(copied):
    shutil.rmtree(copied / "encode")
    assert "nothing is left" in cli("doctor", copied, "--out", copied)[1]
