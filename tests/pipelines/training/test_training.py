import dataclasses
import math
import os
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from diffusers.optimization import get_scheduler
from safetensors.torch import load_file
from torch.testing import assert_close

from scadapter.configs.loading import load_recipe
from scadapter.data.datasets.dropout import Dropout
from scadapter.models.diffusion.noising import NoisedBatch, denoising_loss
from scadapter.pipelines.methods.scadapter.module import SCAdapterModule
from scadapter.pipelines.runtime import stopping
from scadapter.pipelines.runtime.run_files import list_checkpoints
from scadapter.pipelines.stages import adapter as stage
from scadapter.pipelines.training.batch_plan import split_batch
from scadapter.pipelines.training.checkpoints import load_checkpoint
from scadapter.pipelines.training.learning_rate import rate_schedule
from scadapter.pipelines.training.loss_scale import LossScale
from tests.support.runs import (
    command,
    context_of,
    refused,
    run,
    start,
    steps_logged,
    wait_for,
    weight_gap,
)
from tests.support.training import ONLY, TWO_ZERO_RANKS, assert_same_training, column, stopped_at


def parts(folder, *overrides):
    context = context_of(folder, "adapter", *overrides)
    module = stage.build_module(context)
    return module, module.batches, module.schedule


def first_batches(batches, schedule):
    batches = dataclasses.replace(batches, dropout=Dropout())
    vanilla, triplets, _ = schedule.samples(int(schedule.has_consistency.argmax()), range(4))
    return batches.vanilla(vanilla, range(4)), batches.consistency(triplets, range(4))


def test_cached_and_live_losses_agree(either_run):
    losses = []
    for features in ("cached", "live"):
        module, batches, schedule = parts(either_run, f"adapter.features={features}")
        both = first_batches(batches, schedule)
        assert ("pixels" in both[0].target) == (features == "live")
        losses.append([module._loss(module.adapter, batch) for batch in both])
    assert_close(*losses, atol=1e-4, rtol=0)


def test_every_trained_weight_gets_a_gradient_from_each_term(either_run):
    module, batches, schedule = parts(either_run)
    for batch in first_batches(batches, schedule):
        module.zero_grad()
        module._loss(module.adapter, batch).mean().backward()
        assert [name for name, w in module.named_parameters() if not w.grad.any()] == []


def test_no_frozen_weight_moves_and_every_trained_one_does(untrained, monkeypatch):
    built, build = [], stage.build_module
    monkeypatch.setattr(stage, "build_module", lambda c: built.append(build(c)) or built[-1])
    run(untrained, *ONLY, "adapter.features=live", "adapter.weight_decay=0")
    fresh = build(context_of(untrained, "adapter"))

    def frozen(module):
        pipe, encoders = module.backbone.pipe, module.encoders
        networks = (pipe.unet, pipe.text_encoder, encoders.vae, encoders.clip._visual)
        return [*(network.state_dict() for network in networks), module.objective.extractors[:2]]

    assert_close(frozen(built[0]), frozen(fresh), atol=0, rtol=0)
    trained = built[0].state_dict()
    assert not any(
        torch.equal(weight, trained[name]) for name, weight in fresh.state_dict().items()
    )


def test_the_consistency_term_fires_on_30_percent_of_steps(smoke):
    schedule = parts(smoke, "adapter.steps=3000")[2]
    fired = [bool(schedule.samples(step, range(1)).consistency) for step in range(3000)]
    assert sum(fired) / 3000 == pytest.approx(0.3, abs=0.025)
    assert [loss is not None for loss in column(smoke, "loss_consistency")] == fired[:12]


