"""All that happens between two steps: warm-up, EMA, logging, validation, saving and stopping."""

import copy
import logging
import time
from typing import Any

import lightning
import torch

from scadapter.data.imaging.images import to_jpeg
from scadapter.data.storage.files import write_bytes
from scadapter.pipelines.runtime import stopping
from scadapter.pipelines.runtime.context import Context
from scadapter.pipelines.runtime.progress import Progress
from scadapter.pipelines.runtime.run_files import sample_sheet_path
from scadapter.pipelines.training import optimiser_state
from scadapter.pipelines.training.checkpoints import Checkpoint, save_checkpoint
from scadapter.pipelines.training.divergence import DivergenceCheck
from scadapter.pipelines.training.learning_rate import rate_schedule
from scadapter.pipelines.training.metrics_logger import MetricsLogger
from scadapter.pipelines.training.module import MethodModule
from scadapter.pipelines.training.validation import sample_grid, validation_losses

log = logging.getLogger(__name__)


class TrainingCallback(lightning.Callback):
    """Its `step` counts from the start of training. Lightning's own restarts on resuming."""

    def __init__(
        self,
        context: Context,
        module: MethodModule,
        progress: Progress,
        resumed: Checkpoint | None,
    ) -> None:
        self.context, self.module, self.settings = context, module, context.recipe.adapter
        self.progress, self._resumed = progress, resumed
        self.step = resumed.step if resumed else 0
        self._check_divergence = DivergenceCheck(module.to(context.dist.device))
        self._rate_at = rate_schedule(self.settings)
        self.ema = None
        if self.settings.ema_decay:
            self.ema = copy.deepcopy(module.adapter).requires_grad_(False).to(context.dist.device)
        if resumed:  # Before the strategy starts, since ZeRO takes its own copy of the weights.
            module.adapter.load_state_dict(resumed.part("weights"))
            module.loss_scale.value = resumed.counters["loss_scale"]
            module.loss_scale.clean_steps = int(resumed.counters["clean_steps"])
            if self.ema:
                self.ema.load_state_dict(resumed.part("ema"))

    def on_train_start(self, *_: Any) -> None:
        resumed, self._resumed = self._resumed, None
        optimiser_state.allocate(self.module, int(resumed.counters["updates"]) if resumed else 0)
        if resumed:
            optimiser_state.scatter(self.module, resumed.tensors)
        self.metrics_logger = MetricsLogger(self.context, self.module.terms, self.step)
        self._idle_since = time.perf_counter()

    def on_train_batch_start(self, *_: Any) -> None:
        self._waited = time.perf_counter() - self._idle_since
        self.module.optimiser.param_groups[0]["lr"] = self._rate_at(self.step)

    def on_train_batch_end(
        self, trainer: lightning.Trainer, _: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self.metrics_logger.add_pass(batch.keys, outputs, self._waited)
        if (batch_idx + 1) % trainer.accumulate_grad_batches == 0:
            trainer.should_stop = self._after_step()
        self._idle_since = time.perf_counter()

    def _after_step(self) -> bool:
        """Whether to stop."""
        settings, dist, rate = self.settings, self.context.dist, self._rate_at(self.step)
        self.step += 1
        self._note_update()
        last = self.step == settings.steps
        validates = last or self.step % settings.validate_every == 0
        figures = {}
        if validates or self.step % settings.log_every == 0:
            row = self.metrics_logger.close_row(self.step, rate)
            figures["loss"] = next(row[name] for name in row if name.startswith("loss_"))
            self.metrics_logger.write(self.step, row)
        self.progress.advance(1, **figures)
        saves = validates or self.step % settings.checkpoint_every == 0
        if saves:  # First, so that a validation that fails or is killed costs no step.
            self._save()
        if validates:
            self._validate()
        stops = dist.any(stopping.requested())
        if stops and not saves:
            self._save()
        if stops and not last:
            log.info("adapter: stopped and saved at step %d.", self.step)
        return stops

    @torch.no_grad()
    def _validate(self) -> None:
        adapter = self.ema or self.module.adapter
        losses = validation_losses(self.module, adapter)
        self.metrics_logger.add_validation(self.step, losses)
        sheet = sample_grid(self.module, adapter) if self.settings.sample_images else None
        if sheet and self.context.dist.is_main_process:
            path = sample_sheet_path(self.context.folder, self.step)
            write_bytes(path, to_jpeg(sheet))
            self.context.tracker.image("samples", path, self.step)
        self.metrics_logger.reset()  # Validation is no part of the next row's time.

    def _note_update(self) -> None:
        module, norm = self.module, self.module.gradient_norm
        if optimiser_state.zero_optimiser(module):
            engine: Any = module.trainer.model
            norm = torch.as_tensor(engine.get_global_grad_norm(), device=self.context.dist.device)
        if not (module.loss_scale.enabled and module.loss_scale.update(norm.item())):
            self.metrics_logger.add_norm(norm)
        if self.ema and self.settings.ema_decay:
            # Early on, the average must not be held back by the starting weights.
            decay = min(self.settings.ema_decay, self.step / (self.step + 9))
            weights = [weight.detach() for weight in module.adapter.parameters()]
            torch._foreach_lerp_(list(self.ema.parameters()), weights, 1 - decay)

    def _save(self) -> None:
        module, dist = self.module, self.context.dist
        self.metrics_logger.check_finite(self.step)
        self._check_divergence(self.step)
        tensors = optimiser_state.gather(module, keep=dist.is_main_process)
        if dist.is_main_process:
            for part, network in (("weights", module.adapter), ("ema", self.ema)):
                for name, weight in network.state_dict().items() if network else ():
                    tensors[f"{part}.{name}"] = weight.to("cpu", copy=True)
            counters = {
                "step": self.step,
                "updates": optimiser_state.count_updates(module),
                "loss_scale": module.loss_scale.value,
                "clean_steps": module.loss_scale.clean_steps,
            }
            checkpoint = Checkpoint(tensors, counters)
            save_checkpoint(self.context.folder, checkpoint, self.settings.keep_checkpoints)
        dist.gather(None)
