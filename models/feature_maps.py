"""StyDiff's Eq. 4: a frozen timm model's features at four scales."""

import json
from typing import Any, NamedTuple

import timm
import torch
from torch import Tensor, nn
from torchvision.transforms.v2.functional import normalize

from scadapter.configs.errors import UserError
from scadapter.models import hub
from scadapter.models.backbone import loading
from scadapter.models.vgg import Vgg

_SCALES = 4


class Scale(NamedTuple):
    channels: int
    stride: int  # Pixels for each cell of the map, along a side.


class FeatureMaps(nn.Module):
    """VGG-16 gives the paper's layers, a ViT evenly spaced blocks, others their first stages."""

    def __init__(self, location: str) -> None:
        super().__init__()
        folder = hub.locate(location, hub.TIMM)
        name = json.loads((folder / hub.TIMM.config).read_bytes()).get("architecture")
        if not timm.is_model(str(name)):
            raise UserError(f"{location} is not a timm model. Change models.encoder.")
        with loading(location):
            self.network: nn.Module
            if name == "vgg16":
                self.network = Vgg(folder / hub.TIMM.weights[0])
                self.scales = [Scale(64 << number, 1 << number) for number in range(_SCALES)]
            else:
                self.network = network = _TimmMaps(f"local-dir:{folder}", name.startswith("vit_"))
                self.scales = network.scales
        self.eval().requires_grad_(False).to(memory_format=torch.channels_last)

    def forward(self, pixels: Tensor) -> list[Tensor]:
        """From RGB (B, 3, H, W) in [0, 1], of any size, to maps in fp32."""
        pixels = pixels.contiguous(memory_format=torch.channels_last)
        return [maps.float() for maps in self.network(pixels)]


class _TimmMaps(nn.Module):
    def __init__(self, name: str, is_vit: bool) -> None:
        super().__init__()
        options: Any = {"dynamic_img_size": True, "dynamic_img_pad": True} if is_vit else {}
        model: Any = timm.create_model(name, pretrained=True, **options)
        self.model = model
        stages = getattr(model, "feature_info", [])
        if not hasattr(model, "forward_intermediates") or len(stages) < _SCALES:
            raise UserError(f"{name} gives no features at {_SCALES} depths. Change models.encoder.")
        step = len(stages) // _SCALES if is_vit else 1
        self.taps = list(range(step - 1, step * _SCALES, step))
        self.scales = [Scale(stages[n]["num_chs"], stages[n]["reduction"]) for n in self.taps]
        self.colours = {key: model.pretrained_cfg[key] for key in ("mean", "std")}

    def forward(self, pixels: Tensor) -> list[Tensor]:
        return self.model.forward_intermediates(
            normalize(pixels, **self.colours), self.taps, stop_early=True, intermediates_only=True
        )
