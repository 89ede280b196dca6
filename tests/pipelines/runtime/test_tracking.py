import os
import signal
import threading

import pytest
import wandb

from scadapter.configs.loading import load_recipe
from scadapter.pipelines.runtime import tracking
from tests.support import wandb_files
from tests.support.runs import STAGES, run, start, steps_logged, wait_for, weight_gap
from tests.support.training import column


def test_without_a_login_every_stage_logs_offline_in_one_group(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hunter2-hunter2")
    output = run(tmp_path, "wandb.mode=auto")
    assert output.count(f"wandb sync {tmp_path}/wandb/offline-*") == 1
    attempts = {stage: only for stage, (only,) in wandb_files.attempts(tmp_path).items()}
    assert attempts.keys() == set(STAGES)
    headers = [wandb_files.header(attempt) for attempt in attempts.values()]
    assert len({header.run_group for header in headers}) == 1
    assert len({header.run_id for header in headers}) == len(STAGES)
    assert "adapter" in {item.key for item in headers[0].config.update}

    def logged(stage):
        return {
            key.partition("/")[0] for row in wandb_files.history(attempts[stage]) for key in row
        }

    figures = {"loss_vanilla", "loss_consistency", "grad_norm", "samples_per_second", "data_wait"}
    assert logged("adapter") >= {*figures, "memory_gb", "val_vanilla", "samples"}
    assert logged("evaluate") >= {"scores", "transfers", "omega", "losses"}
    artifacts = [r.artifact for r in attempts["export"] if r.artifact.type == "model"]
    assert "adapter.safetensors" in {entry.path for entry in artifacts[0].manifest.contents}
    assert not any(
        b"hunter2" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()
    )


def test_a_failure_of_wandb_does_not_stop_training(smoke, untrained, monkeypatch):
    def fail(*_, **__):
        raise BrokenPipeError("the service has died")

    monkeypatch.setattr(wandb.Run, "log", fail)
    output = run(untrained, "--only", "adapter", "wandb.mode=offline")
    assert output.count("W&B failed, and the work goes on") == 1
    assert weight_gap(untrained, smoke) == 0


def test_a_hang_of_wandb_does_not_stop_training(smoke, untrained, monkeypatch):
    release = threading.Event()
    monkeypatch.setattr(tracking, "PATIENCE", 0.1)
    monkeypatch.setattr(wandb, "init", lambda **_: release.wait())
    run(untrained, "--only", "adapter", "wandb.mode=offline")
    release.set()
    assert weight_gap(untrained, smoke) == 0


def test_a_server_that_refuses_the_key_leads_to_offline(server, tmp_path, monkeypatch):
    monkeypatch.setattr(
        server.RequestHandlerClass, "do_POST", lambda r: r.reply(401), raising=False
    )
    monkeypatch.setenv("WANDB_BASE_URL", server.url)
    monkeypatch.setenv("WANDB_API_KEY", "5ec2e7" + "0" * 34)
    wandb.teardown()
    tracker = tracking.WandbTracker()
    tracker.start(load_recipe("smoke", ["wandb.mode=auto"]), tmp_path, "group", "adapter", "id")
    tracker.log({"loss": 1.5}, 1)
    tracker.finish()
    wandb.teardown()
    (attempt,) = wandb_files.attempts(tmp_path)["adapter"]
    assert [row["loss"] for row in wandb_files.history(attempt)] == [1.5]
    assert not any(b"5ec2e7" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


def test_a_killed_and_resumed_offline_run_has_each_step_once(untrained):
    settings = ["--only", "adapter", "wandb.mode=offline", "adapter.checkpoint_every=99"]
    process = start(untrained, *settings, "adapter.steps=999")
    wait_for(lambda: steps_logged(untrained) >= 8 or process.poll() is not None)
    os.killpg(process.pid, signal.SIGKILL)  # Steps after the last checkpoint are taken again.
    process.communicate()
    last = steps_logged(untrained) + 2
    run(untrained, *settings, f"adapter.steps={last}")
    (attempt,) = wandb_files.attempts(untrained)["adapter"]
    rows = wandb_files.history(attempt)
    assert [row["_step"] for row in rows] == list(range(1, last + 1))
    assert [row["loss_vanilla"] for row in rows] == pytest.approx(column(untrained, "loss_vanilla"))
    assert {"samples/path", "val_vanilla", "reference_gain"} <= rows[5].keys()
    assert len(list(untrained.glob("wandb/superseded/*/*.wandb"))) == 1
    assert list(untrained.glob("wandb/offline-run-*/files/media/images/*"))
    assert not list(untrained.glob("wandb/superseded/*/files/media"))
