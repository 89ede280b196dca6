"""SCAdapter's objective (Section 3.4). Nothing is drawn here: noise and timesteps are arguments."""

from typing import NamedTuple

from torch import Tensor

from scadapter.models.diffusion.backbone import Backbone
from scadapter.models.diffusion.noising import NoisedBatch, denoising_loss
from scadapter.models.scadapter.adapter import Condition, PromptAdapter
from scadapter.models.scadapter.clip import ClipFeatures
from scadapter.models.scadapter.extractors import Extractors

type Drops = tuple[Tensor, Tensor]  # Boolean (B,): the samples that go without content; style.


class SCAdapterObjective(NamedTuple):
    """The three equations. It is no `nn.Module`, so no trainer casts or saves the frozen models."""

    backbone: Backbone
    extractors: Extractors
    consistency_weight: float  # Lambda.

    def vanilla(
        self, adapter: PromptAdapter, image: ClipFeatures, noised: NoisedBatch, drops: Drops
    ) -> Tensor:
        """Eq. 9, for each sample: denoise an image, given its own content and its own style.

        That is Eq. 10 with the image as I_C, I_S and I_T. At omega = 0, CSAdaIN blends nothing in.
        """
        return self.consistency(adapter, image, image, 0.0, noised, drops)

    def consistency(
        self,
        adapter: PromptAdapter,
        content: ClipFeatures,
        reference: ClipFeatures,
        omega: Tensor | float,
        noised: NoisedBatch,
        drops: Drops,
    ) -> Tensor:
        """Eq. 10, for each sample: denoise I_T, given C(I_C) and CSAdaIN(S(I_S), S(I_C), omega).

        `noised` holds the latents of I_T, with their noise, timesteps and prompts.
        """
        condition = Condition.of(self.extractors, content, reference, omega).dropping(*drops)
        return denoising_loss(self.backbone, noised, adapter(condition).as_kwargs())

    def joint(self, vanilla: Tensor, consistency: Tensor | None = None) -> Tensor:
        """Eq. 11. Most steps have no consistency term."""
        return vanilla if consistency is None else vanilla + self.consistency_weight * consistency
