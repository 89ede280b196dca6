"""Ways to interrupt training, and to compare two runs of it."""

import os
import signal

import pytest

from scadapter.pipelines.runtime import stopping
from scadapter.pipelines.runtime.run_files import list_checkpoints, read_metrics
from scadapter.pipelines.training.callback import TrainingCallback
from tests.support.runs import QUIET, cli, weight_gap

ONLY = ("--only", "adapter")
TWO_ZERO_RANKS = ("trainer.strategy=deepspeed", "trainer.devices=2")


def column(folder, name):
    return [row.get(name) for row in read_metrics(folder / "adapter/metrics.csv")]


def assert_same_training(folder, straight):
    assert weight_gap(folder, straight) < 1e-5
    assert column(folder, "step") == list(range(1, 13))
    assert column(folder, "sample_checksum") == column(straight, "sample_checksum")
    logged = {name for row in read_metrics(straight / "adapter/metrics.csv") for name in row}
    for name in ("grad_norm", *(name for name in logged if name.startswith(("loss_", "val_")))):
        ours, theirs = ([value or 0 for value in column(f, name)] for f in (folder, straight))
        assert ours == pytest.approx(theirs, rel=1e-3), name


def stopped_at(folder, step, monkeypatch, *overrides, recipe="smoke", code=stopping.EXIT_CODE):
    after = TrainingCallback._after_step

    def signalling(callback):
        if callback.step + 1 == step:
            os.kill(os.getpid(), signal.SIGUSR1)
        return after(callback)

    with monkeypatch.context() as patch:
        patch.setattr(TrainingCallback, "_after_step", signalling)
        ended, output = cli("run", recipe, "--out", folder, QUIET, *ONLY, *overrides)
    assert (ended, max(list_checkpoints(folder / "adapter"))) == (code, step), output
