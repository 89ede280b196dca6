"""The plain IP-Adapter baseline, on the very samples that SCAdapter would have denoised.

Each is rebuilt from its own embedding. Where SCAdapter has a triplet, this has its rendering.
"""

from typing import Any

import torch
from torch import Tensor

from scadapter.configs.recipe import Recipe
from scadapter.models.baselines.ip_adapter import IPAdapter
from scadapter.pipelines.methods import scadapter


class Module(scadapter.Module):
    @staticmethod
    def first_adapter(recipe: Recipe, unet: Any, embedding: int) -> IPAdapter:
        return IPAdapter(unet, embedding)

    def load(self, step: int, slots: range) -> scadapter.Pass:
        vanilla, triplets = super().load(step, slots)
        return scadapter.Pass(
            vanilla, triplets and triplets._replace(content=None, references=None)
        )

    def total(self, losses: dict[str, Tensor]) -> Tensor:
        return torch.stack(list(losses.values())).mean()
