"""The pipeline, by diffusers' conventions, on both backbones."""

import json
import shutil

import accelerate
import diffusers
import numpy as np
import pytest
import torch
from peft import LoraConfig
from PIL import Image, ImageDraw

from scadapter import SCAdapterPipeline
from scadapter.configs.errors import UserError
from scadapter.configs.locations import local_path
from scadapter.data.imaging.pixels import to_tensor
from scadapter.models.diffusion.sampling import make_scheduler
from scadapter.models.inference.detail import keep_detail
from tests.support.pictures import distance, picture

CONTENT, STYLE = picture(1), picture(2)


@pytest.fixture
def pipe(either_run):
    return SCAdapterPipeline.from_pretrained(str(either_run / "export"))


def draw(pipe, **options):
    return pipe(CONTENT, STYLE, **options).images[0]


def test_a_saved_pipeline_is_the_same_export(pipe, either_run, tmp_path):
    pipe.save_pretrained(tmp_path / "saved")
    for path in (either_run / "export").iterdir():
        if path.name not in ("settings.json", "manifest.json", "progress"):
            assert (tmp_path / "saved" / path.name).read_bytes() == path.read_bytes(), path
    assert distance(draw(SCAdapterPipeline.from_pretrained(tmp_path / "saved")), draw(pipe)) == 0


