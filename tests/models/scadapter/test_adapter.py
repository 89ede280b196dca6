"""The adapter inside real UNets, against diffusers' own pipelines."""

import shutil

import diffusers
import open_clip
import pytest
import torch
from torch.testing import assert_close

from benchmarks.real_models import use_hub_key_names
from scadapter.configs.locations import local_path
from scadapter.configs.sampling import SamplingConfig
from scadapter.configs.training import NetworkConfig
from scadapter.data.imaging.pixels import to_tensor
from scadapter.models.diffusion.backbone import load_backbone
from scadapter.models.diffusion.noising import NoisedBatch, denoising_loss, predict_clean
from scadapter.models.diffusion.sampling import make_control_images, sample, seeded
from scadapter.models.scadapter.adapter import Condition, SCAdapter
from scadapter.models.scadapter.attention import install_processors
from scadapter.models.scadapter.loading import load_clip
from scadapter.pipelines.standins.builders import save_open_clip
from tests.support.pictures import picture
from tests.support.runs import context_of

PIXELS = to_tensor(picture(size=(32, 32)))
FRAMES = torch.tensor([[32, 32, 0, 0, 32, 32]])


@pytest.fixture
def backbone(either_run):
    loaded = load_backbone(context_of(either_run, "adapter").recipe.models)
    install_processors(loaded.unet)
    torch.manual_seed(0)
    return loaded


def condition():
    parts = (torch.randn(1, 12), torch.randn(1, 12), torch.randn(1, 1, 12))
    return Condition(*parts, torch.ones(1, 1), torch.ones(1))


def stock_picture(backbone, control):
    options = {}
    if control != "none":
        folder = local_path(backbone.models.canny)
        options["controlnet"] = diffusers.ControlNetModel.from_pretrained(folder)
    pipe = diffusers.AutoPipelineForText2Image.from_pretrained(
        local_path(backbone.models.backbone), **options
    )
    hint = {
        "image": make_control_images(PIXELS[None], control),
        "controlnet_conditioning_scale": 0.6,
    }
    return pipe(
        "a cat",
        height=32,
        width=32,
        num_inference_steps=3,
        guidance_scale=10,
        generator=torch.Generator().manual_seed(5),
        output_type="pt",
        **(hint if options else {}),
    ).images


@pytest.mark.parametrize("control", ["none", "canny", "tile"])
def test_strength_0_is_the_stock_diffusers_pipeline(backbone, control):
    adapter, sampling = (
        SCAdapter(backbone.unet, 12, NetworkConfig()),
        SamplingConfig(steps=3, control=control),
    )

    def ours(content, style):
        prompt = adapter(condition().for_guidance())
        prompt = prompt._replace(content_strength=content, style_strength=style)
        text = backbone.encode_text(["a cat"])
        return sample(
            backbone,
            sampling,
            PIXELS[None],
            text,
            seeded([5]),
            cross_attention_kwargs=prompt.as_kwargs(),
        )

    stock = stock_picture(backbone, control)
    assert_close(ours(0, 0), stock, atol=1e-4, rtol=0)  # Our weights are laid out channels-last.
    assert_close(ours(1e-9, 1e-9), stock, atol=1e-3, rtol=0)  # Also through our own attention.
    assert (ours(1, 0) - stock).abs().max() > 0.02
    assert (ours(0, 1) - stock).abs().max() > 0.02


@pytest.mark.parametrize(("role", "block"), [("content", "down_blocks"), ("style", "up_blocks")])
def test_content_acts_only_in_down_blocks_and_style_only_in_up_blocks(backbone, role, block):
    adapter = SCAdapter(backbone.unet, 12, NetworkConfig())
    prompt = adapter(condition())._replace(content_strength=0, style_strength=0)
    prompt = prompt._replace(**{f"{role}_strength": 1})
    layers = {name: m for name, m in backbone.unet.named_modules() if name[-5:-1] == "attn"}
    changed = set()
    for name, layer in layers.items():
        hidden, text = torch.randn(1, 5, layer.query_dim), backbone.encode_text(["a"]).tokens
        text = text if layer.is_cross_attention else None
        if not torch.equal(layer(hidden, text), layer(hidden, text, image_prompt=prompt)):
            changed.add(name)
    assert changed == {name for name in layers if name.startswith(block) and name.endswith("2")}
    assert changed


