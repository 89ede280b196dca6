"""StyleID (arXiv 2312.09008), with the settings of its paper.

Both images are inverted by DDIM. Sampling then starts from the AdaIN of the two noises, and the
later self-attention layers take the style's keys and values, and mostly the content's queries.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from diffusers import DDIMInverseScheduler, DDIMScheduler
from diffusers.models.attention_processor import Attention
from torch import Tensor

from scadapter.models.diffusion.backbone import Backbone
from scadapter.models.layers.adain import adain, channel_statistics
from scadapter.models.scadapter.attention import KeyValue, attend

STEPS = 50
GAMMA = 0.75  # The content's share of each query.
TEMPERATURE = 1.5

Projected = tuple[Tensor, Tensor, Tensor]  # Query, key and value.


class Inversion(NamedTuple):
    """An image's noise and attention inputs. A style's take 1.2 GB on SD1.5, so stay on the CPU."""

    noise: Tensor
    seen: dict[tuple[int, str], tuple[Tensor, ...]]  # By timestep and layer.

    @property
    def size(self) -> int:
        return sum(part.nbytes for parts in self.seen.values() for part in parts)


class StyleID:
    def __init__(self, backbone: Backbone, steps: int = STEPS) -> None:
        self.backbone, self.steps = backbone, steps
        layers = [
            name
            for name, _ in backbone.unet.named_modules()
            if name.startswith("up_blocks") and name.endswith(".attn1")
        ]
        # On SD1.5, these are the paper's layers 6 to 11.
        first_block = layers[0].partition("attentions")[0]
        self.layers = [layer for layer in layers if not layer.startswith(first_block)]

    @torch.no_grad()
    def invert(self, pixels: Tensor, as_style: bool) -> Inversion:
        """Invert images ([B,] 3, H, W). Styles keep keys and values, and contents queries."""
        seen = {}
        # A teacher shows one content in several styles, and it is inverted once for all of them.
        images, rows = pixels.reshape(-1, *pixels.shape[-3:]).unique_consecutive(
            return_inverse=True, dim=0
        )

        def record(timestep: int, layer: str, own: Projected) -> Projected:
            kept = own[1:] if as_style else own[:1]
            seen[timestep, layer] = tuple(part[rows].cpu() for part in kept)
            return own

        latents = self._walk(DDIMInverseScheduler, self.backbone.encode(images), record)
        return Inversion(latents[rows], seen)

    @torch.no_grad()
    def transfer(self, content: Inversion, styles: list[Inversion]) -> Tensor:
        def inject(timestep: int, layer: str, own: Projected) -> Projected:
            query = own[0].lerp(content.seen[timestep, layer][0].to(own[0]), GAMMA)
            pairs = zip(*(style.seen[timestep, layer] for style in styles), strict=True)
            key, value = (torch.cat(parts).to(query) for parts in pairs)
            return query * TEMPERATURE, key, value

        statistics = channel_statistics(torch.cat([style.noise for style in styles]))
        latents = self._walk(DDIMScheduler, adain(content.noise, statistics), inject)
        return self.backbone.decode(latents).clamp(0, 1)

    def _walk(
        self, kind: Any, latents: Tensor, change: Callable[[int, str, Projected], Projected]
    ) -> Tensor:
        backbone, scheduler = self.backbone, kind.from_config(self.backbone.pipe.scheduler.config)
        scheduler.register_to_config(clip_sample=False)
        scheduler.set_timesteps(self.steps)
        text = backbone.encode_text([""] * len(latents))
        size = [side * backbone.latent_shape[1] for side in latents.shape[-2:]]
        time_ids = latents.new_tensor([*size, 0, 0, *size]).expand(len(latents), -1)
        for timestep in scheduler.timesteps.tolist():
            with self._attending(timestep, change):
                predicted = backbone.predict(latents, torch.tensor(timestep), text, time_ids)
            latents = scheduler.step(predicted, timestep, latents).prev_sample
        return latents

    @contextmanager
    def _attending(
        self, timestep: int, change: Callable[[int, str, Projected], Projected]
    ) -> Iterator[None]:
        modules = {self.backbone.unet.get_submodule(layer): layer for layer in self.layers}
        earlier = {module: module.processor for module in modules}

        def processor(attn: Attention, hidden_states: Tensor, **_: Any) -> Tensor:
            own = attn.to_q(hidden_states), attn.to_k(hidden_states), attn.to_v(hidden_states)
            query, *pair = change(timestep, modules[attn], own)
            return attn.to_out[0](attend(query, KeyValue(*pair), attn.heads))

        try:
            for module in modules:
                module.set_processor(processor)
            yield
        finally:
            for module, own in earlier.items():
                module.set_processor(own)
