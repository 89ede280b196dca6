"""Train the adapter of the recipe's method."""

import logging
from dataclasses import replace
from typing import Any

import torch
from safetensors.torch import save_file

from scadapter.configs.errors import UserError
from scadapter.configs.registry import find_method
from scadapter.data.seeds import derive_seed
from scadapter.data.storage.files import atomic
from scadapter.pipelines.estimates.memory import fit_to_device
from scadapter.pipelines.evaluation.split import warn_of_trained_protocols
from scadapter.pipelines.runtime import stopping
from scadapter.pipelines.runtime.context import Context
from scadapter.pipelines.runtime.run_files import (
    GAIN,
    METRICS,
    TRAINED,
    list_checkpoints,
    read_metrics,
)
from scadapter.pipelines.runtime.trainers import BatchLoader, Trainer
from scadapter.pipelines.training.batch_plan import split_batch
from scadapter.pipelines.training.callback import TrainingCallback
from scadapter.pipelines.training.checkpoints import load_checkpoint, newest_sound_checkpoint
from scadapter.pipelines.training.metrics_logger import replay_to_wandb
from scadapter.pipelines.training.module import MethodModule
from scadapter.pipelines.training.strategies import strategy_name, trainer_options

log = logging.getLogger(__name__)


def work(context: Context) -> None:
    recipe, dist, steps = context.recipe, context.dist, context.recipe.adapter.steps
    path = dist.broadcast(newest_sound_checkpoint(context.folder) if dist.is_main_process else None)
    resumed = load_checkpoint(path) if path else None
    start = resumed.step if resumed else 0
    replay_to_wandb(context, start)
    if start >= steps:
        return
    if dist.is_main_process:
        warn_of_trained_protocols(context)
    recipe = fit_to_device(recipe, dist)
    context = replace(context, recipe=recipe)
    plan, module = split_batch(recipe, dist.world_size), build_module(context)

    def load(index: int) -> Any:
        step, number = divmod(index, plan.passes)
        return module.load(step, plan.slots(dist.rank, number))

    loader = BatchLoader(context, range(start * plan.passes, steps * plan.passes), load)
    log.info(
        "adapter: from step %d on %s; a batch is %d processes x %d passes x %d samples (%s, %s%s).",
        *(start, strategy_name(recipe, dist), dist.world_size, plan.passes, plan.size),
        *(dist.device.type, str(module.backbone.dtype).removeprefix("torch.")),
        ", checkpointing" * bool(recipe.trainer.gradient_checkpointing),
    )
    with context.progress(steps, start, "steps") as progress:
        callback = TrainingCallback(context, module, progress, resumed)
        del resumed
        options = trainer_options(recipe, dist, plan)
        dist.barrier()  # Nodes load at their own pace.
        Trainer(dist.device, max_epochs=1, callbacks=[callback], **options).fit(module, loader)
    if callback.step < steps:
        raise stopping.StoppedError


def finish(context: Context) -> dict[str, Any]:
    weights, counts = read_step(context, context.recipe.adapter.steps)
    with atomic(context.folder / TRAINED) as partial:
        save_file(weights, partial)
    return counts


def read_step(context: Context, step: int) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    """The weights to export from that step's checkpoint, and what a manifest says of them."""
    folder = context.run / "adapter"
    if step not in (saved := list_checkpoints(folder)):
        raise UserError(
            f"Step {step} has no checkpoint. These have: {', '.join(map(str, saved)) or 'none'}."
        )
    checkpoint = load_checkpoint(saved[step])
    row = next((row for row in read_metrics(folder / METRICS) if row["step"] == step), {})
    parameters = sum(weight.numel() for weight in checkpoint.part("exp_avg").values())
    counts: dict[str, Any] = {"steps": step, "parameters": parameters}
    counts |= {name: value for name, value in row.items() if name.startswith(("val_", GAIN))}
    return checkpoint.part("ema" if context.recipe.adapter.ema_decay else "weights"), counts


def build_module(context: Context) -> MethodModule:
    torch.manual_seed(derive_seed(context.recipe.training_seed, "adapter"))
    return find_method(context.recipe.method).module(context)
