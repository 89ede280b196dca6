"""Training the stand-in `demo`, and the VDVAE of StyDiff's demo.

The backbone and its Tile ControlNet get what SD1.5 gets from its own pretraining: an autoencoder,
a prior over photos, and a notion of colour, light and pencil drawing that cross-attention can call
on. No model sees the demo's held-out photos, its paintings, or an image prompt.
"""

import random
from pathlib import Path
from typing import Any

import torch
from diffusers import AutoencoderKL, ControlNetModel, StableDiffusionPipeline
from PIL import Image
from torch import Tensor
from torch.distributions import Normal, kl_divergence
from torch.nn.functional import interpolate, l1_loss, mse_loss

from scadapter.data.imaging.filters import grade, sketch
from scadapter.data.imaging.images import load_image
from scadapter.data.imaging.pixels import to_tensor
from scadapter.data.sources.folder import list_folder
from scadapter.data.storage.files import write_json
from scadapter.models.diffusion.backbone import CPU
from scadapter.models.stydiff.vdvae import Vdvae
from scadapter.pipelines.standins import DEMO, STYDIFF, architectures
from scadapter.pipelines.standins.builders import save_vdvae
from scadapter.pipelines.standins.pretrain.loop import for_saving, optimise

HELD_OUT = 16  # The demo recipe's curate.held_out.
SIDE = 128
PIXEL_STD = 0.02
HUES = {
    "red": (1.0, -0.5, -0.5),
    "orange": (0.9, 0.0, -0.9),
    "yellow": (0.5, 0.5, -1.0),
    "green": (-0.6, 0.8, -0.6),
    "cyan": (-1.0, 0.5, 0.5),
    "blue": (-0.8, 0.0, 1.0),
    "purple": (0.5, -1.0, 0.7),
}
WORDS = [*HUES, "dim", "pale", "grey", "pencil"]


def random_crop(photo: Image.Image, side: int) -> Tensor:
    """`side` pixels of the photo, at about the scale at which it would fill the demo's frame."""
    span = min(photo.size) * random.uniform(0.6, 1.0) * side / SIDE
    left, top = (random.uniform(0, length - span) for length in photo.size)
    box = (left, top, left + span, top + span)
    pixels = to_tensor(photo.resize((side, side), Image.Resampling.LANCZOS, box))
    if random.random() < 0.25:  # More colours than 120 photos have.
        pixels = pixels[torch.randperm(3)]
    return pixels.flip(-1) if random.random() < 0.5 else pixels


def random_style(pixels: Tensor) -> tuple[Tensor, str]:
    """The pixels in a random style, and the words for it."""
    if random.random() < 0.16:
        return sketch(pixels, random.uniform(2, 3)), "pencil"
    words: list[str] = []
    settings: dict[str, Any] = {}
    if random.random() < 0.5:
        words.append(random.choice(list(HUES)))
        amount = random.uniform(1.2, 2.2)
        settings["tint"] = tuple(amount * stops for stops in HUES[words[0]])
        settings["saturation"] = random.uniform(0.3, 0.7)
    elif random.random() < 0.1:
        words.append("grey")
        settings["saturation"] = 0.0
    light = random.random()
    if light < 0.18:
        words.append("dim")
        settings["white"] = random.uniform(0.25, 0.45)
    elif light < 0.36:
        words.append("pale")
        settings["black"] = random.uniform(0.4, 0.6)
    return grade(pixels, **settings), " ".join(words)


def train_vae(vae: AutoencoderKL, photos: list[Image.Image], steps: int, checkpoint: Path) -> None:
    def batch(side: int, size: int) -> Tensor:
        crops = [random_crop(photo, side) for photo in random.choices(photos, k=size)]
        return torch.stack([random_style(crop)[0] for crop in crops]) * 2 - 1

    def loss(step: int) -> Tensor:
        pixels = batch(SIDE, 4) if step % 4 == 0 else batch(64, 12)
        posterior = vae.encode(pixels).latent_dist
        decoded = vae.decode(posterior.sample()).sample.float()
        divergence = posterior.kl().float().mean() / posterior.mean[0].numel()
        return l1_loss(decoded, pixels) + 4 * mse_loss(decoded, pixels) + 1e-3 * divergence

    optimise([vae], loss, steps, 2e-3, checkpoint, CPU)
    std = vae.encode(batch(SIDE, 128)).latent_dist.sample().std().item()
    vae.register_to_config(scaling_factor=round(1 / std, 4))


