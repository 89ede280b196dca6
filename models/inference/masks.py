"""A mask: white where the picture is restyled, and black where it stays as it is."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from diffusers.utils.torch_utils import randn_tensor
from PIL import Image, ImageChops
from torch import Tensor
from torch.nn.functional import adaptive_max_pool2d

from scadapter.models.inference.input_images import InputImage
from scadapter.models.inference.options import check_mask

_NOISE = 8  # Levels by which JPEG leaves black and white off.

Callback = Callable[[Any, int, Any, dict[str, Any]], dict[str, Any]]


def read_mask(mask: InputImage, size: tuple[int, int]) -> Image.Image:
    """The mask in grey, at a content's `size`.

    On a transparent layer, white and any colour are restyled, and the rest is kept. But if only
    black is painted there, that is what is kept.
    """
    on_white, on_black = mask.full(), mask.full("black")
    image = on_white.convert("L")
    opacity = ImageChops.invert(ImageChops.difference(on_white, on_black).convert("L"))
    channels = np.asarray(on_black)
    if np.asarray(opacity).min() < _NOISE <= channels.max():
        is_colour = np.ptp(channels, axis=2) >= _NOISE
        image = Image.fromarray(np.where(is_colour, np.asarray(opacity), channels.max(2)))
    check_mask(image.size, size, "The mask")
    levels = [0 if v < _NOISE else 255 if v > 255 - _NOISE else v for v in range(256)]
    return image.resize(size, Image.Resampling.BILINEAR).point(levels)


def inpainting_callback(
    original: Tensor, masks: Tensor, generators: Sequence[torch.Generator], then: Callback | None
) -> Callback:
    """A step callback that puts the `original` latents back outside the `masks` (B, 1, H, W).

    The restyled part then fits what it will be joined to. `then` is called after it.
    """
    restyled = adaptive_max_pool2d(masks.to(original), original.shape[-2:])
    noise = randn_tensor(original.shape, list(generators), original.device)

    def hold(pipe: Any, step: int, timestep: Any, tensors: dict[str, Any]) -> dict[str, Any]:
        latents, timesteps = tensors["latents"], pipe.scheduler.timesteps[-pipe.num_timesteps :]
        kept = original
        if step + 1 < len(timesteps):
            kept = pipe.scheduler.add_noise(original, noise, timesteps[step + 1 : step + 2])
        tensors = tensors | {"latents": kept.lerp(latents.float(), restyled).to(latents)}
        return then(pipe, step, timestep, tensors) if then else tensors

    return hold
