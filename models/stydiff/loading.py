"""StyDiff's frozen networks, from their files."""

import json
from pathlib import Path
from typing import Any

import timm
import torch
from safetensors import safe_open

from scadapter.configs.errors import UserError
from scadapter.models.layers.vgg import Vgg
from scadapter.models.loading import hub
from scadapter.models.loading.architectures import read_architecture
from scadapter.models.loading.weight_files import fill_from, first_mismatch, loading, read_tensors
from scadapter.models.stydiff.feature_maps import FeatureMaps, TimmMaps
from scadapter.models.stydiff.vdvae import Architecture, Vdvae


def load_feature_maps(location: str, weights: bool = True) -> FeatureMaps:
    """Without `weights`, only the architecture is built, and nothing is downloaded."""
    folder = hub.locate(location, hub.TIMM) if weights else None
    name = str(read_architecture(str(folder or location), hub.TIMM.config).get("architecture"))
    if not timm.is_model(name):
        raise UserError(f"{location} is not a timm model. Change models.encoder.")
    with loading(location):
        if name == "vgg16":
            return FeatureMaps(fill_from(Vgg(), folder / hub.TIMM.weights[0]) if folder else Vgg())
        is_vit = name.startswith("vit_")
        options: Any = {"dynamic_img_size": True, "dynamic_img_pad": True} if is_vit else {}
        source = f"local-dir:{folder}" if folder else name
        model = timm.create_model(source, pretrained=weights, **options)
    return FeatureMaps(TimmMaps(model, is_vit))


def build_vdvae(path: Path | None) -> Vdvae:
    """The architecture that a .safetensors file states, or else that of ImageNet 64."""
    stated = "{}"
    if path and path.suffix == ".safetensors" and path.exists():
        with safe_open(path, "pt") as file:
            stated = (file.metadata() or {}).get("architecture", stated)
    return Vdvae(Architecture(**json.loads(stated))).requires_grad_(False)


def load_vdvae(path: Path) -> Vdvae:
    """OpenAI's ImageNet 64 checkpoint, or a .safetensors file that states its `architecture`."""
    weights = {key.removeprefix("module."): value for key, value in read_tensors(path).items()}
    with torch.device("meta"):
        network = build_vdvae(path)
    if mismatch := first_mismatch(weights, network.state_dict()):
        raise UserError(f"{path} is not the ImageNet 64 VDVAE: {mismatch}. Change models.vdvae.")
    network.load_state_dict(weights, assign=True)
    return network.requires_grad_(False).float().to(memory_format=torch.channels_last)
