"""Sampling, through diffusers' own pipelines."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from diffusers import DDIMScheduler, DPMSolverMultistepScheduler, LCMScheduler
from diffusers.utils.torch_utils import randn_tensor
from torch import Tensor
from torchvision.transforms.v2.functional import rgb_to_grayscale
lazy import cv2

from scadapter.configs.errors import UserError
from scadapter.configs.sampling import Control, SamplingConfig
from scadapter.models.diffusion.backbone import Backbone, PromptEmbeds, slicing
from scadapter.models.diffusion.caching import adapted_layers, controlnet_caches, unet_caches
from scadapter.models.diffusion.deep_cache import deep_caches
from scadapter.models.diffusion.pretrained import for_task
from scadapter.models.diffusion.wrapping import wrapped

_BATCH_PIXELS = 8 * 512 * 512
_CANNY_THRESHOLDS = (100, 200)
# The settings are those that another scheduler's config would otherwise bring along, or lack.
_SCHEDULERS: dict[str, tuple[Any, dict[str, Any]]] = {
    "ddim": (DDIMScheduler, {"clip_sample": False}),
    "dpm++": (
        DPMSolverMultistepScheduler,
        {"algorithm_type": "dpmsolver++", "solver_type": "midpoint"},
    ),
    "lcm": (LCMScheduler, {"clip_sample": False}),
}


def seeded(seeds: Sequence[int]) -> list[torch.Generator]:
    """A CPU generator for each image, so that a seed means the same in any batch, on any device."""
    return [torch.Generator().manual_seed(int(seed)) for seed in seeds]


def sampling_batch(most: int, resolution: int) -> int:
    """How many pictures to sample at a time, so that it takes no more memory than training."""
    return max(1, min(most, _BATCH_PIXELS // resolution**2))


def make_scheduler(name: str, config: Any) -> Any:
    kind, settings = _SCHEDULERS[name]
    return kind.from_config(config, **settings)


@torch.no_grad()
def sample(
    backbone: Backbone,
    sampling: SamplingConfig,
    pixels: Tensor,
    text: PromptEmbeds,
    generators: Sequence[torch.Generator],
    denoise: float | None = None,
    *,
    start: Tensor | None = None,
    start_latents: Tensor | None = None,
    negative: PromptEmbeds | None = None,
    scheduler: Any = None,
    progress: dict[str, Any] | None = None,
    **options: Any,
) -> Tensor:
    """Sample one batch, and return its pixels (B, 3, H, W) in fp32.

    `pixels` gives the size, and is what the ControlNet sees. Without `denoise`, sampling starts
    from pure noise. With it, `start_latents` or `start` (by default `pixels`) is noised that far.
    `scheduler` replaces the one that `sampling` names, `progress` goes to tqdm, and `options` to
    diffusers' pipeline.
    """
    negative = negative or backbone.encode_text([None] * len(pixels))
    arguments = backbone.prompt_arguments(text, negative) | {
        "num_inference_steps": sampling.steps,
        "guidance_scale": sampling.guidance,
        "generator": list(generators),
        "output_type": "pt",
    }
    if denoise is None:
        arguments["height"], arguments["width"] = pixels.shape[-2:]
    else:  # diffusers takes int(steps * strength) steps, and fails on none.
        arguments["strength"] = min(1.0, max(denoise, 1.001 / sampling.steps))
        arguments["image"] = pixels if start is None else start
    parts: dict[str, Any] = {}
    config = backbone.pipe.scheduler.config
    parts["scheduler"] = scheduler or make_scheduler(sampling.scheduler, config)
    check_steps(parts["scheduler"], sampling.steps)
    if sampling.control != "none":
        parts["controlnet"] = backbone.controlnet(sampling.control)
        control_images = make_control_images(pixels, sampling.control)
        arguments["image" if denoise is None else "control_image"] = control_images
        arguments["controlnet_conditioning_scale"] = float(sampling.control_scale)
    pipe = for_task(backbone.pipe, denoise is not None, **parts)
    pipe.set_progress_bar_config(**progress or {"disable": True})
    if start_latents is not None:  # diffusers takes latents as its image only with 4 channels.
        pipe.prepare_latents = _noising(
            start_latents.to(backbone.dtype), pipe.scheduler, generators
        )
    wrappers: list[Any] = []  # The innermost comes first.
    # A callback that is handed more than the latents may change the prompt or the control.
    if options.get("callback_on_step_end_tensor_inputs", ["latents"]) == ["latents"]:
        same_prompts = text.equals(negative)
        if "controlnet" in parts:
            wrappers += controlnet_caches(parts["controlnet"], len(pixels), same_prompts)
        adapted = adapted_layers(options.get("cross_attention_kwargs"))
        wrappers += unet_caches(backbone.unet, len(pixels), same_prompts, adapted)
    wrappers += deep_caches(pipe, sampling)
    with contextlib.ExitStack() as stack:
        stack.enter_context(slicing(backbone.pipe.vae, *pixels.shape[-2:]))
        for module, wrap in wrappers:
            stack.enter_context(wrapped(module, wrap))
        images = pipe(**arguments | options).images.float()
    if not images.isfinite().all():
        raise UserError(
            "Sampling gave non-finite pixels. In fp16, use bf16 or an fp16-safe models.vae."
        )
    return images


def _noising(latents: Tensor, scheduler: Any, generators: Sequence[torch.Generator]) -> Any:
    noise = randn_tensor(latents.shape, list(generators), latents.device, latents.dtype)
    return lambda _, timesteps, *__: scheduler.add_noise(latents, noise, timesteps)


def check_steps(scheduler: Any, steps: int) -> None:
    config = scheduler.config
    is_few_step = isinstance(scheduler, LCMScheduler)
    most = config.original_inference_steps if is_few_step else config.num_train_timesteps - 1
    if steps > most:
        raise UserError(f"{steps:,} steps are too many: this scheduler takes up to {most}.")


def make_control_images(pixels: Tensor, control: Control) -> Tensor:
    """(B, 3, H, W) in [0, 1]: the image itself for Tile, its luminance, or Canny's white edges."""
    if control == "grey":
        return rgb_to_grayscale(pixels, num_output_channels=3)
    if control == "tile":
        return pixels
    return find_edges(pixels).float().expand_as(pixels)


def find_edges(pixels: Tensor) -> Tensor:
    """Booleans (B, 1, H, W), on the CPU."""
    arrays = (pixels * 255).round().byte().permute(0, 2, 3, 1).contiguous().cpu().numpy()
    edges = np.stack([cv2.Canny(array, *_CANNY_THRESHOLDS) for array in arrays])
    return torch.from_numpy(edges > 0)[:, None]
