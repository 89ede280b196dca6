"""StyDiff's training step and its picture, and each as it would plainly be written."""

import itertools
from functools import partial
from pathlib import Path
from typing import Any

import diffusers
import torch
from torch import Tensor

from benchmarks.measuring import DEVICE, Usage, timed
from benchmarks.plan import Plan
from scadapter import SCAdapterPipeline
from scadapter.configs.export import ExportConfig
from scadapter.configs.recipe import Recipe
from scadapter.data.datasets.pairs import PairBatch
from scadapter.data.imaging.pixels import to_tensor
from scadapter.models.diffusion.backbone import encode_moments
from scadapter.models.diffusion.noising import NoisedBatch
from scadapter.models.diffusion.residuals import as_kwargs
from scadapter.models.diffusion.sampling import make_scheduler
from scadapter.models.loading.export import write_export
from scadapter.pipelines.methods.stydiff.module import StyDiffModule
from scadapter.pipelines.runtime.context import Context


class PlainStyDiff(StyDiffModule):
    """The same networks and terms. Each input is encoded where it is used, in every step."""

    def sample_losses(self, adapter: Any, batch: PairBatch, training: bool) -> dict[str, Tensor]:
        backbone, target = self.backbone, batch.of_target(batch.content, batch.style)
        text = backbone.encode_text([""] * len(target))
        noised = (
            NoisedBatch.drawn(backbone, encode_moments(backbone.pipe.vae, pixels), draws, text)
            for pixels, draws in ((batch.content, batch.draws), (target, batch.target_draws))
        )
        return self.objective(adapter, batch, *noised)


def stydiff_usages(recipe: Recipe, folder: Path, plan: Plan, plain: bool) -> dict[str, Usage]:
    recipe = recipe.model_copy(update={"resolution": plan.side})
    kind = PlainStyDiff if plain else StyDiffModule
    module = kind(Context(recipe, folder, "adapter"), has_data=False)
    draw = _plain_drawing(module, plan) if plain else _our_drawing(module, folder, plan)
    draw()
    usages = {"picture": timed(draw, runs=plan.runs)}
    optimiser, blank = module.configure_optimizers(), module.load_blank(plan.batch)
    rows = blank.style_targets
    # Half of all targets are the style image.
    batches = itertools.cycle([blank, blank._replace(style_targets=rows[:0])])

    def step() -> None:
        batch = module.transfer_batch_to_device(next(batches), DEVICE, 0)
        optimiser.zero_grad()
        module.training_step(batch)["loss"].backward()
        optimiser.step()

    def both_kinds() -> None:
        step()
        step()

    step()
    return usages | {"step": timed(both_kinds, 2 * plan.batch, plan.runs)}


def _our_drawing(module: StyDiffModule, folder: Path, plan: Plan) -> Any:
    config, export = ExportConfig.from_recipe(module.context.recipe), folder / "stydiff"
    write_export(export, config, module.adapter.state_dict(), {}, False)
    pipe = SCAdapterPipeline.from_pipe(module.backbone.pipe, export)
    pipe.set_progress_bar_config(disable=True)
    return partial(pipe, *plan.pair)


def _plain_drawing(module: StyDiffModule, plan: Plan) -> Any:
    preset, base = module.context.recipe.sampling, module.backbone.pipe
    scheduler = make_scheduler(preset.scheduler, base.scheduler.config)
    pipe = diffusers.AutoPipelineForImage2Image.from_pipe(base, scheduler=scheduler)
    pipe.set_progress_bar_config(disable=True)

    @torch.no_grad()
    def draw() -> None:
        content, style = (to_tensor(one)[None].to(DEVICE) for one in plan.pair)
        features = module.encoder(content, True, False), module.encoder(style, False, True)
        pipe(
            "",
            image=content,
            strength=preset.denoise,
            num_inference_steps=preset.steps,
            guidance_scale=preset.guidance,
            cross_attention_kwargs=as_kwargs(module.adapter(*features)),
        )

    return draw
