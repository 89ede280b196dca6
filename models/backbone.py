"""The frozen diffusion model. All that differs between SD1.5 and SDXL is in this file."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import diffusers
import torch
import transformers
from diffusers import (
    AutoencoderKL,
    AutoPipelineForImage2Image,
    AutoPipelineForText2Image,
    ControlNetModel,
    DDIMScheduler,
    DDPMScheduler,
    DPMSolverMultistepScheduler,
    StableDiffusionPipeline,
    StableDiffusionXLPipeline,
)
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from scadapter.configs.errors import UserError
from scadapter.configs.schema import Control, Models, Sampling
from scadapter.models import hub
from scadapter.models.hints import make_hints

_PIPELINES: dict[str, tuple[Any, dict[str, Any]]] = {
    "StableDiffusionPipeline": (
        StableDiffusionPipeline,
        {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False},
    ),
    "StableDiffusionXLPipeline": (StableDiffusionXLPipeline, {"add_watermarker": False}),
}
_SCHEDULERS = {"ddim": DDIMScheduler, "dpm++": DPMSolverMultistepScheduler}
_BARS = (diffusers.logging, transformers.logging)
CPU = torch.device("cpu")


class Text(NamedTuple):
    tokens: Tensor  # (B, 77, width)
    pooled: Tensor | None  # SDXL alone.

    def towards(self, other: "Text", share: float) -> "Text":
        pooled = None
        if self.pooled is not None and other.pooled is not None:
            pooled = self.pooled.lerp(other.pooled, share)
        return Text(self.tokens.lerp(other.tokens, share), pooled)


@contextmanager
def loading(location: str) -> Iterator[None]:
    """Load without the libraries' bars, and name the model if its files are damaged."""
    bars = [module for module in _BARS if module.is_progress_bar_enabled()]
    try:
        for module in bars:
            module.disable_progress_bar()
        yield
    except (OSError, SafetensorError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise UserError(f"Cannot load {location}: {cause}") from None
    finally:
        for module in bars:
            module.enable_progress_bar()


def load_vae(models: Models, dtype: torch.dtype = torch.float32) -> AutoencoderKL:
    if models.vae:
        folder = hub.locate(models.vae, hub.NETWORK)
    else:
        folder = hub.locate(models.backbone, hub.PIPELINE) / "vae"
    return _load_network(AutoencoderKL, folder, dtype)


def _load_network(kind: Any, folder: Path, dtype: torch.dtype) -> Any:
    is_safetensors = any(folder.glob("*.safetensors"))  # Or diffusers logs an error first.
    with loading(str(folder)):
        network = kind.from_pretrained(folder, dtype=dtype, use_safetensors=is_safetensors)
    return network.requires_grad_(False)


class Backbone:
    """Not an `nn.Module`, so no trainer that holds one casts, shards or saves its weights."""

    def __init__(
        self, models: Models, device: torch.device = CPU, dtype: torch.dtype = torch.float32
    ) -> None:
        folder = hub.locate(models.backbone, hub.PIPELINE)
        kind = json.loads((folder / hub.PIPELINE.config).read_bytes()).get("_class_name")
        if kind not in _PIPELINES:
            raise UserError(f"{models.backbone} is a {kind}. Use an SD1.5 or SDXL pipeline.")
        pipeline, options = _PIPELINES[kind]
        with loading(models.backbone):
            self.pipe = pipeline.from_pretrained(
                folder, vae=load_vae(models, dtype), dtype=dtype, **options
            ).to(device)
        for component in self.pipe.components.values():
            if isinstance(component, torch.nn.Module):
                component.requires_grad_(False)
        self.models, self.device, self.dtype = models, device, dtype
        self.unet = self.pipe.unet
        self.is_xl = pipeline is StableDiffusionXLPipeline
        self.noise_schedule = DDPMScheduler.from_config(self.pipe.scheduler.config)
        self._controlnets: dict[str, ControlNetModel] = {}

    @property
    def latent_shape(self) -> tuple[int, int]:
        """A latent's channels, and the pixels along the side of one of its cells."""
        return self.unet.config.in_channels, self.pipe.vae_scale_factor

    @contextmanager
    def lora(self, file: Path, origin: str) -> Iterator[Callable[[float], None]]:
        """Apply a LoRA for a while. Yields a function that sets its scale."""
        wrong = f"{origin} is not a LoRA for {self.models.backbone}. Use one for this backbone."
        try:
            self.pipe.load_lora_weights(load_file(file), adapter_name="style")
        except (ValueError, RuntimeError, KeyError, SafetensorError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            raise UserError(wrong) from None
        try:
            if not self.pipe.get_list_adapters():  # diffusers only warns if no key is known.
                raise UserError(wrong)
            yield lambda scale: self.pipe.set_adapters("style", scale)
        finally:
            self.pipe.unload_lora_weights()

    @torch.no_grad()
    def encode_text(self, prompts: Sequence[str]) -> Text:
        encoded = self.pipe.encode_prompt(
            list(prompts),
            device=self.device,
            num_images_per_prompt=1,
            do_classifier_free_guidance=False,
        )
        if not self.is_xl:
            return Text(encoded[0], None)
        # SDXL was trained with zeros, not an encoded empty string, for "no prompt".
        zeroes = self.pipe.config.force_zeros_for_empty_prompt
        kept = torch.tensor([bool(prompt) or not zeroes for prompt in prompts], device=self.device)
        return Text(encoded[0] * kept[:, None, None], encoded[2] * kept[:, None])

    def predict(
        self,
        noisy: Tensor,
        timesteps: Tensor,
        text: Text,
        frames: Tensor,
        attention: dict[str, Any] | None = None,
    ) -> Tensor:
        """The UNet's output in fp32. `frames` (B, 6) is SDXL's size and crop conditioning."""
        added = {"text_embeds": text.pooled, "time_ids": frames} if self.is_xl else None
        return self.unet(
            noisy.to(self.dtype),
            timesteps,
            text.tokens,
            added_cond_kwargs=added,
            cross_attention_kwargs=attention,
        ).sample.float()

    def controlnet(self, control: Control) -> ControlNetModel:
        if control not in self._controlnets:
            location = getattr(self.models, control)
            if not location:
                raise UserError(f"control: {control} needs models.{control}, which is not set.")
            network = _load_network(ControlNetModel, hub.locate(location, hub.NETWORK), self.dtype)
            for key in ("cross_attention_dim", "block_out_channels"):
                if network.config[key] != self.unet.config[key]:
                    raise UserError(
                        f"The ControlNet {location} is for another backbone than "
                        f"{self.models.backbone}. Change models.{control}."
                    )
            self._controlnets[control] = network.to(self.device)
        return self._controlnets[control]

    def sample(
        self,
        pixels: Tensor,
        text: Text,
        seeds: Sequence[int],
        sampling: Sampling,
        denoise: float | None = None,
        attention: dict[str, Any] | None = None,
        progress: bool = False,
    ) -> Tensor:
        """Images laid out like `pixels` (B, 3, H, W), through diffusers' own pipelines.

        With `denoise`, sampling starts from `pixels` noised that far; without, from pure noise.
        """
        blank = self.encode_text([""] * len(pixels))
        arguments: dict[str, Any] = {
            "prompt_embeds": text.tokens,
            "negative_prompt_embeds": blank.tokens,
            "num_inference_steps": sampling.steps,
            "guidance_scale": sampling.guidance,
            # On the CPU and one for each image, so a seed means the same in any batch or device.
            "generator": [torch.Generator().manual_seed(int(seed)) for seed in seeds],
            "cross_attention_kwargs": attention,
        }
        if self.is_xl:
            arguments["pooled_prompt_embeds"] = text.pooled
            arguments["negative_pooled_prompt_embeds"] = blank.pooled
        if denoise is None:
            arguments["height"], arguments["width"] = pixels.shape[-2:]
        else:  # diffusers takes int(steps * strength) steps, and fails on none.
            arguments["strength"] = min(1.0, max(denoise, 1.001 / sampling.steps))
            arguments["image"] = pixels
        scheduler = _SCHEDULERS[sampling.scheduler].from_config(self.pipe.scheduler.config)
        parts = {"scheduler": scheduler}
        if sampling.control != "none":
            parts["controlnet"] = self.controlnet(sampling.control)
            hints = make_hints(pixels, sampling.control)
            arguments["image" if denoise is None else "control_image"] = hints
            arguments["controlnet_conditioning_scale"] = float(sampling.control_scale)
        if self.is_xl:
            parts["add_watermarker"] = False
        task = AutoPipelineForText2Image if denoise is None else AutoPipelineForImage2Image
        pipe = task.from_pipe(self.pipe, **parts)
        pipe.set_progress_bar_config(disable=None if progress else True, leave=False)
        images = pipe(**arguments, output_type="pt").images.float()
        if not images.isfinite().all():
            raise UserError(
                "Sampling gave non-finite pixels. In fp16, use bf16 or an fp16-safe models.vae."
            )
        return images
