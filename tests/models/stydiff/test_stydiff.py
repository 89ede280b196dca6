"""StyDiff's equations, against calculations by hand, and its frozen networks."""

import hashlib
import os

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from scadapter.configs.errors import UserError
from scadapter.data.imaging.images import find_images
from scadapter.data.imaging.pixels import to_tensor
from scadapter.data.storage.files import write_json
from scadapter.models.layers.adain import adain, channel_statistics
from scadapter.models.layers.gram import gram
from scadapter.models.stydiff import objective as losses
from scadapter.models.stydiff.loading import load_feature_maps, load_vdvae
from scadapter.models.stydiff.networks import FUSIONS
from scadapter.models.stydiff.vdvae import Architecture, Vdvae
from scadapter.pipelines.evaluation.scoring import square
from scadapter.pipelines.standins import DEMO, STYDIFF
from scadapter.pipelines.standins.architectures import TINY_VDVAE
from scadapter.pipelines.standins.builders import save_timm
from tests.support.metric_weights import vgg

# Of the sorted names and shapes in the state of OpenAI's own ImageNet 64 model.
OPENAI_KEYS = "0cedc2e50b0ddae534186cc616e32db2650fd63241ad421e09dede3987a67104"


def layers(coarse, fine):
    """One sample and one channel: a layer of 1 x 1, and one of 2 x 2."""
    return [torch.tensor(float(coarse)).view(1, 1, 1, 1), torch.tensor(fine).view(1, 1, 2, 2) * 1.0]


OUTPUT = layers(1, [0, 0, 2, 2])  # The fine layer's mean and deviation: 1 and 1,
CONTENT = layers(3, [0, 4, 0, 4])  # 2 and 2,
STYLE = layers(-2, [8, 2, 2, 8])  # 5 and 3.


def assert_is(loss, value):
    assert_close(loss, torch.tensor([value]), atol=1e-4, rtol=0)


def test_eq_6():
    assert_is(losses.content_loss(OUTPUT, CONTENT), (2**2 + (0 + 16 + 4 + 4) / 4) / 2)


def test_eq_7_on_statistics_and_as_printed():
    assert_is(losses.style_loss(OUTPUT, STYLE), ((3**2 + 0) / 2 + (4**2 + 2**2) / 2) / 2)
    assert_is(losses.style_loss(OUTPUT, STYLE, aligned=True), (3**2 + (64 + 4 + 0 + 36) / 4) / 2)


def test_eq_9():
    """AdaIN makes -2 and [2, 8, 2, 8] of the content."""
    assert_is(losses.element_loss(OUTPUT, CONTENT, STYLE), (3**2 + (4 + 64 + 0 + 36) / 4) / 2)


def test_the_texture_term_weighs_each_scale_by_its_gain():
    statistics = list(map(channel_statistics, STYLE))
    assert_is(
        losses.texture_loss(OUTPUT, statistics, torch.tensor([2, 0.5])), (4 * 4.5 + 10 / 4) / 2
    )


def test_only_the_printed_style_term_rewards_the_styles_layout():
    moved = [layer.flip(-1) for layer in STYLE]
    assert losses.style_loss(moved, STYLE) == 0
    assert losses.style_loss(moved, STYLE, aligned=True) > 1


def random_maps(seed):
    draw = torch.Generator().manual_seed(seed)
    scale, shift = torch.rand(2, 2, 4, 1, 1, generator=draw) * 2 + 1
    return torch.randn(2, 4, 9, 7, generator=draw) * scale + shift


@given(st.integers(0, 999), st.floats(0, 1))
def test_eq_5_gives_the_styles_statistics_and_keeps_the_contents_layout(seed, omega):
    content, style = random_maps(seed), random_maps(seed + 1000)
    (own_std, own_mean), (std, mean) = (
        torch.std_mean(maps, (2, 3), correction=0, keepdim=True) for maps in (content, style)
    )
    expected = content.lerp(std * (content - own_mean) / own_std + mean, omega)
    assert_close(adain(content, channel_statistics(style), omega), expected, atol=1e-3, rtol=0)


def test_a_strength_above_1_never_turns_a_channel_over():
    content = random_maps(0)
    fused = adain(content, channel_statistics(0.1 * content), 2.0)
    assert (fused.diff() * content.diff() >= 0).all()


@given(st.integers(0, 999))
def test_gram_conditioning_gives_the_styles_gram_matrix(seed):
    content, style, fusion = random_maps(seed), random_maps(seed + 1000), FUSIONS["gram"]
    fused = fusion.apply(content, fusion.measure(style), 1.0)
    assert (gram(fused) - gram(style)).norm() < 0.01 * gram(style).norm()
    assert torch.equal(fusion.apply(content, fusion.measure(style), 0.0), content)


