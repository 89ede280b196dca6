"""The denoising objective. Noise and timesteps are arguments; nothing is drawn here."""

from typing import Any

from torch import Tensor

from scadapter.configs.errors import UserError
from scadapter.models.backbone import Backbone, Text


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
    """Each sample's mean squared error: SCAdapter's Eq. 9 and 10, and StyDiff's Eq. 8."""
    schedule, kind = backbone.noise_schedule, _prediction_type(backbone)
    target = noise if kind == "epsilon" else latents
    if kind == "v_prediction":
        target = schedule.get_velocity(latents, noise, timesteps)
    noisy = schedule.add_noise(latents, noise, timesteps)
    predicted = backbone.predict(noisy, timesteps, text, frames, attention)
    return (predicted - target).square().mean((1, 2, 3))


def predict_clean(
    backbone: Backbone,
    latents: Tensor,
    noise: Tensor,
    timesteps: Tensor,
    text: Text,
    frames: Tensor,
    attention: dict[str, Any] | None = None,
) -> Tensor:
    """The clean latents that the UNet's output implies, once `latents` have been noised."""
    schedule, kind = backbone.noise_schedule, _prediction_type(backbone)
    noisy = schedule.add_noise(latents, noise, timesteps)
    predicted = backbone.predict(noisy, timesteps, text, frames, attention)
    signal = schedule.alphas_cumprod[timesteps].view(-1, 1, 1, 1)  # add_noise has moved it here.
    if kind == "epsilon":
        return (noisy - (1 - signal).sqrt() * predicted) / signal.sqrt()
    if kind == "v_prediction":
        return signal.sqrt() * noisy - (1 - signal).sqrt() * predicted
    return predicted


def _prediction_type(backbone: Backbone) -> str:
    kind = backbone.noise_schedule.config.prediction_type
    if kind not in ("epsilon", "v_prediction", "sample"):
        raise UserError(f"The backbone's scheduler predicts {kind}, which is not supported.")
    return kind


def joint_loss(vanilla: Tensor, consistency: Tensor | None, weight: float) -> Tensor:
    """SCAdapter's Eq. 11. On most steps there is no consistency term."""
    return vanilla if consistency is None else vanilla + weight * consistency
