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
from scadapter.models.loading.weight_files import fill_from, first_mismatch, loading, read_tensors
from scadapter.models.stydiff.feature_maps import FeatureMaps, TimmMaps
from scadapter.models.stydiff.vdvae import Architecture, Vdvae


def load_feature_maps(location: str) -> FeatureMaps:
    folder = hub.locate(location, hub.TIMM)
    name = str(json.loads((folder / hub.TIMM.config).read_bytes()).get("architecture"))
    if not timm.is_model(name):
        raise UserError(f"{location} is not a timm model. Change models.encoder.")
    with loading(location):
        if name == "vgg16":
            return FeatureMaps(fill_from(Vgg(), folder / hub.TIMM.weights[0]))
        is_vit = name.startswith("vit_")
        options: Any = {"dynamic_img_size": True, "dynamic_img_pad": True} if is_vit else {}
        model = timm.create_model(f"local-dir:{folder}", pretrained=True, **options)
    return FeatureMaps(TimmMaps(model, is_vit))


def load_vdvae(path: Path) -> Vdvae:
    """OpenAI's ImageNet 64 checkpoint, or a .safetensors file that states its `architecture`."""
    weights = {key.removeprefix("module."): value for key, value in read_tensors(path).items()}
    stated = "{}"
    if path.suffix == ".safetensors":
        with safe_open(path, "pt") as file:
            stated = (file.metadata() or {}).get("architecture", stated)
    with torch.device("meta"):
        network = Vdvae(Architecture(**json.loads(stated)))
    if mismatch := first_mismatch(weights, network.state_dict()):
        raise UserError(f"{path} is not the ImageNet 64 VDVAE: {mismatch}. Change models.vdvae.")
    network.load_state_dict(weights, assign=True)
    return network.requires_grad_(False).float().to(memory_format=torch.channels_last)
