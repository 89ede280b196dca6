"""The denoising objective. Noise and timesteps are arguments; nothing is drawn here."""

from typing import Any

import torch
from diffusers import AutoencoderKL
from torch import Tensor

from scadapter.configs.errors import UserError
from scadapter.models.backbone import Backbone, Text


@torch.no_grad()
def encode_moments(vae: AutoencoderKL, pixels: Tensor) -> Tensor:
    """The VAE posterior's mean and standard deviation, scaled for the UNet: (B, 2C, h, w)."""
    inputs = (pixels * 2 - 1).to(vae.device, vae.dtype, memory_format=torch.channels_last)
    posterior = vae.encode(inputs).latent_dist
    return torch.cat([posterior.mean, posterior.std], 1).float() * vae.config.scaling_factor


def sample_latents(moments: Tensor, noise: Tensor) -> Tensor:
    mean, spread = moments.float().chunk(2, 1)
    return mean + spread * noise


def to_timesteps(uniform: Tensor, backbone: Backbone, shift: float) -> Tensor:
    """From draws in [0, 1). A shift of 1 is uniform, and a larger one favours high noise."""
    count = backbone.noise_schedule.config.num_train_timesteps
    return (count * shift * uniform / (1 + (shift - 1) * uniform)).long().clamp(max=count - 1)


def denoising_loss(
    backbone: Backbone,
    latents: Tensor,
    noise: Tensor,
    timesteps: Tensor,
    text: Text,
    frames: Tensor,
    attention: dict[str, Any] | None = None,
) -> Tensor:
    """The mean squared error of each sample: Eq. 9 on I_C's latents, and Eq. 10 on I_T's."""
    schedule = backbone.noise_schedule
    kind = schedule.config.prediction_type
    if kind == "v_prediction":
        target = schedule.get_velocity(latents, noise, timesteps)
    elif kind in ("epsilon", "sample"):
        target = noise if kind == "epsilon" else latents
    else:
        raise UserError(f"The backbone's scheduler predicts {kind}, which is not supported.")
    noisy = schedule.add_noise(latents, noise, timesteps)
    predicted = backbone.predict(noisy, timesteps, text, frames, attention)
    return (predicted - target).square().mean((1, 2, 3))


def joint_loss(vanilla: Tensor, consistency: Tensor | None, weight: float) -> Tensor:
    """Eq. 11. On most steps there is no consistency term."""
    return vanilla if consistency is None else vanilla + weight * consistency
