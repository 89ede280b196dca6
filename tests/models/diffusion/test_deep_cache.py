"""Steps that reuse or share work, against diffusers' own pipeline with the same done by hand."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from scadapter import SCAdapterPipeline
from scadapter.configs.sampling import SamplingConfig
from scadapter.models.diffusion import sampling
from scadapter.models.diffusion.caching import unet_blocks
from tests.support.pictures import picture

CONTENTS, STYLE = [picture(1, (32, 32)), picture(3, (32, 32))], picture(2)


@pytest.fixture
def pipe(either_run):
    return SCAdapterPipeline.from_pretrained(either_run / "export")


def draw(pipe, prompt="", **changes):
    """Returns the last latents, which are not rounded, and the operations that they took."""

    def remember(_pipe, _step, _timestep, tensors):
        seen.append(tensors["latents"])
        return tensors

    seen, own = [], pipe.settings
    preset = own.sampling.model_copy(update={"steps": 5, "guidance": 6} | changes)
    pipe.settings = own.model_copy(update={"sampling": preset})
    with FlopCounterMode(display=False) as counter:
        pipe(CONTENTS, STYLE, prompt=prompt, callback_on_step_end=remember)
    pipe.settings = own
    return seen[-1], counter.get_total_flops()


def without_shortcuts(monkeypatch):
    monkeypatch.setattr(sampling, "wrapped", lambda *_: torch.no_grad())


def gap(ours, theirs):
    return float((ours - theirs).norm() / theirs.norm())


@pytest.mark.parametrize("prompt", ["", "a cat"])
def test_it_gives_what_hooks_give_with_fewer_operations(pipe, prompt, monkeypatch):
    ours, fewer = draw(pipe, prompt, cache_interval=2)
    whole, operations = draw(pipe, prompt)
    assert fewer < 0.85 * operations
    without_shortcuts(monkeypatch)
    done, kept = [], {}

    def stale_at_odd_steps(module, _, output):
        if len(done) % 2 == 0:
            kept[module] = output
        return kept[module]

    pipe.unet.register_forward_hook(lambda *_: done.append(1))
    for module in [*list(unet_blocks(pipe.unet).values())[1:-1], *pipe._controlnets.values()]:
        module.register_forward_hook(stale_at_odd_steps)
    by_hand = draw(pipe, prompt)[0]
    assert gap(ours, by_hand) < 1e-5 < 1e-4 < gap(ours, whole)


def test_an_adapter_in_the_up_blocks_alone_runs_the_rest_once(smoke, monkeypatch):
    pipe, sizes = SCAdapterPipeline.from_pretrained(smoke / "export"), []
    pipe.unet.mid_block.register_forward_hook(lambda *given: sizes.append(len(given[-1])))
    draw(pipe)
    assert sizes == [4] * 5
    pipe.adapter.content.layers.clear()
    ours = draw(pipe)[0]
    draw(pipe, "a cat")
    assert sizes[5:] == [2] * 5 + [4] * 5
    without_shortcuts(monkeypatch)
    assert gap(ours, draw(pipe)[0]) < 1e-5


def test_compiled_blocks_are_reused_too(smoke):
    pipe, cheap = SCAdapterPipeline.from_pretrained(smoke / "export"), {"cache_interval": 2}
    eager = draw(pipe, **cheap)[0]
    pipe.compile(backend="eager")
    assert gap(draw(pipe, **cheap)[0], eager) < 1e-5 < gap(draw(pipe)[0], eager)


@pytest.mark.parametrize(
    ("steps", "interval", "whole"), [(5, 2, [0, 2, 4]), (6, 2, [0, 1, 3, 5]), (6, 3, [0, 2, 5])]
)
def test_the_first_and_the_last_step_are_whole(steps, interval, whole):
    settings = SamplingConfig(cache_interval=interval)
    assert [step for step in range(steps) if settings.is_whole(step, steps)] == whole
