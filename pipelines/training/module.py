"""The adapter's Lightning module: the joint objective, on cached features or on pixels."""

from typing import NamedTuple

import lightning
import torch
from torch import Tensor

from scadapter.configs import schema
from scadapter.data.batches import Batch
from scadapter.models.adapter import Adapter, Condition
from scadapter.models.attention import install_injection
from scadapter.models.backbone import Backbone
from scadapter.models.extractors import Extractors
from scadapter.models.losses import denoising_loss, joint_loss, sample_latents, to_timesteps
from scadapter.pipelines.encoders import Encoders
from scadapter.pipelines.training.loss_scale import LossScale


class Pass(NamedTuple):
    """One device's samples for one forward and backward pass."""

    vanilla: Batch
    consistency: Batch | None


class Frozen:
    """The frozen models. They are kept out of the module, so that no engine casts or saves them."""

    def __init__(
        self, backbone: Backbone, encoders: Encoders, extractors: Extractors, noise_shift: float
    ) -> None:
        self.backbone, self.encoders, self.noise_shift = backbone, encoders, noise_shift
        self.extractors = extractors.to(backbone.device)
        install_injection(backbone.unet)

    def condition(self, batch: Batch) -> Condition:
        """Eq. 9 has the image's own style alone; Eq. 10 blends in the reference's, by omega."""
        features = self.encoders.features(batch.content or batch.target)
        references = self.extractors.style(features)
        if batch.references:
            references = self.extractors.style(self.encoders.features_of_each(batch.references))
        return Condition.of(self.extractors, features, references[:, None], batch.draws["omega"])

    def loss(self, adapter: Adapter, batch: Batch) -> Tensor:
        """The loss of each sample."""
        draws = batch.draws
        condition = self.condition(batch).dropping(draws["drop_content"], draws["drop_style"])
        return denoising_loss(
            self.backbone,
            sample_latents(self.encoders.moments(batch.target), draws["posterior_noise"]),
            draws["noise"],
            to_timesteps(draws["time"], self.backbone, self.noise_shift),
            self.backbone.encode_text(batch.prompts),
            batch.target["frame"],
            adapter(condition).as_kwargs(),
        )


class AdapterModule(lightning.LightningModule):
    def __init__(self, adapter: Adapter, frozen: Frozen, settings: schema.Adapter) -> None:
        super().__init__()
        self.adapter, self.frozen, self.settings = adapter, frozen, settings
        self.loss_scale = LossScale(adapter, frozen.backbone.dtype == torch.float16)
        self.gradient_norm = torch.zeros(())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        self.optimiser = torch.optim.AdamW(
            self.adapter.parameters(),
            self.settings.learning_rate,
            weight_decay=self.settings.weight_decay,
            fused=self.frozen.backbone.device.type == "cuda",
        )
        return self.optimiser

    def training_step(self, batch: Pass) -> dict[str, Tensor]:
        vanilla = self.frozen.loss(self.adapter, batch.vanilla).mean()
        terms, consistency = {"vanilla": vanilla.detach()}, None
        if batch.consistency:
            consistency = self.frozen.loss(self.adapter, batch.consistency).mean()
            terms["consistency"] = consistency.detach()
        loss = joint_loss(vanilla, consistency, self.settings.consistency_weight)
        return terms | {"loss": self.loss_scale.apply(loss)}

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        if optimizer is not self.optimiser:  # ZeRO's wrapper, which clips and skips by itself.
            return
        limit = self.settings.max_grad_norm
        self.gradient_norm = torch.nn.utils.clip_grad_norm_(self.adapter.parameters(), limit)
        if self.loss_scale.enabled and not self.gradient_norm.isfinite():
            self.adapter.zero_grad()
