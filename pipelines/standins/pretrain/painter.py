"""Training the painter: an autoencoder, and a UNet with a ControlNet that sees grey alone.

SD1.5 can paint in the styles that its captions named. These pictures have no such captions, so the
teacher's code of each one's style serves as a caption: a few more tokens in the up blocks' prompt.
The layer that makes those tokens is not kept. No part sees CLIP, so an adapter must still learn how
to call up a style.
"""

from pathlib import Path

import torch
from diffusers import AutoencoderKL
from torch import Tensor, nn
from torch.nn.functional import l1_loss, layer_norm, mse_loss

from scadapter.models.diffusion.sampling import make_control_images
from scadapter.models.loading.weight_files import fill_from
from scadapter.models.teachers.network import CODE, Teacher
from scadapter.pipelines.standins import PAINTER, architectures
from scadapter.pipelines.standins.pretrain import teacher as teaching
from scadapter.pipelines.standins.pretrain.loop import DEVICE, for_saving, optimise
from scadapter.pipelines.standins.pretrain.pictures import SIDE, Pictures, shape_at

VAE_STEPS, VAE_BATCH = 2000, 12
STEPS, BATCH = 3200, 32
_CONTROLLED = 0.88  # The share of samples that the ControlNet sees.
_UNPAINTED = 0.15  # The share whose target is a reference itself, and not the teacher's work.
_UNDESCRIBED = 0.07  # The share that has no caption. All of those are unpainted.


def write_vae(out: Path, checkpoints: Path) -> None:
    vae, pictures = architectures.painter().vae, Pictures()

    def loss(step: int) -> Tensor:
        pixels = pictures.references(*shape_at(step, VAE_STEPS, VAE_BATCH))
        posterior = vae.encode(pixels * 2 - 1).latent_dist
        decoded = vae.decode(posterior.sample()).sample.float() / 2 + 0.5
        divergence = posterior.kl().float().mean() / posterior.mean[0].numel()
        # Without the slopes, fine strokes would be the first thing that it gives up.
        slopes = sum(l1_loss(decoded.diff(dim=d), pixels.diff(dim=d)) for d in (2, 3))
        return l1_loss(decoded, pixels) + 4 * mse_loss(decoded, pixels) + slopes + 1e-3 * divergence

    optimise([vae], loss, VAE_STEPS, 3e-3, checkpoints / "painter-vae.pt")
    std = vae.encode(pictures.references(128, SIDE) * 2 - 1).latent_dist.sample().std().item()
    vae.register_to_config(scaling_factor=round(1 / std, 4))
    for_saving(vae).save_pretrained(out / PAINTER.name / "backbone" / "vae")


def write_painter(out: Path, checkpoints: Path) -> None:
    """Needs the teacher and the autoencoder, which are read from `out`."""
    folder, pipe, pictures = out / PAINTER.name, architectures.painter(), Pictures()
    pipe.vae = AutoencoderKL.from_pretrained(folder / "backbone" / "vae")
    teacher = fill_from(Teacher(), folder / teaching.FILE)
    for frozen in (pipe.vae, pipe.text_encoder, teacher):
        frozen.requires_grad_(False).to(DEVICE).to(memory_format=torch.channels_last)
    unet, control = pipe.unet, architectures.painter_controlnet(pipe.unet)
    tokens, width = architectures.PROMPT_TOKENS, unet.config.cross_attention_dim
    captioner = nn.Sequential(nn.Linear(CODE, 256), nn.GELU(), nn.Linear(256, tokens * width))
    # The text encoder stays untrained, and the UNet learns that words mean nothing.
    words = ["".join(map(chr, torch.randint(97, 123, (4,)).tolist())) for _ in range(255)]
    texts = pipe.encode_prompt([""] * 400 + words, DEVICE, 1, False)[0]
    late_text: dict[str, Tensor] = {}
    for block in unet.up_blocks[:-1]:
        block.register_forward_pre_hook(
            lambda _, args, kwargs: (args, kwargs | late_text), with_kwargs=True
        )

    @torch.compile(dynamic=False)
    def paint(contents: Tensor, references: Tensor, noise: Tensor, kept: Tensor) -> list[Tensor]:
        """The codes, and the latents of the teacher's work or of the `kept` references."""
        codes = teacher.describe(references)
        targets = references.where(kept, teacher(contents, codes, noise))
        return [codes, pipe.vae.encode(targets * 2 - 1).latent_dist.mean.float()]

    def loss(step: int) -> Tensor:
        size, side = shape_at(step, STEPS, BATCH)
        contents, references = pictures.contents(size, side), pictures.references(size, side)
        kind = torch.rand(size, 1, 1, 1, device=DEVICE)
        noise = torch.randn(teacher.noise_shape(contents), device=DEVICE)
        codes, latents = paint(contents, references, noise, kind < _UNPAINTED)
        latents, noise = latents * pipe.vae.config.scaling_factor, torch.randn_like(latents)
        timesteps = (torch.rand(size, device=DEVICE) ** 0.7 * 1000).long().clamp(max=999)
        noisy = pipe.scheduler.add_noise(latents, noise, timesteps)
        text = texts[torch.randint(len(texts), (size,), device=DEVICE)]
        caption = layer_norm(captioner(codes).unflatten(1, (tokens, width)), [width])
        # The prompt twice over acts as the prompt alone.
        caption = text.where(kind[..., 0] < _UNDESCRIBED, caption)
        late_text["encoder_hidden_states"] = torch.cat([text, caption], 1)
        grey = make_control_images(references.where(kind < _UNPAINTED, contents), "grey")
        down, middle = control(noisy, timesteps, text, grey, return_dict=False)
        controlled = torch.rand(size, 1, 1, 1, device=DEVICE) < _CONTROLLED
        *down, middle = (one * controlled for one in (*down, middle))
        residuals = {"down_block_additional_residuals": down}
        predicted = unet(noisy, timesteps, text, mid_block_additional_residual=middle, **residuals)
        velocity = pipe.scheduler.get_velocity(latents, noise, timesteps)
        return mse_loss(predicted.sample.float(), velocity)

    optimise([unet, control, captioner], loss, STEPS, 2e-3, checkpoints / "painter.pt")
    for network in (pipe.vae, unet, pipe.text_encoder):
        for_saving(network)
    pipe.vae.register_to_config(_name_or_path="")
    pipe.save_pretrained(folder / "backbone")
    for_saving(control).save_pretrained(folder / "controlnet")
