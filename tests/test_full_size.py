"""`make full-size`: the papers' recipes on the real architectures, and the real VAE."""

import os
import re
import shutil
import subprocess
import sys

import diffusers
import pytest
import torch
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file

from benchmarks.real_models import COMMIT
from scadapter.configs.loading import load_recipe
from scadapter.data.datasets.reader import unpack
from scadapter.data.imaging.pixels import to_tensor
from scadapter.data.storage.files import read_json
from scadapter.data.storage.shards import SampleId, Shards
from scadapter.models.diffusion.noising import sample_latents
from scadapter.pipelines.runtime.run_files import read_counts, read_metrics
from scadapter.pipelines.standins import DEMO
from tests.support.runs import command, run

pytestmark = pytest.mark.full_size
FEW = [
    *("resolution=64", "curate.min_side=64", "curate.held_out=2", "curate.picks.zero_shot=false"),
    *("loras.steps=2", "loras.batch_size=1", "loras.min_examples=2", "loras.min_clip_score=-1"),
    *("triplets.sampling.steps=3", "triplets.partial_share=0", "triplets.keep.min_style=-9"),
    *("triplets.keep.min_structure=-1", "adapter.steps=2", "adapter.global_batch_size=1"),
    *("adapter.consistency_probability=1", "adapter.sample_images=1", "sampling.steps=2"),
    *("presets.tile.steps=2", "presets.paper.steps=2"),
]
# Cross-attention layers in the down and up blocks, and the UNet's text width.
LAYERS = {"sd15": (6, 9, 768), "sdxl": (24, 36, 2048)}


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hub")
    yield folder
    shutil.rmtree(folder)


@pytest.mark.parametrize("name", [*LAYERS, "sd15-plus", "sdxl-plus"])
def test_every_stage_and_stylize(name, cache, tmp_path):
    base, is_plus = name.removesuffix("-plus"), name.endswith("-plus")
    subprocess.run([sys.executable, "-m", "benchmarks.real_models", cache, base], check=True)
    environment = os.environ | {"HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": "1"}
    source, out = tmp_path / "photos", tmp_path / "run"
    source.mkdir()
    for photo in ("alpaca", "camels", "goat", "moose"):
        shutil.copy(DEMO / f"photos/{photo}.jpg", source)
        (source / f"{photo}.txt").write_text(f"The image shows {photo} in the snow.")
    recipe = load_recipe(name)
    styles = {"paintings": "teacher"} if is_plus else {"anime": "prompt", "winter": "trained"}
    settings = [f"styles.{style}=null" for style in recipe.styles.keys() - styles]
    settings += ["styles.paintings.options.steps=2", "styles.paintings.renderings=1"] * is_plus
    settings += [*FEW, f"curate.source={source}", *["trainer.precision=bf16"] * (base == "sdxl")]
    subprocess.run(command(out, *settings, recipe=name), env=environment, check=True)

    origins = {key: style["origin"] for key, style in read_counts(out, "loras")["styles"].items()}
    assert origins == styles
    models = read_json(out / "export/config.json")["models"]
    assert models["backbone"] == f"{recipe.models.backbone}@{COMMIT}"
    down, up, width = LAYERS[base]
    with safe_open(out / "export/adapter.safetensors", "pt") as export:
        keys = export.keys()
        assert export.get_slice("content_projector").get_shape() == [1280, 1024]
        tokens = 16 if is_plus else 4
        assert export.get_slice("style_tokenizer.outer.weight").get_shape() == [
            tokens * width,
            1024,
        ]
        assert not is_plus or export.get_slice("patch_basis").get_shape() == [6 * 1280 + 1, 128]
    blocks, count = ("up", up) if is_plus else ("down", down)
    assert sum(key.startswith(f"content.{blocks}_blocks") for key in keys) == 2 * count
    assert sum(key.startswith("style.up_blocks") for key in keys) == 2 * up

    pictures = ["--content", source / "goat.jpg", "--style", source / "moose.jpg"]
    stylize = ["stylize", "--adapter", out / "export", *pictures, "--out", tmp_path / "result.png"]
    stylize += [
        "--preset",
        "fast",
        "--control",
        "tile",
        *["--precision", "bf16"] * (base == "sdxl"),
    ]
    subprocess.run([sys.executable, "-m", "scadapter", *stylize], env=environment, check=True)
    assert Image.open(tmp_path / "result.png").size == Image.open(source / "goat.jpg").size
    shutil.rmtree(out / "adapter")  # Gigabytes, which pytest would keep.