def test_new_keys_and_values_start_as_copies_of_the_texts(backbone):
    adapter = SCAdapter(backbone.unet, 12, NetworkConfig(style_blocks=("mid", "up")))
    assert any(name.startswith("mid_block") for name in adapter.style.layers)
    for name, weight in [*adapter.content.named_parameters(), *adapter.style.named_parameters()]:
        assert torch.equal(weight, backbone.unet.get_parameter(name))
        assert weight.data_ptr() != backbone.unet.get_parameter(name).data_ptr()


def test_guidance_drops_images_as_training_does():
    given, yes = condition(), torch.tensor([True])
    doubled = given.for_guidance()
    assert_close([part[:1] for part in doubled], list(given.dropping(yes, yes)))
    assert_close([part[1:] for part in doubled], list(given))
    assert not any(part[0].any() for part in doubled[:3])


@pytest.mark.parametrize("kind", ["epsilon", "v_prediction"])
def test_the_loss_honours_the_prediction_type(backbone, kind):
    backbone.noise_schedule.register_to_config(prediction_type=kind, clip_sample=False)
    latents, noise = torch.randn(2, 1, 4, 8, 8)
    step, text = torch.tensor([600]), backbone.encode_text(["a"])
    alpha = (1 - torch.linspace(0.00085**0.5, 0.012**0.5, 1000) ** 2)[:601].prod()
    signal, std = alpha.sqrt(), (1 - alpha).sqrt()
    predicted = backbone.predict(signal * latents + std * noise, step, text, FRAMES)
    target = noise if kind == "epsilon" else signal * noise - std * latents
    loss = denoising_loss(backbone, NoisedBatch(latents, noise, step, text, FRAMES))
    assert_close(loss[0], (predicted - target).square().mean())
    noisy = signal * latents + std * noise
    clean = backbone.noise_schedule.step(predicted, 600, noisy).pred_original_sample
    ours = predict_clean(backbone, NoisedBatch(latents, noise, step, text, FRAMES))
    assert_close(ours, clean, atol=1e-4, rtol=1e-4)


def test_a_text_encoder_with_the_hubs_key_names_loads_whole(backbone, tmp_path):
    folder = shutil.copytree(local_path(backbone.models.backbone), tmp_path / "backbone")
    use_hub_key_names(folder / "text_encoder")
    renamed = load_backbone(backbone.models.model_copy(update={"backbone": str(folder)}))
    assert torch.equal(renamed.encode_text(["a"]).tokens, backbone.encode_text(["a"]).tokens)


def test_the_empty_prompt_and_the_absent_negative_one_are_diffusers_own(backbone):
    options = {"device": "cpu", "num_images_per_prompt": 1, "do_classifier_free_guidance": True}
    theirs, ours = backbone.pipe.encode_prompt("", **options), backbone.encode_text(["", None])
    assert_close(ours.tokens, torch.cat(theirs[:2]))
    assert (bool(ours.tokens[0].any()), bool(ours.tokens[1].any())) == (True, not backbone.is_xl)
    if backbone.is_xl:
        assert_close(ours.pooled, torch.cat(theirs[2:]))


@pytest.mark.parametrize("vision", [{"layers": 1, "width": 64}, {"timm_model_name": "resnet10t"}])
def test_features_times_the_projector_are_open_clips_embedding(vision, tmp_path):
    text = {"width": 8, "heads": 2, "layers": 1}
    config = {"embed_dim": 6, "vision_cfg": vision | {"image_size": 32}, "text_cfg": text}
    save_open_clip(tmp_path / "clip", open_clip.CLIP(**config), {"model_cfg": config})
    model, _, preprocess = open_clip.create_model_and_transforms(f"local-dir:{tmp_path / 'clip'}")
    image, clip = picture(size=(96, 64)), load_clip(str(tmp_path / "clip"))
    features = clip.features(to_tensor(image)[None])
    for ours, seen in zip(features[:2], (image, image.convert("L")), strict=True):
        theirs = model.eval().encode_image(preprocess(seen)[None])
        assert (ours @ clip.projector - theirs).norm() < 0.02 * theirs.norm()
    assert (features.colour - features.grey).norm() > 0.05 * features.colour.norm()
