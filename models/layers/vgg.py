"""VGG-16's features at four scales."""

from torch import Tensor, nn
from torchvision.models.vgg import cfgs, make_layers
from torchvision.transforms.v2.functional import normalize

IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
_TAPS = (3, 8, 13, 20)  # conv1_2, conv2_2, conv3_2 and conv4_2, each after its ReLU.


class Vgg(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.features = make_layers(cfgs["D"])[: _TAPS[-1] + 1]
        self.eval().requires_grad_(False)

    def forward(self, pixels: Tensor) -> list[Tensor]:
        values, maps = normalize(pixels, **IMAGENET), []
        for number, layer in enumerate(self.features):
            values = layer(values)
            if number in _TAPS:
                maps.append(values)
        return maps