def test_it_loads_by_hub_id_and_pushes_its_own_card(smoke, monkeypatch):
    from huggingface_hub import HfApi, constants

    repository = local_path(f"{constants.HF_HUB_CACHE}/models--lab--styler")
    shutil.copytree(smoke / "export", repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("a" * 40)
    pipe, sent = SCAdapterPipeline.from_pretrained("lab/styler", local_files_only=True), {}

    def upload(_, repo_id, folder_path, **__):
        sent[repo_id] = {path.name: path.read_bytes() for path in local_path(folder_path).iterdir()}

    monkeypatch.setattr(HfApi, "upload_folder", upload)
    monkeypatch.setattr(HfApi, "create_repo", lambda _, name, **__: type("", (), {"repo_id": name}))
    pipe.push_to_hub("lab/other")
    files = sent["lab/other"]
    assert files.keys() == {"adapter.safetensors", "config.json", "README.md", "samples.jpg"}
    assert b"| right_look |" in files["README.md"]
    assert json.loads(files["config.json"])["method"] == "scadapter"
    folder = local_path(pipe.settings.models.backbone)
    with pytest.raises(UserError, match="others do not have"):
        SCAdapterPipeline.from_pretrained("lab/styler", backbone=folder).push_to_hub("lab/other")


def test_a_picture_is_the_same_alone_as_in_a_batch(pipe):
    contents, styles = [CONTENT, picture(3, (40, 70)), picture(4)], [picture(n) for n in (5, 6, 7)]
    prompts = ["a", "", "b"]

    def generators():
        return [torch.Generator().manual_seed(seed) for seed in (7, 8, 9)]

    batch = pipe(contents, [[style] for style in styles], prompt=prompts, generator=generators())
    for number, together in enumerate(batch.images):
        alone = pipe(contents[number], styles[number], prompt=prompts[number], seed=7 + number)
        assert distance(together, alone.images[0]) < 0.02
    (copies,) = pipe(CONTENT, STYLE, num_images_per_prompt=2, output_type="np", return_dict=False)
    assert copies.shape == (2, 48, 64, 3)
    assert np.abs(copies[1] * 255 - np.asarray(draw(pipe, seed=1))).mean() < 0.02


@pytest.mark.parametrize(
    "name", ["EulerAncestralDiscrete", "UniPCMultistep", "HeunDiscrete", "PNDM"]
)
def test_any_scheduler_works_also_under_a_mask(pipe, name):
    before, kind = draw(pipe, num_inference_steps=4), getattr(diffusers, f"{name}Scheduler")
    pipe.scheduler = kind.from_config(
        pipe.scheduler.config, **{"skip_prk_steps": True} if name == "PNDM" else {}
    )
    after = draw(pipe, num_inference_steps=4)
    assert distance(before, after) > 0
    assert (
        distance(after, draw(pipe, num_inference_steps=4, mask=Image.new("L", (64, 48), 255)))
        < 0.01
    )


def test_a_step_callback_sees_each_step_and_may_change_the_latents(pipe):
    steps = []

    def blank(_, step, timestep, tensors):
        steps.append(step)
        return {"latents": 0 * tensors["latents"]}

    one, two = (draw(pipe, seed=seed, callback_on_step_end=blank) for seed in (1, 2))
    assert (steps, distance(one, two)) == ([0, 1, 0, 1], 0)


def test_casting_leaves_the_encoder_and_the_adapter_in_fp32(pipe):
    before = draw(pipe)
    assert pipe.to("cpu", torch.bfloat16).dtype == torch.bfloat16
    assert 0 < distance(draw(pipe), before) < 8
    kept = (*pipe.adapter.parameters(), *pipe.image_encoder.state_dict().values())
    assert {tensor.dtype for tensor in kept} == {torch.float32}


@pytest.mark.parametrize("kind", ["model", "sequential"])
def test_offloading_changes_no_picture(pipe, kind, monkeypatch):
    # diffusers would ask for cpu:0, on which accelerate loses a weight's class.
    offload = accelerate.cpu_offload
    monkeypatch.setattr(accelerate, "cpu_offload", lambda m, _, **more: offload(m, "cpu", **more))
    mask = Image.linear_gradient("L").resize((64, 48))
    before = draw(pipe, mask=mask)
    getattr(pipe, f"enable_{kind}_cpu_offload")(device="cpu")
    assert hasattr(pipe.adapter, "_hf_hook")
    assert [distance(draw(pipe, mask=mask), before) < 0.02 for _ in range(2)] == [True, True]


def test_it_loads_into_a_users_pipeline_with_its_lora_and_unloads_exactly(pipe, either_run):
    mine = diffusers.AutoPipelineForText2Image.from_pretrained(
        local_path(pipe.settings.models.backbone)
    )
    mine.unet.add_adapter(LoraConfig(r=2, target_modules=["to_q", "to_v"], init_lora_weights=False))

    def own(**options):
        sizes = {"height": 32, "width": 32, "num_inference_steps": 2, "num_images_per_prompt": 2}
        return mine(
            "a", generator=torch.manual_seed(0), output_type="pt", **sizes, **options
        ).images

    def state():
        weights = {k: (v.sum().item(), v.requires_grad) for k, v in mine.unet.named_parameters()}
        return weights, mine.unet.attn_processors, mine.scheduler, dict(mine.config)

    picture_before, state_before = own(), state()
    styler = SCAdapterPipeline.from_pipe(mine, either_run / "export")
    assert styler.unet is mine.unet
    assert distance(draw(styler), draw(pipe)) > 0.1
    assert torch.equal(own(), picture_before)
    assert not torch.equal(
        own(cross_attention_kwargs=styler.image_prompt(style=STYLE)), picture_before
    )
    styler.unload()
    assert state() == state_before
    assert torch.equal(own(), picture_before)
    with pytest.raises(UserError, match="unloaded"):
        draw(styler)


def test_style_alone_needs_no_content_and_no_controlnet(pipe):
    one, two = (pipe(style=s, prompt="a", width=50, height=34).images[0] for s in (CONTENT, STYLE))
    assert one.size == (50, 34)
    assert distance(one, two) > 0
    assert not pipe._controlnets


@pytest.mark.parametrize(("mode", "ground"), [("L", 0), ("RGBA", (0, 0, 0, 0))])
def test_pixels_outside_a_mask_are_the_contents_own(pipe, mode, ground):
    content, mask = picture(1, (203, 97)), Image.new(mode, (203, 97), ground)
    ImageDraw.Draw(mask).rectangle((0, 0, 99, 96), "white")
    result, plain = (np.asarray(pipe(content, STYLE, mask=m).images[0]) for m in (mask, None))
    assert (result[:, 100:] == np.asarray(content)[:, 100:]).all()
    assert (result[:, :100] != np.asarray(content)[:, :100]).mean() > 0.5
    assert (result[:, :100] != plain[:, :100]).any()  # The kept part is seen while sampling.


def test_each_picture_is_encoded_once(pipe):
    calls = []
    pipe.image_encoder.register_forward_hook(lambda *_: calls.append(1))
    content, styles = pipe.prepare(CONTENT), [pipe.prepare(picture(n)) for n in (2, 3)]
    for style in styles * 2:
        pipe(content, style)
    assert len(calls) == 3


def test_a_large_picture_is_decoded_in_tiles(smoke, monkeypatch):
    pipe, sizes = SCAdapterPipeline.from_pretrained(smoke / "export"), []
    monkeypatch.setattr("scadapter.models.inference.transfer._WHOLE_PIXELS", 64 * 64)
    pipe.vae.decoder.register_forward_hook(lambda _, __, output: sizes.append(output.shape[-1]))
    assert pipe(picture(1, (300, 200)), STYLE, resolution=96).images[0].size == (300, 200)
    assert len(sizes) > 1
    assert max(sizes) <= 32
    assert not pipe.vae.use_tiling


def test_the_photo_preset_keeps_detail_that_the_working_size_cannot_hold(pipe):
    grain = np.random.default_rng(0).integers(-20, 20, (192, 256, 1))
    content = Image.fromarray(
        (np.asarray(picture(1, (256, 192))) // 2 + 40 + grain).astype("uint8")
    )
    small = to_tensor(content.resize((64, 48), Image.Resampling.LANCZOS))
    warmer = keep_detail(content, small, small + torch.tensor([0.2, 0, -0.04])[:, None, None])
    assert np.abs(np.asarray(warmer) - (np.asarray(content) + np.array([51, 0, -10]))).max() <= 1

    def kept(preset):
        result = np.asarray(pipe(content, STYLE, preset=preset).images[0], float)
        return np.corrcoef(np.diff(result[..., 1]).ravel(), np.diff(grain[..., 0]).ravel())[0, 1]

    assert kept("photo") > 0.5 > 0.2 > kept("default")


def test_slicing_attention_or_another_base_scheduler_changes_no_picture(pipe):
    before = draw(pipe)
    pipe.enable_attention_slicing()
    assert distance(draw(pipe), before) < 0.02
    mine = pipe.backbone.pipe
    mine.scheduler = diffusers.DEISMultistepScheduler.from_config(mine.scheduler.config)
    for name in ("dpm++", "ddim"):
        assert not make_scheduler(name, mine.scheduler.config).config.get("clip_sample")


def test_saving_never_replaces_a_readme_that_is_not_an_exports(smoke, tmp_path):
    (tmp_path / "README.md").write_text("mine")
    with pytest.raises(UserError, match="of its own"):
        SCAdapterPipeline.from_pretrained(smoke / "export").save_pretrained(tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
