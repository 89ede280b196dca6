"""The Frechet distance, and the Inception network that ArtFID takes it with."""

import torch
from torch import Tensor, nn
from torchvision.models.inception import Inception3, InceptionAux

_CLASSIFIERS = ("fc1.", "fc2.", "AuxLogits1.fc.", "AuxLogits2.fc.")


def frechet_distance(first: Tensor, second: Tensor, repeats: int = 1) -> float:
    """Between Gaussians fitted to the rows of `first`, and to those of `second` `repeats` times.

    With covariances A'A and B'B, the trace of the root of their product is the sum of the singular
    values of AB'. That takes no matrix root, so singular covariances do no harm.
    """

    both_tall = min(len(first), len(second)) > first.shape[1]

    def factor(rows: Tensor, times: int) -> Tensor:
        centred = (rows - rows.mean(0)) * (times / (times * len(rows) - 1)) ** 0.5
        return torch.linalg.qr(centred, "r").R if both_tall else centred

    first, second = first.double(), second.double()
    a, b = factor(first, 1), factor(second, repeats)
    spreads = a.square().sum() + b.square().sum() - 2 * torch.linalg.svdvals(a @ b.T).sum()
    return ((first.mean(0) - second.mean(0)).square().sum() + spreads.clamp(min=0)).item()


def art_inception(weights: dict[str, Tensor]) -> nn.Module:
    """A network from RGB in [0, 1], neither normalised nor resized, to 2,048 features.

    It is torchvision's network with two auxiliary branches, which are loaded only so that the load
    can be strict. The classifiers, which the published file appears to lack, play no part.
    """
    network = Inception3(aux_logits=False, init_weights=False)
    for name in ("AuxLogits1", "AuxLogits2"):
        network.add_module(name, InceptionAux(768, 1))
    for name in ("fc", "AuxLogits1.fc", "AuxLogits2.fc"):
        network.set_submodule(name, nn.Identity())
    network.load_state_dict({k: v for k, v in weights.items() if not k.startswith(_CLASSIFIERS)})
    return network.eval().requires_grad_(False)
