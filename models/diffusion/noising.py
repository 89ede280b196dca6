"""The denoising objective. Noise and timesteps are arguments; nothing is drawn here."""

from typing import Any, NamedTuple

from torch import Tensor
from torchvision.transforms.v2.functional import crop
lazy from diffusers.training_utils import compute_snr

from scadapter.configs.errors import UserError
from scadapter.models.diffusion.backbone import Backbone, ControlInput, PromptEmbeds


def sample_latents(moments: Tensor, noise: Tensor) -> Tensor:
    mean, std = moments.float().chunk(2, 1)
    return mean + std * noise


def to_timesteps(uniform: Tensor, backbone: Backbone, shift: float) -> Tensor:
    """Map draws in [0, 1) to timesteps. A shift of 1 is uniform, and more favours high noise."""
    count = backbone.noise_schedule.config.num_train_timesteps
    return (count * shift * uniform / (1 + (shift - 1) * uniform)).long().clamp(max=count - 1)


class NoisedBatch(NamedTuple):
    """A batch as the UNet gets it."""

    latents: Tensor  # Clean.
    noise: Tensor
    timesteps: Tensor
    text: PromptEmbeds
    time_ids: Tensor
    control: ControlInput | None = None
    snr_gamma: float | None = None

    @classmethod
    def drawn(
        cls,
        backbone: Backbone,
        moments: Tensor,
        draws: dict[str, Tensor],
        text: PromptEmbeds,
        shift: float = 1.0,
        snr_gamma: float | None = None,
    ) -> NoisedBatch:
        """`draws` has posterior_noise, noise, time and frame."""
        latents = sample_latents(moments, draws["posterior_noise"])
        timesteps = to_timesteps(draws["time"], backbone, shift)
        return cls(latents, draws["noise"], timesteps, text, draws["frame"], None, snr_gamma)

    def cropped(self, corner: tuple[float, float], cell: int) -> NoisedBatch:
        """A window of half the side, at a `corner` in [0, 1). A latent has `cell` pixels a side."""
        sides = self.latents.shape[-2:]
        size = [(side + 1) // 2 for side in sides]
        starts = [int(at * (side - n + 1)) for at, side, n in zip(corner, sides, size, strict=True)]

        def window(maps: Tensor, scale: int = 1) -> Tensor:
            return crop(maps, *(scale * one for one in (*starts, *size))).contiguous()

        # SDXL is told the original size, the crop's corner and the target size, in pixels.
        time_ids = self.time_ids.clone()
        for axis in range(2):
            time_ids[:, 2 + axis] += cell * starts[axis]
            time_ids[:, 4 + axis] = cell * size[axis]
        control = self.control and self.control._replace(images=window(self.control.images, cell))
        return self._replace(
            latents=window(self.latents),
            noise=window(self.noise),
            time_ids=time_ids,
            control=control,
        )


def denoising_loss(
    backbone: Backbone, batch: NoisedBatch, attention: dict[str, Any] | None = None
) -> Tensor:
    """Each sample's mean squared error: SCAdapter's Eq. 9 and 10, and StyDiff's Eq. 8."""
    kind = _prediction_type(backbone)
    target = batch.noise if kind == "epsilon" else batch.latents
    if kind == "v_prediction":
        target = backbone.noise_schedule.get_velocity(batch.latents, batch.noise, batch.timesteps)
    losses = (_denoise(backbone, batch, attention)[1] - target).square().mean((1, 2, 3))
    if batch.snr_gamma is None:
        return losses
    # Min-SNR caps the weight of the clean latents' error. Each kind of target has one built in.
    snr = compute_snr(backbone.noise_schedule, batch.timesteps)
    if kind == "epsilon":
        return losses * (batch.snr_gamma / snr).clamp(max=1)
    return losses * snr.clamp(max=batch.snr_gamma) / (snr + 1 if kind == "v_prediction" else 1)


def predict_clean(
    backbone: Backbone, batch: NoisedBatch, attention: dict[str, Any] | None = None
) -> Tensor:
    """The clean latents that the UNet's output implies."""
    kind, (noisy, predicted) = _prediction_type(backbone), _denoise(backbone, batch, attention)
    # add_noise has moved the schedule to this device.
    signal = backbone.noise_schedule.alphas_cumprod[batch.timesteps].view(-1, 1, 1, 1)
    if kind == "epsilon":
        return (noisy - (1 - signal).sqrt() * predicted) / signal.sqrt()
    if kind == "v_prediction":
        return signal.sqrt() * noisy - (1 - signal).sqrt() * predicted
    return predicted


def _denoise(
    backbone: Backbone, batch: NoisedBatch, attention: dict[str, Any] | None
) -> tuple[Tensor, Tensor]:
    """The UNet's input and its output."""
    noisy = backbone.noise_schedule.add_noise(batch.latents, batch.noise, batch.timesteps)
    given = batch.timesteps, batch.text, batch.time_ids, attention, batch.control
    return noisy, backbone.predict(noisy, *given)


def _prediction_type(backbone: Backbone) -> str:
    kind = backbone.noise_schedule.config.prediction_type
    if kind not in ("epsilon", "v_prediction", "sample"):
        raise UserError(f"The backbone's scheduler predicts {kind}, which is not supported.")
    return kind
