"""The plain IP-Adapter baseline, on the very samples that SCAdapter would have denoised.

Each is rebuilt from its own embedding. Where SCAdapter has a triplet, this has its rendering, at
the same weight.
"""

from typing import Any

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
