import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from scadapter import SCAdapterPipeline
from scadapter.configs.errors import UserError
from scadapter.data.imaging.pixels import to_image, to_tensor
from scadapter.models.diffusion.sampling import sample, seeded
from scadapter.models.scadapter.adapter import Condition
from scadapter.pipelines.stages.adapter import build_module
from scadapter.pipelines.training.checkpoints import load_checkpoint
from tests.support.pictures import distance, picture
from tests.support.runs import context_of


@pytest.fixture(scope="module")
def pipe(smoke):
    return SCAdapterPipeline.from_pretrained(smoke / "export")


def test_a_moved_export_gives_the_picture_of_the_trained_module(either_run, tmp_path):
    context = context_of(either_run, "adapter")
    module, content, style = build_module(context), picture(1, (32, 32)), picture(2, (32, 32))

    def draw():
        own, reference = (
            module.encoders.clip.features(to_tensor(p)[None]) for p in (content, style)
        )
        condition = Condition.of(module.objective.extractors, own, reference, 0.8)
        prompt, text = module.adapter(condition.for_guidance()), module.backbone.encode_text([""])
        given = context.recipe.sampling, to_tensor(content)[None], text, seeded([3])
        return to_image(
            sample(module.backbone, *given, cross_attention_kwargs=prompt.as_kwargs())[0]
        )

    untrained = draw()
    last = load_checkpoint(either_run / "adapter/checkpoints/step-000000012.safetensors")
    module.adapter.load_state_dict(last.part("weights"))
    moved = shutil.copytree(either_run / "export", tmp_path / "elsewhere")
    result = SCAdapterPipeline.from_pretrained(moved)(content, style, omega=0.8, seed=3).images[0]
    assert distance(result, draw()) == 0
    assert distance(result, untrained) > 0.05


def test_the_export_holds_trained_weights_alone_under_their_layers_names(smoke):
    keys = set(load_file(smoke / "export/adapter.safetensors"))
    layer = "attentions.0.transformer_blocks.0.attn2"
    assert f"content.down_blocks.0.{layer}.to_k.weight" in keys
    assert f"style.up_blocks.2.{layer}.to_v.weight" in keys
    assert {"content_projector", "style_tokenizer.outer.weight"} <= keys
    assert len(keys) == 1 + 2 * 6 + 2 * 2 + 2 * 4  # Projector, tokenizers, down and up layers.


def test_every_control_has_an_effect_and_the_size_is_the_contents(pipe):
    content, style = picture(1, (75, 41)), picture(2)
    plain = pipe(content, style).images[0]
    assert plain.size == (75, 41)
    assert distance(plain, pipe(content, style).images[0]) == 0
    changes = [{"omega": 0.2}, {"seed": 1}, {"prompt": "a"}, {"preset": "tile"}]
    for change in [*changes, {"content_strength": 0.3}, {"style_strength": 0.3}]:
        assert distance(plain, pipe(content, style, **change).images[0]) > 0, change


def test_a_blend_does_not_depend_on_its_order(pipe):
    content, one, two = map(picture, range(3))
    blend = pipe(content, [one, two], weights=[1, 3]).images[0]
    assert distance(blend, pipe(content, [two, one], weights=[0.75, 0.25]).images[0]) < 0.01
    assert distance(blend, pipe(content, two).images[0]) > 0.01


def test_bf16_is_near_fp32(smoke, pipe):
    halved = SCAdapterPipeline.from_pretrained(smoke / "export", dtype=torch.bfloat16)
    pictures = [p(picture(1), picture(2)).images[0] for p in (pipe, halved)]
    assert 0 < distance(*pictures) < 6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"omega": 1.5}, "from 0 to 1"),
        ({"omega": float("nan")}, "from 0 to 1"),
        ({"weights": [0]}, "not all zero"),
        ({"weights": [1, 1]}, "one weight for each"),
        ({"style_strength": -1}, "negative"),
        ({"prompt": 3}, "one string"),
        ({"prompt": ["a", "b"], "mask": [picture()] * 3}, "one length"),
        ({"mask": picture(size=(90, 20))}, "content's shape"),
        ({"width": 64}, "content's size"),
        ({"control": "depth"}, "canny"),
        ({"num_inference_steps": 0}, "greater than"),
        ({"seed": None}, "whole number"),
        ({"preset": "tiles"}, "Did you mean tile"),
    ],
)
def test_a_bad_control_is_named(pipe, options, message):
    with pytest.raises(UserError, match=message):
        pipe(picture(), picture(), **options)


def test_an_adapter_for_another_backbone_is_refused(smoke, smoke_xl):
    with pytest.raises(UserError, match="trained for another backbone"):
        SCAdapterPipeline.from_pretrained(smoke / "export", backbone="standin:tiny-sdxl/backbone")


def test_a_damaged_newer_or_wrong_folder_is_named(copied):
    export = copied / "export"
    with pytest.raises(UserError, match=r"Did you mean .*export"):
        SCAdapterPipeline.from_pretrained(copied)
    (export / "adapter.safetensors").write_bytes(b"cut")
    with pytest.raises(UserError, match="Cannot load"):
        SCAdapterPipeline.from_pretrained(export)
    (export / "config.json").write_text(json.dumps({"version": 99}))
    with pytest.raises(UserError, match="format version 99"):
        SCAdapterPipeline.from_pretrained(export)