def test_a_batch_has_one_bucket_and_an_epoch_every_image_once(smoke_xl):
    _, batches, schedule = parts(smoke_xl, "adapter.steps=40")
    seen = {}
    for step in range(40):
        batch = batches.vanilla(schedule.samples(step, range(4)).vanilla, range(4))
        (size,) = {tuple(time_ids[4:].tolist()) for time_ids in batch.target["frame"]}
        assert batch.target["moments"].shape[-2:] == (size[0] // 4, size[1] // 4)
        seen.setdefault(size, []).extend(batch.keys)
    assert len(seen) > 1
    assert sum(len(set(keys)) for keys in seen.values()) == 20
    assert all(len(set(keys[: len(set(keys))])) == len(set(keys)) for keys in seen.values())


def test_renderings_join_the_vanilla_stream_by_their_share(smoke):
    schedule = parts(smoke, "adapter.steps=100", "adapter.rendering_share=0.25")[2]
    assert sum(hasattr(schedule.samples(n, range(1)).vanilla[0], "style") for n in range(100)) == 25


@pytest.mark.parametrize(("processes", "size", "passes"), [(1, 8, 8), (4, 8, 2), (16, 4, 1)])
def test_accumulation_follows_from_the_global_batch(processes, size, passes):
    layout = split_batch(load_recipe("sd15", ["trainer.batch_size=10"]), processes)
    assert layout == (size, passes)
    slots = [s for rank in range(processes) for n in range(passes) for s in layout.slots(rank, n)]
    assert slots == list(range(64))


def test_accumulation_workers_and_checkpointing_change_nothing(smoke, untrained):
    settings = ["trainer.batch_size=1", "trainer.workers=2", "trainer.gradient_checkpointing=true"]
    run(untrained, *ONLY, *settings)
    assert_same_training(untrained, smoke)
    assert column(smoke, "learning_rate")[:5] == pytest.approx([2.5e-5, 5e-5, 7.5e-5, 1e-4, 1e-4])


def test_two_deepspeed_ranks_match_one_process(smoke, untrained):
    run(untrained, *ONLY, *TWO_ZERO_RANKS, "trainer.batch_size=1")
    assert_same_training(untrained, smoke)


def test_deepspeed_clips_accumulated_gradients_as_one_pass_does(untrained, tmp_path):
    settings = [*ONLY, "adapter.max_grad_norm=0.05"]  # Some steps are over it, and some under.
    plain = shutil.copytree(untrained, tmp_path / "plain")
    run(plain, *settings)
    assert min(column(plain, "grad_norm")) < 0.05 < max(column(plain, "grad_norm"))
    run(untrained, *settings, "trainer.strategy=deepspeed", "trainer.batch_size=1")
    assert_same_training(untrained, plain)


def test_torchrun_takes_every_stage_through_ddp(smoke, tmp_path):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    launcher += [f"--master-port={20000 + os.getpid() % 10000}"]
    arguments = [sys.executable, *launcher, *command(tmp_path)[1:]]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    result = subprocess.run(arguments, capture_output=True, text=True, env=environment, check=False)
    assert "on ddp; a batch is 2 processes" in result.stderr
    assert result.returncode == 0, result.stderr
    assert_same_training(tmp_path, smoke)


def test_stopped_on_one_process_and_resumed_on_two_deepspeed_ranks(smoke, untrained, monkeypatch):
    stopped_at(untrained, 5, monkeypatch)
    run(untrained, *ONLY, *TWO_ZERO_RANKS)
    assert_same_training(untrained, smoke)


def test_stopped_on_two_deepspeed_ranks_and_resumed_on_one_process(smoke, untrained):
    """SIGTERM goes to every process, the loaders' workers too, as it does under SLURM."""
    process = start(untrained, *ONLY, *TWO_ZERO_RANKS, "trainer.workers=1", "adapter.steps=500")
    wait_for(lambda: steps_logged(untrained) >= 2 or process.poll() is not None)
    os.killpg(process.pid, signal.SIGTERM)
    output = process.communicate()[0]
    assert process.returncode == stopping.EXIT_CODE, output
    assert max(list_checkpoints(untrained / "adapter")) == steps_logged(untrained) < 12
    run(untrained, *ONLY)
    assert_same_training(untrained, smoke)


def trained_twice(untrained, tmp_path, monkeypatch, *settings):
    """Train the run straight through. Returns a copy of it that was stopped and resumed."""
    resumed = shutil.copytree(untrained, tmp_path / "resumed")
    run(untrained, *ONLY, *settings)
    stopped_at(resumed, 7, monkeypatch, *settings)
    run(resumed, *ONLY, *settings)
    return resumed


def test_crops_resume_exactly_and_change_the_weights(smoke, untrained, tmp_path, monkeypatch):
    resumed = trained_twice(untrained, tmp_path, monkeypatch, "adapter.crop_probability=0.5")
    assert weight_gap(resumed, untrained) == 0 < weight_gap(untrained, smoke)


def test_ema_is_the_running_average_is_exported_and_resumes_exactly(
    untrained, monkeypatch, tmp_path
):
    ema = ["adapter.ema_decay=0.5", "adapter.checkpoint_every=1"]
    assert weight_gap(trained_twice(untrained, tmp_path, monkeypatch, *ema), untrained) == 0
    checkpoints = list_checkpoints(untrained / "adapter")
    assert list(checkpoints) == [6, 10, 11, 12]  # The best so far, and the latest three.
    before, last = load_checkpoint(checkpoints[11]), load_checkpoint(checkpoints[12])
    expected = {k: (v + last.part("weights")[k]) / 2 for k, v in before.part("ema").items()}
    exported = load_file(untrained / "adapter/weights.safetensors")
    assert_close(exported, expected, atol=1e-7, rtol=1e-7)
    assert len(last.tensors) == 4 * len(exported)  # Nothing frozen is in a checkpoint.


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data[:-9] + bytes(9)])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(smoke, untrained, monkeypatch, damage):
    stopped_at(untrained, 5, monkeypatch)
    newest = list_checkpoints(untrained / "adapter")[5]
    newest.write_bytes(damage(newest.read_bytes()))
    output = run(untrained, *ONLY)
    assert f"{newest} is damaged" in output
    assert "from step 4" in output
    assert weight_gap(untrained, smoke) == 0


