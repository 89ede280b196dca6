"""The check that no checkpoint is saved of an adapter that training has ruined."""

import math
from collections import defaultdict

import torch
from lightning.pytorch.utilities import move_data_to_device

from scadapter.configs.errors import UserError
from scadapter.pipelines.runtime.run_files import list_checkpoints
from scadapter.pipelines.training.module import MethodModule
from scadapter.pipelines.training.validation import join_ranks, share_out

_SAMPLES = 16
_TOLERATED = 2.0  # Times the loss before training.


class DivergenceCheck:
    """Compares the loss of a few held-out samples with what it was before the first step.

    They have fixed noise. Training's own loss varies too much with the timestep to be judged.
    Every rank must build it, before it loads a checkpoint, and must call it.
    """

    def __init__(self, module: MethodModule) -> None:
        samples = module.validation_samples
        chosen = samples[:: max(1, math.ceil(len(samples) / _SAMPLES))]
        self.module = module
        self._batches = list(map(module.load_validation, share_out(module, chosen)))
        self.start = self._loss()

    def __call__(self, step: int) -> None:
        loss, module = self._loss(), self.module
        if loss <= self.start + (_TOLERATED - 1) * abs(self.start):
            return
        cause = f"adapter.learning_rate={module.settings.learning_rate:g}: lower it"
        if module.loss_scale.enabled:
            cause += ". If it is low already, set trainer.precision=bf16 or fp32"
        saved = list_checkpoints(module.context.folder)
        kept = f"The checkpoint of step {max(saved)} is kept" if saved else "No step was saved"
        raise UserError(
            f"Training diverged by step {step}: the held-out loss is {loss:.3g}, and was "
            f"{self.start:.3g} before training. The likely cause is {cause}. {kept}, and nothing "
            "is exported."
        )

    @torch.no_grad()
    def _loss(self) -> float:
        module, values = self.module, defaultdict[str, list[float]](list)
        for batch in self._batches:
            batch = move_data_to_device(batch, module.context.dist.device)
            for term, each in module.sample_losses(module.adapter, batch, False).items():
                values[term] += each.tolist()
        means = {
            term: torch.tensor(each).mean() for term, each in join_ranks(module, values).items()
        }
        return module.total(means).item() if means else 0.0
