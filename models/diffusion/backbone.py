"""The frozen diffusion model. All that differs between SD1.5 and SDXL is in this file."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from diffusers import (
    AutoencoderKL,
    ControlNetModel,
    DDPMScheduler,
    StableDiffusionXLPipeline,
)
from torch import Tensor
from torch._dynamo.exc import FailOnRecompileLimitHit, TorchDynamoException

from scadapter.configs.errors import UserError
from scadapter.configs.frozen_models import ModelsConfig
from scadapter.configs.sampling import Control
from scadapter.models.diffusion.convolutions import tune_convolutions
from scadapter.models.diffusion.pretrained import load_controlnet, load_diffusers_pipeline
lazy from scadapter.models.diffusion.lora import add_lora

log = logging.getLogger(__name__)
_SHAPES = 128  # More than any recipe has buckets. Each is compiled once.
_SLICED_PIXELS = 256 * 256
CPU = torch.device("cpu")


class PromptTokens(NamedTuple):
    ids: Tensor  # (tokenizers, B, 77)
    kept: Tensor  # (B,): false where the encoding is to be zeroed.


class PromptEmbeds(NamedTuple):
    tokens: Tensor  # (B, 77, width)
    pooled: Tensor | None  # SDXL alone.

    def equals(self, other: PromptEmbeds) -> bool:
        return all(a is b or torch.equal(a, b) for a, b in zip(self, other, strict=True))  # type: ignore[arg-type]

    def repeated(self, count: int) -> PromptEmbeds:
        """The embeddings of one prompt as a batch of `count`, without a copy."""
        pooled = None if self.pooled is None else self.pooled.expand(count, -1)
        return PromptEmbeds(self.tokens.expand(count, -1, -1), pooled)

    def towards(self, other: PromptEmbeds, share: float) -> PromptEmbeds:
        pooled = None
        if self.pooled is not None and other.pooled is not None:
            pooled = self.pooled.lerp(other.pooled, share)
        return PromptEmbeds(self.tokens.lerp(other.tokens, share), pooled)


class ControlInput(NamedTuple):
    kind: Control
    images: Tensor  # (B, 3, H, W)
    scale: float


@torch.no_grad()
def encode_moments(
    vae: AutoencoderKL, pixels: Tensor, device: torch.device | None = None
) -> Tensor:
    """The VAE posterior's mean and standard deviation, scaled for the UNet: (B, 2C, h, w)."""
    inputs = (pixels * 2 - 1).to(device or vae.device, vae.dtype, memory_format=torch.channels_last)
    with slicing(vae, *pixels.shape[-2:]):
        posterior = vae.encode(inputs).latent_dist
    return torch.cat([posterior.mean, posterior.std], 1).float() * vae.config.scaling_factor


@contextmanager
def slicing(vae: AutoencoderKL, height: int, width: int) -> Iterator[None]:
    """Let the VAE take large pictures one by one. A batch would need more memory than training."""
    earlier = vae.use_slicing
    vae.use_slicing = earlier or height * width >= _SLICED_PIXELS
    try:
        yield
    finally:
        vae.use_slicing = earlier


def load_backbone(
    models: ModelsConfig, device: torch.device = CPU, dtype: torch.dtype = torch.float32
) -> Backbone:
    pipe = load_diffusers_pipeline(models, dtype)
    for component in pipe.to(device).components.values():
        if isinstance(component, torch.nn.Module):
            component.requires_grad_(False)
    tune_convolutions(pipe.unet)
    return Backbone(pipe, models)


def allow_many_shapes() -> None:
    torch._dynamo.config.recompile_limit = max(_SHAPES, torch._dynamo.config.recompile_limit)


