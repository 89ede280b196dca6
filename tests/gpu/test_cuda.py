"""`make gpu-check`: the paths that only a GPU takes."""

import pytest
import torch
from lightning.pytorch.utilities import move_data_to_device
from torch.nn.attention import SDPBackend, sdpa_kernel

from scadapter import SCAdapterPipeline
from scadapter.models.scadapter.attention import KeyValue, kvs_attention
from scadapter.pipelines.stages.adapter import build_module
from tests.support.pictures import distance, picture
from tests.support.runs import context_of, run
from tests.support.training import column

pytestmark = pytest.mark.gpu
ONE_GPU = ("trainer.devices=1",)
EAGER = "trainer.compile=false"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    assert torch.cuda.is_available(), "There is no GPU here."
    folder = tmp_path_factory.mktemp("gpu") / "run"
    run(folder, *ONE_GPU, EAGER)
    return folder


@pytest.mark.parametrize(
    "settings",
    [
        ["trainer.strategy=deepspeed", "trainer.gradient_checkpointing=true"],
        ["trainer.precision=fp16", EAGER],
    ],
)
def test_compiled_and_fp16_training_follow_eager(trained, settings, tmp_path):
    run(tmp_path, *ONE_GPU, "--until=adapter", *settings)
    ours, eager = (column(folder, "loss_vanilla") for folder in (tmp_path, trained))
    assert ours == pytest.approx(eager, rel=0.05)


def test_a_step_does_not_make_the_host_wait(trained):
    module = build_module(context_of(trained, "adapter", EAGER)).cuda()
    optimiser = module.configure_optimizers()
    batch = move_data_to_device(
        module.load(int(module.schedule.has_consistency.argmax()), range(2)), "cuda"
    )
    try:
        for mode in ("default", "error"):  # The first step moves the noise schedule to the GPU.
            torch.cuda.set_sync_debug_mode(mode)
            module.training_step(batch)["loss"].backward()
            module.on_before_optimizer_step(optimiser)
            optimiser.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert optimiser.param_groups[0]["fused"]


@pytest.mark.parametrize("strength", [1.0, 0.4])
def test_kvs_takes_a_fused_kernel_also_with_a_bias(strength):
    query, *parts = (torch.randn(2, count, 320, device="cuda") for count in (4096, 77, 77, 4, 4))
    expected = kvs_attention(query, KeyValue(*parts[:2]), KeyValue(*parts[2:]), 8, strength)
    fused = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION]
    with sdpa_kernel(fused):
        ours = kvs_attention(query.half(), KeyValue(*parts[:2]), KeyValue(*parts[2:]), 8, strength)
    torch.testing.assert_close(ours.float(), expected, atol=1e-2, rtol=0)


@pytest.mark.parametrize(
    "placing", ["enable_model_cpu_offload", "enable_sequential_cpu_offload", "to"]
)
def test_a_gpu_draws_the_cpus_picture(trained, placing):
    pipe = SCAdapterPipeline.from_pretrained(trained / "export", "cpu")
    expected = pipe(picture(1), picture(2)).images[0]
    getattr(pipe, placing)(device="cuda")
    assert distance(pipe(picture(1), picture(2)).images[0], expected) < 1


def test_stydiff_in_half_precision_follows_fp32_and_a_gpu_draws_the_cpus_picture(tmp_path):
    for precision in ("fp32", "bf16", "fp16"):
        run(
            tmp_path / precision,
            *ONE_GPU,
            EAGER,
            f"trainer.precision={precision}",
            recipe="stydiff-smoke",
        )
        ours, exact = (column(tmp_path / name, "loss_diffusion") for name in (precision, "fp32"))
        assert ours == pytest.approx(exact, rel=0.1)
    pipe = SCAdapterPipeline.from_pretrained(tmp_path / "bf16/export", "cpu")
    expected = pipe(picture(1), picture(2)).images[0]
    assert distance(pipe.to("cuda")(picture(1), picture(2)).images[0], expected) < 1
