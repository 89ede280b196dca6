"""Random weights for the metrics' networks, under the real files' key names."""

import timm
import torch
import torchvision
from safetensors.torch import save_file
from torchvision.models.inception import Inception3, InceptionAux
from torchvision.models.vgg import cfgs, make_layers


def art_inception():
    """torchvision's keys, with the art network's two classifiers and two auxiliary ones."""
    network = Inception3(aux_logits=False, init_weights=False)
    for module in network.modules():
        if isinstance(module, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(module.weight)
    weights = {k: v for k, v in network.state_dict().items() if not k.startswith("fc.")}
    for head, classes in (("1", 5), ("2", 7)):
        weights |= torch.nn.Linear(2048, classes).state_dict(prefix=f"fc{head}.")
        weights |= InceptionAux(768, classes).state_dict(prefix=f"AuxLogits{head}.")
    return weights


def vgg():
    layers = make_layers(cfgs["D"])[:21]
    for layer in layers:
        if isinstance(layer, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(layer.weight)
    return layers


def write(folder):
    """The files by their names in the catalogue."""
    torch.manual_seed(0)
    torch.save(art_inception(), folder / "inception.pth")
    alexnet = torchvision.models.alexnet().features.state_dict(prefix="features.")
    torch.save(alexnet, folder / "alexnet.pth")
    save_file(vgg().state_dict(prefix="features."), folder / "vgg.safetensors")
    save_file(timm.create_model("resnet18").state_dict(), folder / "resnet.safetensors")
    return {path.stem: path for path in folder.iterdir()}
