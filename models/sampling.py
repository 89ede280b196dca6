"""Sampling, through diffusers' own pipelines."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from diffusers import (
    AutoPipelineForImage2Image,
    AutoPipelineForText2Image,
    DDIMScheduler,
    DPMSolverMultistepScheduler,
    LCMScheduler,
)
from torch import Tensor

from scadapter.configs.errors import UserError
from scadapter.configs.schema import Sampling
from scadapter.models.backbone import Backbone, Text
from scadapter.models.hints import make_hints
from scadapter.models.shortcuts import is_compiled, sparing_controlnet, sparing_unet

# The settings are those that another scheduler's config would otherwise bring along, or lack.
_SCHEDULERS: dict[str, tuple[Any, dict[str, Any]]] = {
    "ddim": (DDIMScheduler, {"clip_sample": False}),
    "dpm++": (
        DPMSolverMultistepScheduler,
        {"algorithm_type": "dpmsolver++", "solver_type": "midpoint"},
    ),
    "lcm": (LCMScheduler, {"clip_sample": False}),
}


@dataclass(frozen=True)
class Draw:
    """One batch to be sampled."""

    pixels: Tensor  # (B, 3, H, W): the size, what the ControlNet sees, and the start of img2img.
    text: Text
    generators: Sequence[torch.Generator]
    denoise: float | None = None  # Start from `pixels` noised this far, and not from pure noise.
    attention: dict[str, Any] | None = None
    negative: Text | None = None
    scheduler: Any = None  # In place of the one that the settings name.
    progress: dict[str, Any] = field(default_factory=lambda: {"disable": True})  # For tqdm.
    options: dict[str, Any] = field(default_factory=dict)  # For the pipeline's call, as they are.
    start: Tensor | None = None  # Pixels for img2img to start from, in place of `pixels`.


def seeded(seeds: Sequence[int]) -> list[torch.Generator]:
    """On the CPU and one for each image, so that a seed means the same in any batch or device."""
    return [torch.Generator().manual_seed(int(seed)) for seed in seeds]


def make_scheduler(name: str, config: Any) -> Any:
    kind, settings = _SCHEDULERS[name]
    return kind.from_config(config, **settings)


@torch.no_grad()
def sample(backbone: Backbone, sampling: Sampling, draw: Draw) -> Tensor:
    """Pixels in fp32, unless `draw.options` asks for latents."""
    negative = draw.negative or backbone.encode_text([None] * len(draw.pixels))
    arguments = _arguments(backbone, sampling, draw, negative)
    parts: dict[str, Any] = {"add_watermarker": False} if backbone.is_xl else {}
    parts["scheduler"] = draw.scheduler or make_scheduler(
        sampling.scheduler, backbone.pipe.scheduler.config
    )
    if sampling.control != "none":
        parts["controlnet"] = backbone.controlnet(sampling.control)
        hints = make_hints(draw.pixels, sampling.control)
        arguments["image" if draw.denoise is None else "control_image"] = hints
        arguments["controlnet_conditioning_scale"] = float(sampling.control_scale)
    task = AutoPipelineForText2Image if draw.denoise is None else AutoPipelineForImage2Image
    pipe = task.from_pipe(backbone.pipe, **parts)
    pipe.set_progress_bar_config(**draw.progress)
    with contextlib.ExitStack() as stack:
        # A callback that is handed more than the latents may change the prompt or the hint.
        if arguments.get("callback_on_step_end_tensor_inputs", ["latents"]) == ["latents"]:
            guided = sampling.guidance > 1
            twins = guided and draw.text.equals(negative)
            if "controlnet" in parts:
                stack.enter_context(sparing_controlnet(parts["controlnet"], twins))
            if not is_compiled(backbone.unet):  # Or it would compile again for each picture.
                # SDXL's prompt also enters with the timestep, before any attention.
                stack.enter_context(
                    sparing_unet(backbone.unet, twins if backbone.is_xl else guided)
                )
        images = pipe(**arguments).images.float()
    if not images.isfinite().all():
        raise UserError(
            "Sampling gave non-finite pixels. In fp16, use bf16 or an fp16-safe models.vae."
        )
    return images


def _arguments(
    backbone: Backbone, sampling: Sampling, draw: Draw, negative: Text
) -> dict[str, Any]:
    arguments: dict[str, Any] = {
        "prompt_embeds": draw.text.tokens,
        "negative_prompt_embeds": negative.tokens,
        "num_inference_steps": sampling.steps,
        "guidance_scale": sampling.guidance,
        "generator": list(draw.generators),
        "cross_attention_kwargs": draw.attention,
        "output_type": "pt",
    }
    if backbone.is_xl:
        arguments["pooled_prompt_embeds"] = draw.text.pooled
        arguments["negative_pooled_prompt_embeds"] = negative.pooled
    if draw.denoise is None:
        arguments["height"], arguments["width"] = draw.pixels.shape[-2:]
    else:  # diffusers takes int(steps * strength) steps, and fails on none.
        arguments["strength"] = min(1.0, max(draw.denoise, 1.001 / sampling.steps))
        arguments["image"] = draw.pixels if draw.start is None else draw.start
    return arguments | draw.options
