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
from scadapter.configs.sampling import PresetConfig
from scadapter.data.datasets.pairs import PairBatch
from scadapter.data.imaging.pixels import to_tensor
from scadapter.models.diffusion.backbone import encode_moments
from scadapter.models.diffusion.convolutions import WideConv2d
from scadapter.models.diffusion.noising import NoisedBatch
from scadapter.models.diffusion.residuals import as_kwargs
from scadapter.models.diffusion.sampling import make_scheduler
from scadapter.models.loading.export import write_export
from scadapter.pipelines.methods.stydiff.module import StyDiffModule
from scadapter.pipelines.runtime.context import Context


class PlainStyDiff(StyDiffModule):
    """The same networks and terms. Each input is encoded where it is used, in every step."""

    def __init__(self, context: Context, has_data: bool = True) -> None:
        super().__init__(context, has_data)
        for network in (self.backbone.unet, self.backbone.pipe.vae):
            for layer in network.modules():
                if isinstance(layer, WideConv2d):  # diffusers' own, and channels-last still.
                    layer.__class__ = torch.nn.Conv2d  # type: ignore[assignment]

    def sample_losses(self, adapter: Any, batch: PairBatch, training: bool) -> dict[str, Tensor]:
        backbone, target = self.backbone, batch.of_target(batch.content, batch.style)
        text = backbone.encode_text([""] * len(target))
        noised = (
            NoisedBatch.drawn(backbone, encode_moments(backbone.pipe.vae, pixels), draws, text)
            for pixels, draws in ((batch.content, batch.draws), (target, batch.target_draws))
        )
        return self.objective(adapter, batch, *noised)


def whole_steps(recipe: Recipe) -> PresetConfig:
    """The default sampling, with nothing reused that would change the picture."""
    return recipe.sampling.model_copy(update={"cache_interval": 1})


def stydiff_usages(recipe: Recipe, folder: Path, plan: Plan, plain: bool) -> dict[str, Usage]:
    recipe = recipe.model_copy(update={"resolution": plan.side})
    kind = PlainStyDiff if plain else StyDiffModule
    module = kind(Context(recipe, folder, "adapter"), has_data=False)
    drawings = _plain_drawings(module, plan) if plain else _our_drawings(module, folder, plan)
    drawings["picture"]()
    usages = {name: timed(draw, runs=plan.runs) for name, draw in drawings.items()}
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


def _our_drawings(module: StyDiffModule, folder: Path, plan: Plan) -> dict[str, Any]:
    recipe = module.context.recipe
    recipe = recipe.model_copy(update={"presets": {"whole": whole_steps(recipe)}})
    config, export = ExportConfig.from_recipe(recipe), folder / "stydiff"
    write_export(export, config, module.adapter.state_dict(), {}, False)
    pipe = SCAdapterPipeline.from_pipe(module.backbone.pipe, export)
    pipe.set_progress_bar_config(disable=True)
    draw = partial(pipe, *plan.pair)
    return {"picture": partial(draw, preset="whole"), "default picture": draw}


def _plain_drawings(module: StyDiffModule, plan: Plan) -> dict[str, Any]:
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

    return {"picture": draw}
