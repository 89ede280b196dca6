"""The plain IP-Adapter baseline, on the very samples that SCAdapter would have denoised.

Each is rebuilt from its own embedding. Where SCAdapter has a triplet, this has its rendering, at
the same weight.
"""

from typing import Any

from scadapter.configs.recipe import Recipe
from scadapter.models.baselines.ip_adapter import IPAdapter
from scadapter.models.scadapter.extractors import Extractors
from scadapter.pipelines.methods.scadapter.module import MicroBatch, SCAdapterModule


class IPAdapterModule(SCAdapterModule):
    @staticmethod
    def build_networks(
        recipe: Recipe, unet: Any, extractors: Extractors
    ) -> tuple[IPAdapter, Extractors]:
        """An IP-Adapter takes CLIP's embedding as it is, with no split into content and style."""
        plain = extractors._replace(source="none", basis=None)
        return IPAdapter(unet, extractors.tuned.shape[1]), plain

    def load(self, step: int, slots: range) -> MicroBatch:
        vanilla, triplets, crop = super().load(step, slots)
        return MicroBatch(
            vanilla, triplets and triplets._replace(content=None, references=None), crop
        )