@pytest.mark.parametrize("fusion", FUSIONS.values(), ids=FUSIONS)
def test_a_blank_picture_fuses_to_finite_values(fusion):
    for content, style in ((0, 1), (1, 0), (0, 0)):
        fused = fusion.apply(content * random_maps(0), fusion.measure(style * random_maps(1)), 1.0)
        assert fused.isfinite().all()


def test_the_vdvae_has_openais_keys_and_loads_them_strictly(tmp_path):
    with torch.device("meta"):
        shapes = {key: tuple(v.shape) for key, v in Vdvae(Architecture()).state_dict().items()}
    assert hashlib.sha256(repr(sorted(shapes.items())).encode()).hexdigest() == OPENAI_KEYS
    weights, path = {k: torch.ones(()).expand(v) for k, v in shapes.items()}, tmp_path / "ema.th"
    torch.save(weights, path)
    assert sum(weight.sum().item() for weight in load_vdvae(path).parameters()) == 125_005_860
    torch.save(weights | {"extra": torch.ones(1)}, path)
    with pytest.raises(UserError, match="its extra is 1"):
        load_vdvae(path)
    del weights["decoder.dec_blocks.74.z_proj.bias"]
    torch.save(weights, path)
    with pytest.raises(UserError, match=r"74\.z_proj\.bias is absent"):
        load_vdvae(path)


@pytest.mark.parametrize("content", [{"weight": os.getcwd}, [torch.ones(1)], {"step": 3}])
def test_a_checkpoint_that_holds_code_or_other_things_is_refused(content, tmp_path):
    torch.save(content, tmp_path / "model.th")
    with pytest.raises(UserError, match="more than"):
        load_vdvae(tmp_path / "model.th")


def test_the_small_vdvae_is_trained_and_its_latents_carry_gradients():
    network = load_vdvae(STYDIFF / "vdvae.safetensors")
    unseen = find_images(STYDIFF / "paintings")[:8]
    pixels = torch.stack([to_tensor(square(path, 64)) for path in unseen]).requires_grad_()
    decoded = network.decoder.output(list(network.layers(pixels))[-1].state) / 4 + 0.5
    assert (decoded - pixels).square().mean() < 0.2 * pixels.var((2, 3)).mean()
    for latent, again in zip(network(pixels, 8), network(pixels, 8), strict=True):
        assert torch.equal(latent, again)
        assert torch.autograd.grad(latent.sum(), pixels, retain_graph=True)[0].any()


def test_vgg_gives_conv1_2_to_conv4_2(tmp_path):
    network, photo = vgg(), to_tensor(square(DEMO / "photos/goat.jpg", 32))[None]
    save_file(network.state_dict(prefix="features."), tmp_path / "model.safetensors")
    write_json(tmp_path / "config.json", {"architecture": "vgg16"})
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    convolutions = [n for n, layer in enumerate(network) if isinstance(layer, torch.nn.Conv2d)]
    expected = [network[: convolutions[n] + 2]((photo - mean) / std) for n in (1, 3, 5, 8)]
    assert_close(load_feature_maps(str(tmp_path))(photo), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "name", ["resnet10t", "efficientnet_b0", "vit_tiny_patch16_224", "pvt_v2_b0"]
)
def test_each_family_of_table_5_gives_four_maps_at_any_size(name, tmp_path):
    save_timm(tmp_path, name)
    encoder = load_feature_maps(str(tmp_path))
    sizes = [tuple(maps.shape[1:]) for maps in encoder(torch.rand(1, 3, 64, 96))]
    assert sizes == [(channels, 64 // stride, 96 // stride) for channels, stride in encoder.scales]
    assert len(encoder(torch.rand(1, 3, 40, 72))) == 4
    saved = load_file(tmp_path / "model.safetensors")
    assert_close(encoder.network.model.state_dict(), saved)


def test_the_vdvae_also_sees_crops_at_full_scale():
    torch.manual_seed(0)
    vdvae, pixels = Vdvae(TINY_VDVAE), torch.rand(2, 3, 32, 40)
    corners = torch.tensor([[[0.0, 0.0], [0.999, 0.999]], [[0.5, 0.2], [0.0, 0.999]]])
    crops = [[pixels[0, :, :16, :16], pixels[0, :, 16:, 24:]]]
    crops += [[pixels[1, :, 8:24, 5:21], pixels[1, :, :16, 24:]]]
    left, right = (vdvae(torch.stack(side), 4) for side in zip(*crops, strict=True))
    expected = vdvae(pixels, 4) + [torch.cat(pair, -1) for pair in zip(left, right, strict=True)]
    assert_close(vdvae.two_scales(pixels, corners, 4), expected)
    assert len(vdvae.two_scales(pixels[..., :16, :16], corners, 4)) == 4
