"""StyDiff's Eq. 4: a frozen timm model's features at four scales."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torchvision.transforms.v2.functional import normalize

from scadapter.configs.errors import UserError
from scadapter.models.layers.vgg import Vgg

_SCALES = 4


class Scale(NamedTuple):
    channels: int
    stride: int  # Pixels for each cell of the map, along a side.


class FeatureMaps(nn.Module):
    """VGG-16 gives the paper's layers, a ViT evenly spaced blocks, others their first stages."""

    def __init__(self, network: Vgg | TimmMaps) -> None:
        super().__init__()
        self.network = network
        vgg_scales = [Scale(64 << number, 1 << number) for number in range(_SCALES)]
        self.scales = network.scales if isinstance(network, TimmMaps) else vgg_scales
        self.eval().requires_grad_(False).to(memory_format=torch.channels_last)

    def forward(self, pixels: Tensor) -> list[Tensor]:
        """From RGB (B, 3, H, W) in [0, 1], of any size, to maps in fp32."""
        pixels = pixels.contiguous(memory_format=torch.channels_last)
        return [maps.float() for maps in self.network(pixels)]


class TimmMaps(nn.Module):
    def __init__(self, model: Any, is_vit: bool) -> None:
        super().__init__()
        self.model = model
        stages = getattr(model, "feature_info", [])
        if not hasattr(model, "forward_intermediates") or len(stages) < _SCALES:
            raise UserError(f"models.encoder gives no features at {_SCALES} depths. Use another.")
        step = len(stages) // _SCALES if is_vit else 1
        self.taps = list(range(step - 1, step * _SCALES, step))
        self.scales = [Scale(stages[n]["num_chs"], stages[n]["reduction"]) for n in self.taps]
        self.colours = {key: model.pretrained_cfg[key] for key in ("mean", "std")}

    def forward(self, pixels: Tensor) -> list[Tensor]:
        return self.model.forward_intermediates(
            normalize(pixels, **self.colours), self.taps, stop_early=True, intermediates_only=True
        )
