"""A StyDiff export, through the same pipeline and commands as SCAdapter's."""

import shutil

import accelerate
import diffusers
import pytest
import torch
from PIL import Image
from torch.testing import assert_close

from scadapter import SCAdapterPipeline
from scadapter.configs.errors import UserError
from scadapter.configs.locations import local_path
from scadapter.pipelines.standins.builders import save_timm
from tests.support.pictures import distance, fill_folder, picture
from tests.support.runs import cli, refused

CONTENT, STYLE, OTHER = picture(1), picture(2, (40, 70)), picture(3)


@pytest.fixture(scope="module")
def export(stydiff, tmp_path_factory):
    """With a condition that is strong enough to show, which 12 steps do not give."""
    pipe, folder = (
        SCAdapterPipeline.from_pretrained(stydiff / "export"),
        tmp_path_factory.mktemp("x"),
    )
    torch.manual_seed(0)
    for name, weight in pipe.adapter.named_parameters():
        if "exits" in name:
            weight.normal_(0, 0.5)
    pipe.save_pretrained(folder)
    return folder


@pytest.fixture
def pipe(export):
    return SCAdapterPipeline.from_pretrained(export)


def draw(pipe, style=STYLE, **options):
    return pipe(CONTENT, style, **options).images[0]


def test_at_strength_0_the_style_is_the_contents_own(pipe):
    own = draw(pipe, CONTENT)
    assert distance(draw(pipe, style_strength=0), own) < 0.02
    assert distance(draw(pipe, omega=0), own) < 0.02
    assert 0.02 < distance(draw(pipe, style_strength=0.5), own) < distance(draw(pipe), own)


def test_the_order_of_references_and_the_batch_change_nothing(pipe):
    blend = draw(pipe, [STYLE, OTHER], weights=[3, 1])
    assert distance(blend, draw(pipe, [OTHER, STYLE], weights=[1, 3])) < 0.02
    assert distance(blend, draw(pipe)) > 0.02
    contents = [CONTENT, OTHER, picture(4, (131, 37))]
    for content, result in zip(contents, pipe(contents, STYLE).images, strict=True):
        assert distance(result, pipe(content, STYLE).images[0]) < 0.02
        assert result.size == content.size


def test_nothing_of_a_styles_layout_is_kept(pipe):
    described = pipe.image_encoder(torch.rand(1, 3, 32, 48), content=False, style=True)
    assert [value.shape[-2:] for value in described.values()] == [(1, 1)] * 4


def test_guidance_acts_on_the_prompt_alone(pipe):
    assert distance(draw(pipe, guidance_scale=5), draw(pipe)) < 0.05
    assert distance(draw(pipe, guidance_scale=5, prompt="a"), draw(pipe, prompt="a")) > 0.05


def test_a_controlnets_residuals_are_added_to_ours(pipe):
    (ours,) = (attention := pipe.image_prompt(CONTENT, STYLE, guided=False)).values()
    *down, middle = map(torch.randn_like, ours)
    inputs = torch.randn(1, 4, *down[0].shape[2:]), 500, pipe.backbone.encode_text([""]).tokens

    def predict(down, middle, **more):
        added = {"down_block_additional_residuals": down, "mid_block_additional_residual": middle}
        return pipe.unet(*inputs, **added, **more).sample

    summed = [one + other for one, other in zip(ours, [*down, middle], strict=True)]
    expected = predict(summed[:-1], summed[-1])
    assert_close(predict(down, middle, cross_attention_kwargs=attention), expected)


def test_it_loads_into_a_users_pipeline_and_unloads_exactly(pipe, export):
    mine = diffusers.DiffusionPipeline.from_pretrained(local_path(pipe.settings.models.backbone))
    options = {"height": 32, "width": 32, "num_inference_steps": 2, "output_type": "pt"}

    def own(**more):
        return mine("a", generator=torch.manual_seed(0), **options, **more).images

    before = own()
    styler = SCAdapterPipeline.from_pipe(mine, export)
    assert distance(draw(styler), draw(pipe)) < 0.02
    assert torch.equal(own(), before)
    square = styler.image_prompt(picture(1, (50, 50)), STYLE)
    assert not torch.equal(own(cross_attention_kwargs=square), before)
    with pytest.raises(UserError, match="size"):
        own(cross_attention_kwargs=styler.image_prompt(CONTENT, STYLE))
    styler.unload()
    assert not mine.unet._forward_pre_hooks
    assert torch.equal(own(), before)


@pytest.mark.parametrize("kind", ["model", "sequential"])
def test_offloading_changes_no_picture(pipe, kind, monkeypatch):
    offload, before = accelerate.cpu_offload, draw(pipe)
    monkeypatch.setattr(accelerate, "cpu_offload", lambda m, _, **more: offload(m, "cpu", **more))
    getattr(pipe, f"enable_{kind}_cpu_offload")(device="cpu")
    assert [distance(draw(pipe), before) < 0.02 for _ in range(2)] == [True, True]


def test_a_compiled_or_cast_unet_gets_the_condition(pipe):
    before, plain = draw(pipe), draw(pipe, content_strength=0)
    pipe.compile(backend="eager", fullgraph=True)
    assert distance(draw(pipe), before) < 0.02
    assert distance(draw(pipe.to(torch.bfloat16)), before) < distance(plain, before) / 2


def test_the_command_stylizes_folders_and_takes_the_strength(pipe, export, tmp_path):
    contents, styles = fill_folder(tmp_path / "c", 2), fill_folder(tmp_path / "s", 3)
    folders = ["--content", contents, "--style", styles, "--out", tmp_path / "out"]
    code, output = cli("stylize", "--adapter", export, *folders, "--style-strength=0.5")
    assert code == 0, output
    expected = pipe(contents / "0.jpg", styles / "2.jpg", style_strength=0.5).images[0]
    assert distance(Image.open(tmp_path / "out/0_stylized_2.png"), expected) < 0.02


def test_what_it_cannot_do_is_named(pipe, export, tmp_path):
    with pytest.raises(UserError, match="needs a content image"):
        pipe(style=STYLE, prompt="a")
    save_timm(tmp_path / "other", "resnet10t")
    with pytest.raises(UserError, match="another encoder"):
        SCAdapterPipeline.from_pretrained(export, encoder=tmp_path / "other")
    start = shutil.copytree(export, tmp_path / "start")
    assert "an export of stydiff" in refused(tmp_path / "run", f"adapter.init={start}")
