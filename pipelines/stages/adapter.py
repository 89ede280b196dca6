"""Train the adapter of the recipe's method."""

import logging
from typing import Any

import torch
from safetensors.torch import save_file

from scadapter.data.files import atomic
from scadapter.data.seeds import derive_seed
from scadapter.pipelines.methods import module_class
from scadapter.pipelines.running import stopping
from scadapter.pipelines.running.context import Context
from scadapter.pipelines.running.records import list_checkpoints
from scadapter.pipelines.running.split import warn_of_trained_protocols
from scadapter.pipelines.trainers import Loader, Trainer
from scadapter.pipelines.training.checkpoints import load_checkpoint, newest_sound_checkpoint
from scadapter.pipelines.training.layout import split_batch
from scadapter.pipelines.training.logbook import read_metrics
from scadapter.pipelines.training.module import MethodModule
from scadapter.pipelines.training.strategies import strategy_name, trainer_options
from scadapter.pipelines.training.supervisor import Supervisor

log = logging.getLogger(__name__)
WEIGHTS = "weights.safetensors"


def work(context: Context) -> None:
    recipe, team, steps = context.recipe, context.team, context.recipe.adapter.steps
    path = team.broadcast(newest_sound_checkpoint(context.folder) if team.leads else None)
    resumed = load_checkpoint(path) if path else None
    start = resumed.step if resumed else 0
    if start == steps:
        return
    if team.leads:
        warn_of_trained_protocols(context)
    layout, module = split_batch(recipe, team.size), build_module(context)

    def load(index: int) -> Any:
        step, number = divmod(index, layout.passes)
        return module.load(step, layout.slots(team.rank, number))

    loader = Loader(context, range(start * layout.passes, steps * layout.passes), load)
    log.info(
        "adapter: from step %d on %s; a batch is %d processes x %d passes x %d samples (%s, %s).",
        *(start, strategy_name(recipe, team), team.size, layout.passes, layout.size),
        *(team.device.type, str(module.backbone.dtype).removeprefix("torch.")),
    )
    with context.progress(steps, start, "steps") as progress:
        supervisor = Supervisor(context, module, progress, resumed)
        del resumed
        options = trainer_options(recipe, team, layout)
        team.barrier()  # Nodes load at their own pace.
        Trainer(team.device, max_epochs=1, callbacks=[supervisor], **options).fit(module, loader)
    if supervisor.step < steps:
        raise stopping.StoppedError


def finish(context: Context) -> dict[str, Any]:
    settings = context.recipe.adapter
    checkpoint = load_checkpoint(list_checkpoints(context.folder)[settings.steps])
    weights = checkpoint.part("ema" if settings.ema_decay else "weights")
    with atomic(context.folder / WEIGHTS) as partial:
        save_file(weights, partial)
    rows = read_metrics(context.folder / "metrics.csv")
    # The last step has none if a signal cut its validation short.
    latest = {k: v for row in rows[-1:] for k, v in row.items() if k.startswith("val_")}
    parameters = sum(weight.numel() for weight in checkpoint.part("exp_avg").values())
    return {"steps": settings.steps, "parameters": parameters} | latest


def build_module(context: Context) -> MethodModule:
    torch.manual_seed(derive_seed(context.recipe.training_seed, "adapter"))
    return module_class(context.recipe.method).build(context)
