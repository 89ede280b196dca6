"""The content projector's objective, and its optimum in closed form.

    minimise over W:  mean |x W - y|^2  +  ridge * energy * |W - W0|^2

x is a grey image's features, y the mean CLIP embedding of its content over all styles, and W0 the
pretrained projector. `energy` is the mean square of x's entries, so that a ridge weight means the
same for every encoder.
"""

import torch
from torch import Tensor


class NormalEquations:
    """All that the objective needs to know of the data, summed in float64."""

    def __init__(self, width: int, embedding: int) -> None:
        self.count = 0
        self.xx = torch.zeros(width, width, dtype=torch.float64)
        self.xy = torch.zeros(width, embedding, dtype=torch.float64)
        self.yy = 0.0

    def add(self, x: Tensor, y: Tensor) -> None:
        x, y = x.double(), y.double()
        self.count += len(x)
        self.xx += (x.T @ x).cpu()
        self.xy += (x.T @ y).cpu()
        self.yy += y.square().sum().item()

    def __add__(self, other: NormalEquations) -> NormalEquations:
        total = NormalEquations(*self.xy.shape)
        vars(total).update({name: value + vars(other)[name] for name, value in vars(self).items()})
        return total

    @property
    def energy(self) -> float:
        return self.xx.diagonal().mean().item() / self.count

    def error(self, projector: Tensor) -> float:
        """mean |x W - y|^2"""
        w = projector.double().cpu()
        return ((w * (self.xx @ w - 2 * self.xy)).sum().item() + self.yy) / self.count

    def solve(self, pretrained: Tensor, ridge: float) -> Tensor:
        pull = ridge * self.energy * self.count
        gram = self.xx + pull * torch.eye(len(self.xx), dtype=torch.float64)
        solution = torch.linalg.solve(gram, self.xy + pull * pretrained.double().cpu())
        return solution.to(pretrained)


def projector_loss(
    x: Tensor, y: Tensor, projector: Tensor, pretrained: Tensor, pull: float
) -> Tensor:
    """The objective on one batch. `pull` is ridge * energy."""
    error = (x @ projector - y).square().sum(-1).mean()
    return error + pull * (projector - pretrained).square().sum()
