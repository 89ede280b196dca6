"""Train the tokenizers and the attention weights with the joint objective."""

import logging
from dataclasses import replace
from typing import Any

import torch
from safetensors.torch import save_file

from scadapter.data.batches import Batches, LatentShape
from scadapter.data.cache import Reader
from scadapter.data.files import atomic
from scadapter.data.renderings import Renderings
from scadapter.data.schedule import Schedule
from scadapter.data.seeds import derive_seed
from scadapter.data.shards import HELD_OUT, RENDERINGS
from scadapter.models.adapter import Adapter
from scadapter.pipelines.encoders import Encoders
from scadapter.pipelines.running import stopping
from scadapter.pipelines.running.context import Context
from scadapter.pipelines.running.records import list_checkpoints
from scadapter.pipelines.stages.encode import run_views
from scadapter.pipelines.stages.extractor import read_extractors
from scadapter.pipelines.stages.screening import read_rejected
from scadapter.pipelines.trainers import Loader, Trainer
from scadapter.pipelines.training.checkpoints import load_checkpoint, newest_sound_checkpoint
from scadapter.pipelines.training.layout import Layout, split_batch
from scadapter.pipelines.training.logbook import read_metrics
from scadapter.pipelines.training.module import AdapterModule, Frozen, Pass
from scadapter.pipelines.training.strategies import strategy_name, trainer_options
from scadapter.pipelines.training.supervisor import Supervisor
from scadapter.pipelines.training.validation import Validation

log = logging.getLogger(__name__)
WEIGHTS = "weights.safetensors"


def work(context: Context) -> None:
    recipe, team, steps = context.recipe, context.team, context.recipe.adapter.steps
    path = team.broadcast(newest_sound_checkpoint(context.folder) if team.leads else None)
    resumed = load_checkpoint(path) if path else None
    start = resumed.step if resumed else 0
    if start == steps:
        return
    layout, module = split_batch(recipe, team.size), build_module(context)
    batches = build_batches(context, module.frozen)
    loader = _training_loader(context, batches, layout, start)
    no_drops = dict.fromkeys(("drop_text", "drop_content", "drop_style"), 0.0)
    held_out = replace(
        batches,
        renderings=Renderings(batches.styled.shards, HELD_OUT),
        settings=recipe.adapter.model_copy(update=no_drops),
    )
    log.info(
        "adapter: from step %d on %s; a batch is %d processes x %d passes x %d samples (%s, %s).",
        *(start, strategy_name(recipe, team), team.size, layout.passes, layout.size),
        *(team.device.type, str(module.frozen.backbone.dtype).removeprefix("torch.")),
    )
    with context.progress(steps, start, "steps") as progress:
        validation = Validation(context, module.frozen, held_out)
        supervisor = Supervisor(context, module, validation, progress, resumed)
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
    latest = {name: value for row in rows for name, value in row.items() if name.startswith("val_")}
    parameters = sum(weight.numel() for weight in weights.values())
    return {"steps": settings.steps, "parameters": parameters} | latest


def build_module(context: Context) -> AdapterModule:
    recipe, backbone = context.recipe, context.load_backbone()
    extractors = read_extractors(context.run)
    torch.manual_seed(derive_seed(recipe.seed, "adapter"))
    adapter = Adapter(backbone.unet, extractors.tuned.shape[1], recipe.adapter.network)
    encoders = Encoders(recipe.models, context.team.device)
    frozen = Frozen(backbone, encoders, extractors, recipe.adapter.noise_shift)
    return AdapterModule(adapter, frozen, recipe.adapter)


def build_batches(context: Context, frozen: Frozen) -> Batches:
    """Live and cached training differ only in which stage's shards are read."""
    settings, views = context.recipe.adapter, run_views(context)
    stages = ("curate", "triplets") if settings.features == "live" else ("encode", "encode")
    images, styled = (Reader(context.shards(stage), views) for stage in stages)
    renderings = Renderings(styled.shards, RENDERINGS, read_rejected(context.run))
    return Batches(images, styled, renderings, LatentShape(*frozen.backbone.latent_shape), settings)


def _training_loader(context: Context, batches: Batches, layout: Layout, start: int) -> Loader:
    settings, seed = context.recipe.adapter, context.recipe.seed
    schedule = Schedule(batches.images.shards, batches.renderings, context.buckets, settings, seed)

    def load(index: int) -> Pass:
        step, number = divmod(index, layout.passes)
        slots = layout.slots(context.team.rank, number)
        vanilla, triplets = schedule.samples(step, slots)
        seeds = [(seed, step, slot) for slot in slots]
        consistency = batches.consistency(triplets, seeds) if triplets else None
        return Pass(batches.vanilla(vanilla, seeds), consistency)

    return Loader(context, range(start * layout.passes, settings.steps * layout.passes), load)
