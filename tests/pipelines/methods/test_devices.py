"""Every stage and command on a second device, which refuses what CUDA refuses."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.pictures import fill_folder
from tests.support.runs import QUIET, weight_gap

ROOT = Path(__file__).parents[3]
PLUS = [
    *("styles.paintings.renderer=teacher", "styles.paintings.options.steps=2"),
    *("extractor.patch_statistics=4", "adapter.controlnet=true", "adapter.ema_decay=0.5"),
    *("adapter.features=live", "adapter.steps=2", "sampling.start=adain"),
    *("styles.paint=null", "styles.anime=null", "styles.violet=null"),
]


def on_device(*commands, before=""):
    script = f"import json, sys; from tests.support.second_device import *; {before}"
    script += "run_commands(json.loads(sys.argv[1]))"
    lines = json.dumps([list(map(str, command)) for command in commands])
    arguments = [sys.executable, "-c", script, lines]
    return subprocess.run(arguments, capture_output=True, text=True, cwd=ROOT, check=False)


@pytest.mark.parametrize(
    ("recipe", "settings", "on_cpu"),
    [("smoke", [], "smoke"), ("stydiff-smoke", [], "stydiff"), ("smoke-xl", PLUS, None)],
)
def test_every_stage_and_command_keeps_to_its_device(recipe, settings, on_cpu, request, tmp_path):
    out, photos, results = (
        tmp_path / "run",
        fill_folder(tmp_path / "photos", 2),
        tmp_path / "results",
    )
    folders = ["--content", photos, "--style", photos, "--adapter", out / "export"]
    metrics = ["--metrics=ssim,edges,cs,ss", "--size=32", "--out", tmp_path / "scores.json"]
    result = on_device(
        ["preflight", recipe, "--out", out, *settings],
        ["run", recipe, "--out", out, QUIET, *settings],
        ["stylize", *folders, "--out", results, "--mask", photos, "--omega=0.5"],
        ["evaluate", *folders, "--stylized", results, *metrics],
    )
    ends = re.findall(r"^(\w+): exit (\d), (\d+) operations", result.stdout, re.M)
    assert [(name, code) for name, code, _ in ends] == [
        (name, "0") for name in ("preflight", "run", "stylize", "evaluate")
    ], result.stderr[-4000:]
    assert all(int(operations) > 50 for *_, operations in ends)
    if on_cpu:
        assert weight_gap(out, request.getfixturevalue(on_cpu)) < 1e-3


def test_a_conditioner_that_is_calibrated_on_the_cpu_is_caught(tmp_path):
    sabotage = (
        "from scadapter.models.stydiff.networks import Conditioner; "
        "Conditioner.to = lambda network, *_, **__: network; "
    )
    result = on_device(["preflight", "stydiff-smoke", "--out", tmp_path], before=sabotage)
    assert "in calibrate" in result.stderr
    assert "Expected all tensors to be on the same device" in result.stderr
