"""The Frechet distance, and the Inception network that ArtFID takes it with."""

import torch
from torch import Tensor, nn
from torchvision.models.inception import Inception3, InceptionAux


def frechet_distance(first: Tensor, second: Tensor, repeats: int = 1) -> float:
    """Between Gaussians fitted to the rows of `first`, and to those of `second` `repeats` times.

    With covariances A'A and B'B, the trace of the root of their product is the sum of the singular
    values of AB'. That takes no matrix root, so singular covariances do no harm.
    """

    def factor(rows: Tensor, times: int) -> Tensor:
        centred = (rows - rows.mean(0)) * (times / (times * len(rows) - 1)) ** 0.5
        return torch.linalg.qr(centred, "r").R if len(rows) > rows.shape[1] else centred

    first, second = first.double(), second.double()
    a, b = factor(first, 1), factor(second, repeats)
    spreads = a.square().sum() + b.square().sum() - 2 * torch.linalg.svdvals(a @ b.T).sum()
    return ((first.mean(0) - second.mean(0)).square().sum() + spreads.clamp(min=0)).item()


def art_inception(weights: dict[str, Tensor]) -> nn.Module:
    """From RGB in [0, 1], neither normalised nor resized, to 2,048 features.

    It is torchvision's network with two sets of heads, which are loaded only so that every key of
    the file is accounted for.
    """
    network = Inception3(aux_logits=False, init_weights=False)
    network.fc = nn.Identity()
    for head in "12":
        classes = len(weights.get(f"fc{head}.bias", ())) or 1
        network.add_module(f"fc{head}", nn.Linear(2048, classes))
        network.add_module(f"AuxLogits{head}", InceptionAux(768, classes))
    network.load_state_dict(weights)
    return network.eval().requires_grad_(False)
