"""`make faults`: SIGKILL at random moments, and a full disk, must not change the export."""

import itertools
import multiprocessing
import os
import random
import shutil
import signal
import subprocess
import threading
import time
from collections import Counter

import pytest
from tqdm import tqdm
from tqdm.auto import tqdm as tqdm_auto

from tests.support.runs import QUIET, STAGES, cli, run, start, steps_logged, wait_for, weight_gap

pytestmark = pytest.mark.faults
EXPORT = "export/adapter.safetensors"
KILLS_IN_EACH_STAGE = 5


def current_stage(folder):
    return next((name for name in STAGES if not (folder / name / "manifest.json").exists()), None)


def assert_like(folder, clean):
    for name in (EXPORT, "evaluate/metrics.json"):
        assert (folder / name).read_bytes() == (clean / name).read_bytes()
    assert not list(folder.rglob(".partial-*"))


def forked(folder, stage):
    """A fork has the libraries loaded, so a kill falls in the work and not in the imports."""
    process = multiprocessing.get_context("fork").Process(
        target=run, args=(folder, "--until", stage)
    )
    process.start()
    return process


def test_kills_across_all_stages(smoke, tmp_path):
    for bar in (tqdm, tqdm_auto):  # Forks share their usual lock, and one may die holding it.
        bar.set_lock(threading.RLock())
    seconds = {}
    for name in STAGES:
        began = time.monotonic()
        forked(tmp_path / "timed", name).join()
        seconds[name] = time.monotonic() - began
    rng, kills = random.Random(0), Counter()
    for number in itertools.count(1):
        folder = tmp_path / str(number)
        while stage := current_stage(folder):
            process = forked(folder, stage)
            process.join(rng.uniform(0, seconds[stage]))
            process.kill()
            process.join()
            assert process.exitcode in (0, -signal.SIGKILL)
            kills[stage] += process.exitcode != 0 and current_stage(folder) == stage
        assert_like(folder, smoke)
        if min(kills[name] for name in STAGES) >= KILLS_IN_EACH_STAGE:
            break
    print(f"\n{kills.total()} kills in {number} runs: {dict(kills)}")


def test_kills_of_deepspeed_ranks(untrained, tmp_path):
    settings = ["--only", "adapter", "adapter.steps=60", "adapter.validate_every=60"]
    clean = shutil.copytree(untrained, tmp_path / "clean")
    run(clean, *settings)
    rng, zero = random.Random(0), ["trainer.strategy=deepspeed", "trainer.devices=2"]
    for goal in (6, 18, 30):
        process = start(untrained, *settings, *zero)
        wait_for(lambda goal=goal: steps_logged(untrained) >= goal)
        time.sleep(rng.uniform(0, 0.3))
        os.killpg(process.pid, signal.SIGKILL)
        process.communicate()
    run(untrained, *settings, *zero)
    print(f"\n3 kills of both ranks: the weights differ by {weight_gap(untrained, clean):.1e}")
    assert weight_gap(untrained, clean) < 1e-5


@pytest.mark.parametrize(("logging", "growth"), [(QUIET, 24), ("wandb.mode=offline", 200)])
def test_a_disk_that_fills_again_and_again(smoke, tmp_path, logging, growth):
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=4k", "none", tmp_path], check=False
    ).returncode:
        pytest.skip("mounting a small disk needs root")
    try:
        failures = Counter()
        for kilobytes in itertools.count(4, growth):
            subprocess.run(["mount", "-o", f"remount,size={kilobytes}k", tmp_path], check=True)
            code, output = cli("run", "smoke", "--out", tmp_path / "run", logging)
            if code == 0:
                break
            assert "error: The disk is full" in output, output
            failures[current_stage(tmp_path / "run")] += 1
        assert_like(tmp_path / "run", smoke)
        print(f"\n{failures.total()} full disks with {logging}: {dict(failures)}")
        assert len(failures) >= 4
    finally:
        subprocess.run(["umount", "--lazy", tmp_path], check=True)
