"""The Lightning module that every method extends: one optimiser, clipping and loss scaling."""

import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import lightning
import torch
from torch import Tensor
from torch._inductor.runtime.cache_dir_utils import default_cache_dir

from scadapter.configs.errors import UserError
from scadapter.models.diffusion.adapters import StyleAdapter
from scadapter.models.diffusion.backbone import Backbone
from scadapter.models.inference.input_images import InputImage
from scadapter.models.inference.requests import Request
from scadapter.pipelines.runtime.context import Context
from scadapter.pipelines.runtime.run_files import COMPILED
from scadapter.pipelines.training.loss_scale import LossScale


class MethodModule(lightning.LightningModule, ABC):
    """`adapter` must be its only submodule, so that no engine casts or saves a frozen model."""

    validation_samples: Sequence[Any]  # Held out, and in the same order on every rank.
    reference_term = ""  # The term by which `load_shuffled` is compared with `load_validation`.

    def __init__(self, context: Context, backbone: Backbone, adapter: StyleAdapter) -> None:
        super().__init__()
        self.context, self.backbone, self.adapter = context, backbone, adapter
        self.settings = context.recipe.adapter
        self.loss_scale = LossScale(adapter, backbone.dtype == torch.float16)
        self.gradient_norm = torch.zeros(())
        adapter.attach(backbone.unet)
        compiles = context.recipe.trainer.compile
        if compiles or (compiles is None and backbone.device.type == "cuda"):
            _keep_compiler_cache(context)
            backbone.compile_training()

    @property
    @abstractmethod
    def terms(self) -> tuple[str, ...]:
        """The names of the loss terms. Each is logged as loss_<term> and val_<term>."""

    @abstractmethod
    def load(self, step: int, slots: range) -> Any:
        """These `slots` of a step's global batch, with `keys`. It may run in a worker process."""

    @abstractmethod
    def load_validation(self, samples: list[Any]) -> Any:
        """A batch of some `validation_samples`, with the same noise every time."""

    def load_shuffled(self, samples: list[Any]) -> Any:
        """That batch with the same targets and noise, but with other samples' style references.

        None leaves these samples out of the learning score.
        """
        return None

    def load_blank(self, size: int) -> Any:
        """The largest batch of `size` slots, without any data. `Method.rehearsal` needs it."""
        raise UserError(f"method={self.context.recipe.method} has a rehearsal, but no load_blank.")

    def validation_group(self, sample: Any) -> object:
        """Only samples of one group share a validation batch."""
        return None

    @abstractmethod
    def sample_losses(self, adapter: Any, batch: Any, training: bool) -> dict[str, Tensor]:
        """Each sample's value of each term. In `training`, one without weight may be left out."""

    @abstractmethod
    def total(self, losses: dict[str, Tensor]) -> Tensor:
        """The loss to minimise, from the mean of each term."""

    @abstractmethod
    def grid_images(self) -> tuple[list[InputImage], dict[str, InputImage]]:
        """The held-out contents of the sample grid, and its references by their headings."""

    @abstractmethod
    def grid_conditioning(self, adapter: Any, row: int, requests: list[Request]) -> dict[str, Any]:
        """The `cross_attention_kwargs` for some `requests` of one `row` of that grid."""

    def configure_optimizers(self) -> torch.optim.Optimizer:
        self.optimiser = torch.optim.AdamW(
            self.adapter.parameters(),
            self.settings.learning_rate,
            weight_decay=self.settings.weight_decay,
            fused=self.backbone.device.type == "cuda",
        )
        return self.optimiser

    def training_step(self, batch: Any) -> dict[str, Tensor]:
        each = self.sample_losses(self.adapter, batch, training=True)
        losses = {term: values.mean() for term, values in each.items()}
        terms = {term: loss.detach() for term, loss in losses.items()}
        return terms | {"loss": self.loss_scale.apply(self.total(losses))}

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        if optimizer is not self.optimiser:  # ZeRO's wrapper, which clips and skips by itself.
            return
        limit = self.settings.max_grad_norm
        self.gradient_norm = torch.nn.utils.clip_grad_norm_(self.adapter.parameters(), limit)
        if self.loss_scale.enabled and not self.gradient_norm.isfinite():
            self.adapter.zero_grad()


def _keep_compiler_cache(context: Context) -> None:
    """Unless the user has named a place, torch would use the node's own, which a requeue leaves.

    Each node has a folder, since Triton's cache is not safe for writers on several machines.
    """
    variable, dist = "TORCHINDUCTOR_CACHE_DIR", context.dist
    named = os.environ.get(variable, default_cache_dir())  # torch fills it in by itself.
    if named == default_cache_dir() or Path(named).parent.name == COMPILED:
        os.environ[variable] = str(context.run / COMPILED / f"node-{dist.rank // dist.local_size}")
