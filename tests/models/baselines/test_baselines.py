import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from benchmarks.plain import load_ip_adapter, write_ip_adapter
from scadapter.configs.frozen_models import ModelsConfig
from scadapter.data.imaging.images import find_images
from scadapter.data.imaging.pixels import to_tensor
from scadapter.models.baselines import styleid
from scadapter.models.baselines.colour_transfer import transfer_colours
from scadapter.models.baselines.ip_adapter import IPAdapter
from scadapter.models.diffusion.backbone import load_backbone
from scadapter.models.layers.adain import adain, channel_statistics
from scadapter.models.layers.palette import mean_palette
from scadapter.models.scadapter.adapter import Condition
from scadapter.pipelines.evaluation.scoring import square
from scadapter.pipelines.standins import DEMO
from tests.support.pictures import picture
from tests.support.runs import context_of


@pytest.fixture
def backbone(either_run):
    return load_backbone(context_of(either_run, "adapter").recipe.models)


@pytest.mark.parametrize("instant_style", [False, True])
def test_our_ip_adapter_is_diffusers_own(backbone, instant_style, tmp_path):
    file = write_ip_adapter(tmp_path / "ip.safetensors", backbone.unet, 12, 0.3)
    theirs = load_ip_adapter(load_backbone(backbone.models).pipe, file)
    ours, processors = IPAdapter(backbone.unet, 12), theirs.unet.attn_processors
    weights = {k.removeprefix("image_proj."): v for k, v in load_file(file).items() if "proj" in k}
    for layer in ours.image.layers:
        for part in ("to_k", "to_v"):
            linear = getattr(processors[f"{layer}.processor"], f"{part}_ip")[0]
            weights[f"image.{layer}.{part}.weight"] = linear.weight
    ours.load_state_dict(weights)
    ours.attach(backbone.unet)
    if instant_style:
        ours.keep_style_block(backbone.is_xl)
        theirs.set_ip_adapter_scale(
            {"up": {"block_0": [0, 1]} if backbone.is_xl else {"block_1": 1}}
        )
    embedding = torch.randn(1, 1, 12)
    condition = Condition(embedding[0], embedding[0], embedding, torch.ones(1, 1), torch.ones(1))

    def draw(pipe, **options):
        seeded = torch.Generator().manual_seed(0)
        sizes = {"height": 32, "width": 32, "num_inference_steps": 2, "output_type": "pt"}
        return pipe("a", generator=seeded, **sizes, **options).images

    expected = draw(theirs, ip_adapter_image_embeds=[torch.cat([0 * embedding, embedding])])
    attention = ours(condition.for_guidance()).as_kwargs()
    assert_close(draw(backbone.pipe, cross_attention_kwargs=attention), expected, atol=1e-4, rtol=0)
    assert (draw(backbone.pipe) - expected).abs().max() > 1e-2


def test_adain_gives_the_styles_statistics_and_keeps_the_contents_pattern():
    content, style = torch.randn(2, 3, 8, 8), 4 * torch.randn(2, 3, 5, 9) + 2
    result = adain(content, channel_statistics(style))
    for measure in (torch.mean, lambda maps, axes: maps.std(axes, correction=0)):
        assert_close(measure(result, (2, 3)), measure(style, (2, 3)), atol=1e-3, rtol=0)
    assert torch.corrcoef(torch.stack([result[0, 0], content[0, 0]]).flatten(1))[0, 1] > 0.9999
    assert_close(adain(content, channel_statistics(style), 0), content)


def test_styleid_takes_the_later_up_blocks_self_attention(backbone):
    layers = styleid.StyleID(backbone).layers
    assert {layer.split(".")[1] for layer in layers} == {"1" if backbone.is_xl else "2"}
    assert all(layer.endswith(".attn1") for layer in layers)


def test_styleid_rebuilds_a_content_that_is_its_own_style_and_darkens_it_for_a_dark_one(
    monkeypatch,
):
    monkeypatch.setattr(styleid, "TEMPERATURE", 1.0)
    trained = load_backbone(ModelsConfig(backbone=str(DEMO / "backbone"), clip="unused/clip"))
    before, method = trained.unet.attn_processors, styleid.StyleID(trained)
    one, other = (to_tensor(square(path, 64)) for path in find_images(DEMO / "photos")[:2])
    styles = [method.invert(pixels, as_style=True) for pixels in (one, 0.3 * other)]
    same, darkened = method.transfer(method.invert(one, as_style=False), styles)
    assert (same - trained.decode(trained.encode(one[None]))[0]).abs().mean() < 0.04
    assert darkened.mean() < 0.7 * one.mean()
    assert trained.unet.attn_processors == before


def test_colour_transfer_gives_the_styles_mean_and_covariance():
    content, style = to_tensor(picture(1)), 0.3 + 0.3 * to_tensor(picture(2))
    ours, theirs = transfer_colours(content, mean_palette([style])).flatten(1), style.flatten(1)
    torch.testing.assert_close(ours.mean(1), theirs.mean(1))
    torch.testing.assert_close(ours.cov(), theirs.cov(), atol=2e-6, rtol=0)


def test_styleid_inverts_a_repeated_content_once(backbone):
    method, sizes = styleid.StyleID(backbone, 2), []
    one, other = (to_tensor(picture(number, (32, 32))) for number in (1, 2))
    with backbone.unet.register_forward_pre_hook(lambda _, given: sizes.append(len(given[0]))):
        both = method.invert(torch.stack([one, one, other]), as_style=False)
    assert sizes == [2, 2]
    for row, pixels in enumerate((one, one, other)):
        alone = method.invert(pixels, as_style=False)
        torch.testing.assert_close(both.noise[row], alone.noise[0], atol=1e-3, rtol=1e-3)
        for key, (query,) in alone.seen.items():
            torch.testing.assert_close(both.seen[key][0][row], query[0], atol=1e-3, rtol=1e-3)
