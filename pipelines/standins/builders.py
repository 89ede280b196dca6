"""How each stand-in is written."""

import functools
import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import open_clip
import timm
import torch
from safetensors.torch import load_file, save, save_file

from scadapter.configs.errors import UserError
from scadapter.data.imaging.images import find_images, load_image
from scadapter.models.loading import hub
from scadapter.models.stydiff.vdvae import Architecture, Vdvae
from scadapter.pipelines.standins import DEMO, PAINTER, STYDIFF, architectures

RESNET = "timm/resnet18.a1_in1k"
_TINY_TEXT = {"context_length": 77, "vocab_size": 49408, "width": 8, "heads": 2, "layers": 1}


def build(name: str, folder: Path) -> None:
    builders: dict[str, Callable[[Path], object]] = {
        "demo": functools.partial(shutil.copytree, DEMO),
        "painter": functools.partial(shutil.copytree, PAINTER),
        "painter-adapter": functools.partial(shutil.copytree, PAINTER.with_name("painter-adapter")),
        "stydiff": functools.partial(shutil.copytree, STYDIFF),
        "resnet18": _resnet18,
        "tiny-sd15": functools.partial(_tiny_backbone, architectures.tiny_sd15),
        "tiny-sdxl": functools.partial(_tiny_backbone, architectures.tiny_sdxl),
        "tiny-clip": _tiny_clip,
        "tiny-encoder": lambda folder: save_timm(folder, "test_resnet"),
        "tiny-vdvae": _tiny_vdvae,
        "tiny-photos": _tiny_photos,
    }
    if name not in builders:
        raise UserError(f"There is no stand-in {name}. There are: {', '.join(builders)}.")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        builders[name](folder)


def save_open_clip(folder: Path, model: torch.nn.Module, config: dict[str, Any]) -> None:
    folder.mkdir(parents=True)
    (folder / hub.OPEN_CLIP.config).write_text(json.dumps(config, indent=2))
    weights = {key: value.contiguous() for key, value in model.state_dict().items()}
    save_file(weights, folder / hub.OPEN_CLIP.weights[0])


def save_vdvae(path: Path, network: Vdvae, shape: Architecture) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    weights = {key: value.contiguous() for key, value in network.state_dict().items()}
    path.write_bytes(save(weights, {"architecture": json.dumps(shape._asdict())}))


def save_timm(folder: Path, architecture: str) -> None:
    """Write a timm model with random weights, as the hub would hold it."""
    timm.models._hub.save_for_hf(
        timm.create_model(architecture), str(folder), safe_serialization=True
    )


def _tiny_vdvae(folder: Path) -> None:
    shape = architectures.TINY_VDVAE
    save_vdvae(folder / "vdvae.safetensors", Vdvae(shape), shape)


def _tiny_backbone(make: Callable[[], Any], folder: Path) -> None:
    pipe = make()
    pipe.save_pretrained(folder / "backbone")
    architectures.controlnet(pipe.unet, (4, 8, 8)).save_pretrained(folder / "controlnet")


def _tiny_clip(folder: Path) -> None:
    vision = {"image_size": 32, "patch_size": 8, "layers": 1, "width": 24, "head_width": 12}
    config: dict[str, Any] = {"embed_dim": 12, "vision_cfg": vision, "text_cfg": _TINY_TEXT}
    save_open_clip(folder, open_clip.CLIP(**config), {"model_cfg": config})


def _resnet18(folder: Path) -> None:
    """ImageNet's ResNet-18 in CLIP's place. The projector is the identity, the text tower noise.

    Its last stage is left off. That one has learnt to ignore colour and light, which CLIP has not.
    """
    source = hub.locate(RESNET, hub.TIMM)
    stages = {"layers": (2, 2, 2, 0), "channels": (64, 128, 256, 256)}
    vision = {"timm_model_name": "resnet18", "timm_model_kwargs": stages, "image_size": 128}
    config: dict[str, Any] = {"embed_dim": 256, "vision_cfg": vision, "text_cfg": _TINY_TEXT}
    model = open_clip.CLIP(**config)
    weights = load_file(source / "model.safetensors")
    model.visual.trunk.load_state_dict({k: weights[k] for k in model.visual.trunk.state_dict()})
    torch.nn.init.eye_(model.visual.head.proj.weight)
    trained_with = json.loads((source / "config.json").read_bytes())["pretrained_cfg"]
    preprocess = {key: trained_with[key] for key in ("mean", "std")}
    save_open_clip(folder, model, {"model_cfg": config, "preprocess_cfg": preprocess})


def _tiny_photos(folder: Path) -> None:
    """Some of the demo's photos, small. A few captions call theirs a painting, for tests' sake."""
    folder.mkdir()
    for number, path in enumerate(find_images(DEMO / "photos")[::6]):
        image = load_image(path, 48).image
        (image.rotate(90, expand=True) if number % 3 == 0 else image).save(folder / path.name)
        medium = "an oil painting of " if number % 4 == 0 else ""
        (folder / f"{path.stem}.txt").write_text(f"The image shows {medium}{path.stem}.")