class Backbone:
    """The frozen pipeline. It is no `nn.Module`, so no trainer casts, shards or saves it."""

    def __init__(
        self, pipe: Any, models: ModelsConfig, controlnets: dict[str, ControlNetModel] | None = None
    ) -> None:
        self.pipe, self.models, self.unet = pipe, models, pipe.unet
        self.device, self.dtype = pipe._execution_device, pipe.unet.dtype
        self.is_xl = isinstance(pipe, StableDiffusionXLPipeline)
        self._training_unet = self.unet
        self.compile_failure: str | None = None
        self._controlnets = {} if controlnets is None else controlnets

    @cached_property
    def noise_schedule(self) -> DDPMScheduler:
        return DDPMScheduler.from_config(self.pipe.scheduler.config)

    @property
    def latent_shape(self) -> tuple[int, int]:
        """A latent's channels, and the pixels along the side of one of its cells."""
        return self.unet.config.in_channels, self.pipe.vae_scale_factor

    def load_lora(self, file: Path, origin: str, name: str) -> None:
        add_lora(self.pipe, file, origin, name)

    @contextmanager
    def lora(self, file: Path, origin: str) -> Iterator[Callable[[float], None]]:
        """Apply a LoRA for a while. Yields a function that sets its scale."""
        try:
            self.load_lora(file, origin, "style")
            yield lambda scale: self.pipe.set_adapters("style", scale)
        finally:
            self.pipe.unload_lora_weights()

    def tokenize(self, prompts: Sequence[str | None]) -> PromptTokens:
        """Tokenize on the CPU, so that a loader's worker can do it.

        None is the absent negative prompt that guidance subtracts. As in diffusers, SDXL has zeros
        for it. An empty string is encoded like any other.
        """
        names = ("tokenizer", "tokenizer_2") if self.is_xl else ("tokenizer",)
        options = {"padding": "max_length", "truncation": True, "return_attention_mask": False}
        ids = []
        for tokenizer in (getattr(self.pipe, name) for name in names):
            texts = [prompt or "" for prompt in prompts]
            if len(tokenizer) > tokenizer.vocab_size:  # A textual inversion may be several tokens.
                texts = self.pipe.maybe_convert_prompt(texts, tokenizer)
            ids.append(torch.from_numpy(np.array(tokenizer(texts, **options).input_ids, np.int64)))
        zeroes = self.is_xl and self.pipe.config.force_zeros_for_empty_prompt
        kept = [prompt is not None or not zeroes for prompt in prompts]
        return PromptTokens(torch.stack(ids), torch.tensor(kept))

    def describe_cut(self, prompt: str) -> str | None:
        """What to tell a user whose prompt is longer than the text encoder reads."""
        tokenizer = self.pipe.tokenizer
        tokens, room = tokenizer.tokenize(prompt), tokenizer.model_max_length - 2
        if len(tokens) <= room:
            return None
        rest = tokenizer.convert_tokens_to_string(tokens[room:]).replace("</w>", " ").strip()
        return f"The text encoder reads {room} tokens, so this end of a prompt is cut: {rest:.200}"

    def blank_tokens(self, count: int) -> PromptTokens:
        """As long as real ones, for a rehearsal that has no tokenizer."""
        length = self.pipe.text_encoder.config.max_position_embeddings
        ids = torch.zeros(1 + self.is_xl, count, length, dtype=torch.long)
        return PromptTokens(ids, torch.ones(count, dtype=torch.bool))

    @torch.no_grad()
    def encode_tokens(self, tokens: PromptTokens) -> PromptEmbeds:
        """Encode tokenized prompts. diffusers' `encode_prompt` would tokenize while a GPU waits."""
        ids, kept = (part.to(self.device) for part in tokens)
        if not self.is_xl:
            return PromptEmbeds(self.pipe.text_encoder(ids[0])[0].to(self.dtype), None)
        first = self.pipe.text_encoder(ids[0], output_hidden_states=True)
        second = self.pipe.text_encoder_2(ids[1], output_hidden_states=True)
        joined = torch.cat([first.hidden_states[-2], second.hidden_states[-2]], -1).to(self.dtype)
        return PromptEmbeds(joined * kept[:, None, None], second[0].to(self.dtype) * kept[:, None])

    def encode_text(self, prompts: Sequence[str | None]) -> PromptEmbeds:
        return self.encode_tokens(self.tokenize(prompts))

    def prompt_arguments(self, text: PromptEmbeds, negative: PromptEmbeds) -> dict[str, Any]:
        """Both prompts, as the arguments of a diffusers pipeline."""
        arguments = {"prompt_embeds": text.tokens, "negative_prompt_embeds": negative.tokens}
        pooled = {
            "pooled_prompt_embeds": text.pooled,
            "negative_pooled_prompt_embeds": negative.pooled,
        }
        return arguments | (pooled if self.is_xl else {})

    def compile_training(self, **options: Any) -> None:
        """Compile the UNet for passes with gradients. Validation's shapes would each recompile."""
        torch._dynamo.config.optimize_ddp = False  # The graph holds no trained weight to split at.
        # Or the backward pass would be compiled, and could fail, where it is too late to go on.
        torch._functorch.config.force_non_lazy_backward_lowering = True
        allow_many_shapes()
        compiled = torch.compile(self.unet, fullgraph=True, dynamic=False, **options)

        def compiled_or_eager(*inputs: Any, **more: Any) -> Any:
            try:
                return compiled(*inputs, **more)
            except (TorchDynamoException, FailOnRecompileLimitHit) as error:
                self.compile_failure = str(error).strip().partition("\n")[0]
            log.warning(
                "torch.compile failed, so training goes on without it, more slowly. It needs a C "
                "compiler and Python's headers on each node. %s",
                self.compile_failure,
            )
            self._training_unet = self.unet
            return self.unet(*inputs, **more)

        self._training_unet = compiled_or_eager

    def encode(self, pixels: Tensor) -> Tensor:
        """The posterior's mean, scaled for the UNet, in fp32."""
        with self._safe_vae() as vae:
            return encode_moments(vae, pixels, self.device).chunk(2, 1)[0]

    def decode(self, latents: Tensor) -> Tensor:
        """Pixels in fp32, not clamped."""
        size = (side * self.pipe.vae_scale_factor for side in latents.shape[-2:])
        with self._safe_vae() as vae, slicing(vae, *size):
            decoded = vae.decode(latents.to(vae.dtype) / vae.config.scaling_factor).sample
        return decoded.float() / 2 + 0.5

    def prepare_decoding_gradients(self, checkpointing: bool) -> None:
        """The VAE must keep its precision from a forward pass to the backward one."""
        if self._vae_overflows:
            self.pipe.vae.float()
        if checkpointing:
            self.pipe.vae.enable_gradient_checkpointing()

    @property
    def _vae_overflows(self) -> bool:
        """SDXL's own does in fp16, and says so in its config."""
        vae = self.pipe.vae
        return self.is_xl and vae.dtype == torch.float16 and vae.config.force_upcast

    @contextmanager
    def _safe_vae(self) -> Iterator[AutoencoderKL]:
        vae, widen = self.pipe.vae, self._vae_overflows
        try:
            yield vae.float() if widen else vae
        finally:
            if widen:
                vae.half()

    def predict(
        self,
        noisy: Tensor,
        timesteps: Tensor,
        text: PromptEmbeds,
        time_ids: Tensor,
        attention: dict[str, Any] | None = None,
        control: ControlInput | None = None,
    ) -> Tensor:
        """The UNet's output in fp32. `time_ids` (B, 6) is SDXL's size and crop conditioning."""
        added = {"text_embeds": text.pooled, "time_ids": time_ids} if self.is_xl else None
        inputs, down, middle = (noisy.to(self.dtype), timesteps, text.tokens), None, None
        if control:
            down, middle = self.controlnet(control.kind)(
                *(*inputs, control.images.to(self.dtype), control.scale),
                added_cond_kwargs=added,
                return_dict=False,
            )
        return (self._training_unet if torch.is_grad_enabled() else self.unet)(
            *inputs,
            down_block_additional_residuals=down,
            mid_block_additional_residual=middle,
            added_cond_kwargs=added,
            cross_attention_kwargs=attention,
        ).sample.float()

    def controlnet(self, control: Control) -> ControlNetModel:
        if control not in self._controlnets:
            location = getattr(self.models, control)
            if not location:
                raise UserError(f"control: {control} needs models.{control}, which is not set.")
            network = load_controlnet(location, self.unet, self.dtype)
            for key in ("cross_attention_dim", "block_out_channels"):
                if network.config[key] != self.unet.config[key]:
                    raise UserError(
                        f"The ControlNet {location} is for another backbone than "
                        f"{self.models.backbone}. Change models.{control}."
                    )
            self._controlnets[control] = network
        network = self._controlnets[control].to(self.device)
        return network if network.dtype == self.dtype else network.to(self.dtype)
