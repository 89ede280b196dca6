"""What makes it fast changes no result. Nothing here is timed."""

import diffusers
import pytest
import torch
from peft import LoraConfig
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.real_models import write_few_step_lora
from scadapter import SCAdapterPipeline
from scadapter.configs.errors import UserError
from scadapter.configs.locations import local_path
from scadapter.configs.sampling import PresetConfig
from scadapter.models.diffusion import sampling
from scadapter.models.diffusion.caching import unet_blocks
from scadapter.models.diffusion.wrapping import is_compiled
from scadapter.pipelines.stages.adapter import build_module
from scadapter.pipelines.training.validation import validation_losses
from tests.support.pictures import distance, picture
from tests.support.runs import context_of

CONTENT, STYLE = picture(1, (32, 32)), picture(2)


@pytest.fixture
def pipe(either_run):
    return SCAdapterPipeline.from_pretrained(either_run / "export")


class Counting:
    """A backend for torch.compile that counts its graphs, and runs them as they are."""

    def __init__(self):
        torch.compiler.reset()
        self.graphs = 0

    def __call__(self, graph, _):
        self.graphs += 1
        return graph


@pytest.mark.parametrize("prompt", ["", "a cat"])
def test_the_shortcuts_save_operations_and_change_no_picture(pipe, prompt, monkeypatch):
    def draw():
        with FlopCounterMode(display=False) as counter:
            images = pipe([CONTENT, CONTENT.rotate(90)], STYLE, prompt=prompt, output_type="pt")
        return images.images, counter.get_total_flops()

    short, fewer = draw()
    for name in ("controlnet_caches", "unet_caches"):
        monkeypatch.setattr(sampling, name, lambda *_: ())
    plain, operations = draw()
    assert (short - plain).abs().mean() < 1e-4
    assert fewer < (1 if prompt or pipe.backbone.is_xl else 0.92) * operations
    assert not any(map(is_compiled, pipe.unet.modules()))  # No wrapper is left.


def test_prompts_are_encoded_as_diffusers_encodes_them(pipe):
    backbone, prompts = pipe.backbone, ["a cat", "a much longer prompt than has room"]
    options = {"device": "cpu", "num_images_per_prompt": 1, "do_classifier_free_guidance": False}
    theirs, ours = backbone.pipe.encode_prompt(prompts, **options), backbone.encode_text(prompts)
    assert torch.equal(ours.tokens, theirs[0])
    assert not backbone.is_xl or torch.equal(ours.pooled, theirs[2])


def test_the_few_step_lora_acts_only_in_its_preset_beside_the_users_own(pipe, either_run, tmp_path):
    def users_pipeline():
        folder = local_path(pipe.settings.models.backbone)
        torch.manual_seed(0)
        mine = diffusers.AutoPipelineForText2Image.from_pretrained(folder)
        mine.unet.add_adapter(
            LoraConfig(r=2, target_modules=["to_q"], init_lora_weights=False), "own"
        )
        mine.set_adapters("own", 0.5)
        return mine

    def loaded(mine, lora):
        styler = SCAdapterPipeline.from_pipe(mine, either_run / "export")
        fast = PresetConfig(steps=2, scheduler="lcm", guidance=1, lora=lora)
        styler.settings = styler.settings.model_copy(update={"presets": {"fast": fast}})
        return lambda preset: styler(CONTENT, STYLE, preset=preset).images[0], styler

    write_few_step_lora(pipe.unet, tmp_path, scale=0.3)
    mine, by_hand = users_pipeline(), users_pipeline()
    keys = mine.unet.state_dict().keys()
    draw, styler = loaded(mine, str(tmp_path))
    before, fast = draw("default"), draw("fast")
    assert distance(draw("default"), before) == distance(draw("fast"), fast) == 0
    without = loaded(by_hand, None)[0]
    assert distance(without("fast"), fast) > 0.5
    by_hand.load_lora_weights(
        tmp_path, weight_name="pytorch_lora_weights.safetensors", adapter_name="lcm"
    )
    by_hand.set_adapters(["own", "lcm"], [0.5, 1])
    assert distance(without("fast"), fast) < 0.02
    mine.fuse_lora(adapter_names=["own"])
    with pytest.raises(UserError, match="unload_lora_weights"):
        draw("fast")
    styler.unload()
    assert (mine.get_list_adapters(), mine.get_active_adapters()) == ({"unet": ["own"]}, ["own"])
    assert mine.unet.state_dict().keys() == keys


def gradients(module, steps):
    module.zero_grad()
    for step in steps:
        module.training_step(module.load(step, range(2)))["loss"].backward()
    return [weight.grad for weight in module.parameters()]


def test_training_compiles_to_one_graph_for_each_bucket_and_keeps_its_gradients(either_run):
    module, backend = build_module(context_of(either_run, "adapter")), Counting()
    steps = [0, 1, int(module.schedule.has_consistency.argmax())]
    eager = gradients(module, steps)
    module.backbone.compile_training(backend=backend)
    assert_close(gradients(module, steps), eager)
    torch.no_grad()(validation_losses)(module, module.adapter)
    batches = [*module.load(step, range(2)).by_term.values() for step in steps]
    assert backend.graphs == len({batch.draws["noise"].shape for batch in batches})


def test_sampling_compiles_once_for_any_images_omega_and_strength(smoke):
    pipe, backend = SCAdapterPipeline.from_pretrained(smoke / "export"), Counting()
    eager = pipe(CONTENT, STYLE, style_strength=0.5).images[0]
    pipe.compile(backend=backend, fullgraph=True)
    assert distance(pipe(CONTENT, STYLE, style_strength=0.5).images[0], eager) < 0.02
    pipe(picture(3, (32, 32)), picture(4), omega=0.3, seed=2, prompt="a", style_strength=0.7)
    assert backend.graphs == len(unet_blocks(pipe.unet))


def test_a_training_step_never_reads_a_tensor_on_the_host(either_run):
    """On a GPU, each of these would make the host wait."""
    reading = ("_local_scalar_dense", "nonzero", "equal", "is_nonzero", "masked_select")

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, operation, _, arguments=(), options=None):
            seen.add(operation.overloadpacket.__name__)
            return operation(*arguments, **options or {})

    seen, module = set(), build_module(context_of(either_run, "adapter"))
    batch = module.load(int(module.schedule.has_consistency.argmax()), range(2))
    optimiser = module.configure_optimizers()
    with Watching():
        module.training_step(batch)["loss"].backward()
        module.on_before_optimizer_step(optimiser)
    assert "convolution_backward" in seen
    assert not seen.intersection(reading)