def test_stydiff(cache, tmp_path):
    subprocess.run([sys.executable, "-m", "benchmarks.real_models", cache, "stydiff"], check=True)
    environment = os.environ | {"HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": "1"}
    settings = [
        *("curate.source=standin:demo/photos", "curate.limit=4", "curate.held_out=2"),
        *("pairs.source=standin:stydiff/paintings", "pairs.limit=4", "pairs.held_out=2"),
        *("pairs.test_contents=1", "pairs.test_styles=1", "resolution=128", "curate.min_side=64"),
        *("adapter.steps=2", "adapter.global_batch_size=1", "adapter.sample_images=1"),
        *("sampling.steps=2", "evaluate.metrics=[ssim]", f"models.vdvae={cache}/vdvae.th"),
    ]
    out = tmp_path / "run"
    subprocess.run(command(out, *settings, recipe="stydiff"), env=environment, check=True)

    (row,) = read_metrics(out / "adapter/metrics.csv")
    assert all(row[f"loss_{term}"] > 0 for term in ("content", "style", "element", "diffusion"))
    weights = load_file(out / "export/adapter.safetensors")
    exits = [value for key, value in sorted(weights.items()) if re.search(r"exits.*weight", key)]
    # SD1.5's twelve skip connections and its middle block, all of which have begun to learn.
    assert [len(weight) for weight in exits] == [*[320] * 4, *[640] * 3, *[1280] * 6]
    assert all(weight.any() for weight in exits)
    pictures = ["--content", DEMO / "photos/goat.jpg", "--style", DEMO / "photos/moose.jpg"]
    stylize = ["stylize", "--adapter", out / "export", *pictures, "--out", tmp_path / "result.png"]
    subprocess.run([sys.executable, "-m", "scadapter", *stylize], env=environment, check=True)
    assert Image.open(tmp_path / "result.png").size == Image.open(pictures[1]).size


def test_the_real_vae_round_trips_a_photo_through_the_cache(tmp_path):
    name = "stabilityai/sd-vae-ft-mse"
    settings = [f"styles.{style}=null" for style in ("violet", "paint", "anime")]
    settings += ["curate.source=standin:demo/photos", "curate.limit=4", "curate.held_out=2"]
    settings += ["resolution=192", "encode.views=1", "triplets.partial_share=0"]
    run(tmp_path, "--until", "encode", f"models.vae={name}", *settings)
    sample_id = SampleId("heldout-original-0000", 0)
    photo = to_tensor(Shards(tmp_path / "triplets").read(sample_id).image())
    moments = unpack(Shards(tmp_path / "encode").read(sample_id))["moments"]
    latents = sample_latents(moments, torch.randn(1, 4, 24, 24))
    assert 0.5 < latents.std() < 1.5
    vae = diffusers.AutoencoderKL.from_pretrained(name).requires_grad_(False)
    cached, direct = (
        -10 * ((decoded.sample[0] + 1) / 2 - photo).square().mean().log10().item()
        for decoded in (vae.decode(latents / 0.18215), vae(photo[None] * 2 - 1))
    )
    print(f"PSNR {cached:.2f} dB through the cache, and {direct:.2f} dB without it")
    assert cached == pytest.approx(direct, abs=0.05)
    assert cached > 20