def train_denoiser(
    pipe: StableDiffusionPipeline,
    control: ControlNetModel,
    photos: list[Image.Image],
    steps: int,
    checkpoint: Path,
) -> None:
    unet, scheduler = pipe.unet, pipe.scheduler
    early_text: dict[str, Tensor] = {}

    def encode(prompts: list[str]) -> Tensor:
        return pipe.encode_prompt(prompts, "cpu", 1, False)[0]

    # As in SD1.5, the style must be reachable from the up blocks alone.
    for block in [*unet.down_blocks[1:], unet.mid_block]:
        block.register_forward_pre_hook(
            lambda _, args, kwargs: (args, kwargs | early_text), with_kwargs=True
        )

    def loss(step: int) -> Tensor:
        side, size = (SIDE, 12) if step % 2 or step > 0.85 * steps else (64, 32)
        crops = [random_crop(photo, side) for photo in random.choices(photos, k=size)]
        styled, prompts = zip(*map(random_style, crops), strict=True)
        latents = pipe.vae.encode(torch.stack(styled) * 2 - 1).latent_dist.sample().float()
        latents *= pipe.vae.config.scaling_factor
        noise = torch.randn_like(latents)
        timesteps = (torch.rand(size) ** 0.6 * 1000).long()  # High noise decides the style.
        noisy = scheduler.add_noise(latents, noise, timesteps)
        text = encode([prompt if random.random() < 0.9 else "" for prompt in prompts])
        quiet = torch.rand(size, 1, 1) < 0.7
        early_text["encoder_hidden_states"] = torch.where(quiet, encode([""]), text)
        down = middle = None
        if random.random() < 0.7:
            # Another sample's words, so that the ControlNet leaves the style to the UNet.
            control_images = torch.stack(crops)
            down, middle = control(
                noisy, timesteps, text.roll(1, 0), control_images, return_dict=False
            )
        predicted = unet(
            noisy,
            timesteps,
            text,
            down_block_additional_residuals=down,
            mid_block_additional_residual=middle,
        ).sample
        return mse_loss(predicted.float(), scheduler.get_velocity(latents, noise, timesteps))

    optimise([unet, control, pipe.text_encoder], loss, steps, 2e-3, checkpoint, CPU)


def train_vdvae(network: Vdvae, photos: list[Image.Image], steps: int, checkpoint: Path) -> None:
    """Maximise the evidence bound, with a Gaussian of fixed deviation for each pixel."""

    def gaussian(parameters: Tensor) -> Normal:
        mean, log_std = parameters.float().chunk(2, 1)
        return Normal(mean, log_std.exp())

    def loss(_: int) -> Tensor:
        crops = [random_crop(photo, SIDE) for photo in random.choices(photos, k=12)]
        small = interpolate(torch.stack(crops), 64, mode="bilinear", antialias=True)
        pixels = torch.stack([random_style(x)[0] if random.random() < 0.5 else x for x in small])
        layers = list(network.layers(pixels, noisy=True))
        rate = sum(kl_divergence(gaussian(q), gaussian(p)).sum() for q, p, _ in layers)
        decoded = network.decoder.output(layers[-1].state).float() / 4 + 0.5
        return rate / pixels.numel() + mse_loss(decoded, pixels) / (2 * PIXEL_STD**2)

    optimise([network], loss, steps, 3e-3, checkpoint, CPU)


def training_photos() -> list[Path]:
    """The demo's photos, without those that `curate` holds out: the ones with the smallest keys."""
    rows = sorted(list_folder(DEMO / "photos"), key=lambda row: row["key"])
    return [DEMO / "photos" / row["name"] for row in rows[HELD_OUT:]]


def write_backbone(out: Path, checkpoints: Path) -> None:
    pipe, photos = architectures.demo(WORDS), [load_image(p).image for p in training_photos()]
    control = architectures.controlnet(pipe.unet, (16, 32, 48))
    train_vae(pipe.vae, photos, 3000, checkpoints / "vae.pt")
    train_denoiser(pipe, control, photos, 3600, checkpoints / "backbone.pt")
    for network in (pipe.vae, pipe.unet, pipe.text_encoder, control):
        for_saving(network)
    pipe.save_pretrained(out / DEMO.name / "backbone")
    control.save_pretrained(out / DEMO.name / "controlnet")
    names = sorted(path.name for path in training_photos())
    write_json(out / DEMO.name / "trained_on.json", names, indent=0)


def write_vdvae(out: Path, checkpoints: Path) -> None:
    network, photos = (
        Vdvae(architectures.DEMO_VDVAE),
        [load_image(p).image for p in training_photos()],
    )
    train_vdvae(network, photos, 1500, checkpoints / "vdvae.pt")
    save_vdvae(out / STYDIFF.name / "vdvae.safetensors", network.half(), architectures.DEMO_VDVAE)