@pytest.mark.parametrize("part", ["validation_losses", "sample_grid"])
def test_a_validation_that_fails_costs_no_step(part, smoke, untrained, monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patch:
        patch.setattr(f"scadapter.pipelines.training.callback.{part}", fail)
        assert "out of memory" in refused(untrained, *ONLY)
    assert max(list_checkpoints(untrained / "adapter")) == steps_logged(untrained) == 6
    assert "from step 6" in run(untrained, *ONLY)
    assert weight_gap(untrained, smoke) == 0


def test_a_non_finite_loss_stops_the_run_and_is_never_saved(smoke, untrained, monkeypatch):
    loss = SCAdapterModule._loss
    with monkeypatch.context() as patch:
        poison = lambda: math.nan if steps_logged(untrained) else 1  # noqa: E731
        patch.setattr(SCAdapterModule, "_loss", lambda *arguments: loss(*arguments) * poison())
        assert "loss_vanilla is not finite by step 8" in refused(
            untrained, "adapter.log_every=5", "adapter.validate_every=99"
        )
    assert list(list_checkpoints(untrained / "adapter")) == [4]
    run(untrained)
    assert weight_gap(untrained, smoke) == 0


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_keeps_clip_and_the_adapter_in_fp32_under_deepspeed(
    precision, smoke, untrained, monkeypatch
):
    dtypes, loss = set(), SCAdapterModule._loss

    def spy(module, adapter, batch, crop):
        seen = (
            module.objective.extractors.style(module.encoders.features(batch.target)),
            module.encoders.clip.projector,
            *adapter.parameters(),
        )
        dtypes.add((module.backbone.unet.dtype, *{tensor.dtype for tensor in seen}))
        return loss(module, adapter, batch, crop)

    monkeypatch.setattr(SCAdapterModule, "_loss", spy)
    settings = ["trainer.strategy=deepspeed", "adapter.features=live", "adapter.steps=4"]
    run(untrained, *ONLY, *settings, f"trainer.precision={precision}")
    assert dtypes == {({"bf16": torch.bfloat16, "fp16": torch.float16}[precision], torch.float32)}
    for name in ("loss_vanilla", "grad_norm"):
        assert column(untrained, name) == pytest.approx(column(smoke, name)[:4], rel=0.05)


@pytest.mark.parametrize("strategy", ["auto", "deepspeed"])
def test_an_fp16_overflow_skips_the_step_and_lowers_the_scale(strategy, untrained, monkeypatch):
    monkeypatch.setattr(LossScale, "INITIAL", 2.0**27)
    run(untrained, *ONLY, "trainer.precision=fp16", f"trainer.strategy={strategy}")
    last = load_checkpoint(list_checkpoints(untrained / "adapter")[12])
    skipped = 12 - last.counters["updates"]
    assert 0 < skipped < 12
    assert last.counters["loss_scale"] == 2.0 ** (27 - skipped)
    assert all(tensor.isfinite().all() for tensor in last.tensors.values())


def test_a_run_whose_training_shards_are_uploaded_gives_the_same_weights(smoke, tmp_path):
    storage = [f"storage.url=file://{tmp_path}/bucket", f"storage.cache={tmp_path}/cache"]
    run(tmp_path / "run", "--until", "adapter", *storage)
    assert not list(tmp_path.glob("run/*/train-*.tar"))
    assert weight_gap(tmp_path / "run", smoke) == 0


def test_training_from_remote_shards_gives_the_same_weights(smoke, untrained, server, tmp_path):
    server.serve_folder(untrained, "encode/train-*.tar")
    for path in untrained.glob("encode/train-*.tar"):
        path.unlink()
    assert "set storage.url" in refused(untrained, *ONLY)
    storage = [f"storage.url={server.url}", f"storage.cache={tmp_path / 'cache'}"]
    run(untrained, *ONLY, *storage, "trainer.workers=2")
    assert list(server.hits.values()) == [1, 1, 1]
    assert weight_gap(untrained, smoke) == 0


def test_training_goes_on_without_a_compiler_and_its_cache_is_in_the_run(smoke, untrained):
    environment = {k: v for k, v in os.environ.items() if k != "TORCHINDUCTOR_CACHE_DIR"}
    arguments = command(untrained, *ONLY, "trainer.compile=true")
    result = subprocess.run(
        arguments,
        capture_output=True,
        text=True,
        env=environment | {"CXX": "/no/compiler"},
        check=False,
    )
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("torch.compile failed, so training goes on without it") == 1
    assert (untrained / "compile-cache/node-0").is_dir()
    assert weight_gap(untrained, smoke) == 0


@pytest.mark.parametrize("name", ["cosine", "linear", "constant_with_warmup"])
def test_a_schedule_is_diffusers_own(name):
    settings = load_recipe("smoke", [f"adapter.lr_schedule={name}"]).adapter
    optimiser, rate = (
        torch.optim.SGD([torch.zeros(())], settings.learning_rate),
        rate_schedule(settings),
    )
    scheduler = get_scheduler(name, optimiser, num_warmup_steps=4, num_training_steps=12)
    for step in range(12):
        assert rate(step) == scheduler.get_last_lr()[0]
        optimiser.step()
        scheduler.step()


def test_a_schedule_and_min_snr_resume_exactly(smoke, untrained, tmp_path, monkeypatch):
    settings = ["adapter.lr_schedule=cosine", "adapter.snr_gamma=0.5"]
    resumed = trained_twice(untrained, tmp_path, monkeypatch, *settings)
    assert weight_gap(resumed, untrained) == 0
    assert column(resumed, "learning_rate")[8] == pytest.approx(5e-5)
    assert sum(column(resumed, "loss_vanilla")) < 0.9 * sum(column(smoke, "loss_vanilla"))
    assert "depend on it" in refused(resumed, *settings, "adapter.steps=20")


@pytest.mark.parametrize("kind", ["epsilon", "v_prediction", "sample"])
def test_min_snr_weighs_each_sample_as_its_paper_does(kind, smoke):
    backbone = context_of(smoke, "adapter").load_backbone()
    backbone.noise_schedule.register_to_config(prediction_type=kind)
    timesteps, text = torch.tensor([10, 900]), backbone.encode_text(["", ""])
    batch = NoisedBatch(*torch.randn(2, 2, 4, 8, 8), timesteps, text, torch.zeros(2, 6))
    signal = backbone.noise_schedule.alphas_cumprod[timesteps]
    snr = signal / (1 - signal)
    expected = snr.clamp(max=5) / {"epsilon": snr, "v_prediction": snr + 1, "sample": 1}[kind]
    weighted, plain = (
        denoising_loss(backbone, one) for one in (batch._replace(snr_gamma=5), batch)
    )
    assert_close(weighted / plain, expected, rtol=1e-4, atol=0)


def test_a_closed_pipe_stops_nothing_and_a_hang_up_saves(untrained):
    hearing = lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL)  # noqa: E731 - even under nohup
    process = start(
        untrained, *ONLY, "adapter.steps=9999", "adapter.checkpoint_every=9999", preexec_fn=hearing
    )
    process.stdout.close()
    wait_for(lambda: steps_logged(untrained) >= 2 or process.poll() is not None)
    process.send_signal(signal.SIGHUP)
    assert process.wait() == stopping.EXIT_CODE
    assert max(list_checkpoints(untrained / "adapter")) == steps_logged(untrained)


def test_ranks_save_and_stop_when_their_launcher_is_killed(untrained):
    process = start(untrained, *ONLY, "trainer.devices=2", "adapter.steps=9999")
    wait_for(lambda: steps_logged(untrained) >= 2 or process.poll() is not None)
    process.kill()
    assert "stopped and saved" in process.communicate(timeout=120)[0]
    assert max(list_checkpoints(untrained / "adapter")) == steps_logged(untrained)
