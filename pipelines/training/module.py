"""The Lightning module that every method extends: one optimiser, clipping and loss scaling."""

from typing import Any, ClassVar

import lightning
import torch
from PIL import Image
from torch import Tensor

from scadapter.models.backbone import Backbone
from scadapter.models.steering import StyleAdapter
from scadapter.pipelines.running.context import Context
from scadapter.pipelines.training.loss_scale import LossScale


class MethodModule(lightning.LightningModule):
    """`adapter` must be its only submodule, so that no engine casts or saves a frozen model."""

    TERMS: ClassVar[tuple[str, ...]]  # Each is logged as loss_<term> and val_<term>.

    def __init__(self, context: Context, backbone: Backbone, adapter: StyleAdapter) -> None:
        super().__init__()
        self.context, self.backbone, self.adapter = context, backbone, adapter
        self.settings = context.recipe.adapter
        self.loss_scale = LossScale(adapter, backbone.dtype == torch.float16)
        self.gradient_norm = torch.zeros(())
        adapter.attach(backbone.unet)
        compiles = context.recipe.trainer.compile
        if compiles or (compiles is None and backbone.device.type == "cuda"):
            backbone.compile_training()

    @classmethod
    def build(cls, context: Context) -> MethodModule:
        """With the weights that training starts from. torch has been seeded."""
        raise NotImplementedError

    @classmethod
    def exported(
        cls, context: Context, weights: dict[str, Tensor]
    ) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """An export's tensors, given the trained ones, and this method's keys of its config."""
        recipe = context.recipe
        return weights, {"options": recipe.document().get(recipe.method, {})}

    def load(self, step: int, slots: range) -> Any:
        """These places of a step's global batch, with `keys`. It may run in a worker process."""
        raise NotImplementedError

    def losses(self, batch: Any) -> dict[str, Tensor]:
        """The mean of each term that this batch has."""
        raise NotImplementedError

    def total(self, losses: dict[str, Tensor]) -> Tensor:
        raise NotImplementedError

    def validation_losses(self, adapter: Any) -> dict[str, float]:
        """Each term on held-out images, under fixed noise. Every rank calls this."""
        raise NotImplementedError

    def sample_sheet(self, adapter: Any) -> Image.Image | None:
        """Some transfers of held-out images. Every rank calls this; the first one's is kept."""
        raise NotImplementedError

    def configure_optimizers(self) -> torch.optim.Optimizer:
        self.optimiser = torch.optim.AdamW(
            self.adapter.parameters(),
            self.settings.learning_rate,
            weight_decay=self.settings.weight_decay,
            fused=self.backbone.device.type == "cuda",
        )
        return self.optimiser

    def training_step(self, batch: Any) -> dict[str, Tensor]:
        losses = self.losses(batch)
        terms = {term: loss.detach() for term, loss in losses.items()}
        return terms | {"loss": self.loss_scale.apply(self.total(losses))}

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        if optimizer is not self.optimiser:  # ZeRO's wrapper, which clips and skips by itself.
            return
        limit = self.settings.max_grad_norm
        self.gradient_norm = torch.nn.utils.clip_grad_norm_(self.adapter.parameters(), limit)
        if self.loss_scale.enabled and not self.gradient_norm.isfinite():
            self.adapter.zero_grad()
