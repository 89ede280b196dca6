"""The baselines: each job as it is usually written, on diffusers, open_clip and torch alone."""

import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import diffusers
import open_clip
import torch
from PIL import Image
from safetensors.torch import save_file
from torch import Tensor
from torch.nn.functional import mse_loss

from benchmarks.measuring import DEVICE, DTYPE, ON_GPU, Usage, timed
from benchmarks.plan import PROMPT, Plan, photos
from scadapter.configs.recipe import Recipe
from scadapter.data.imaging.pixels import to_tensor
from scadapter.models.diffusion.sampling import make_control_images
from scadapter.models.loading import hub
from scadapter.pipelines.estimates.operations import PLAIN_EPOCHS, PLAIN_STEPS


def write_ip_adapter(path: Path, unet: Any, embedding: int, scale: float = 0.02) -> Path:
    """Random weights. The layers are numbered 1, 3, 5, ... through down, up and then mid."""
    generator, width = torch.Generator().manual_seed(0), unet.config.cross_attention_dim
    shapes: dict[str, Sequence[int]] = {"image_proj.proj.weight": (4 * width, embedding)}
    shapes |= {"image_proj.proj.bias": (4 * width,)}
    shapes |= {"image_proj.norm.weight": (width,), "image_proj.norm.bias": (width,)}
    blocks = (*unet.down_blocks, *unet.up_blocks, unet.mid_block)
    layers = [m for block in blocks for name, m in block.named_modules() if name.endswith("attn2")]
    for number, layer in enumerate(layers):
        for part in "kv":
            shapes[f"ip_adapter.{2 * number + 1}.to_{part}_ip.weight"] = layer.to_k.weight.shape
    save_file(
        {key: scale * torch.randn(size, generator=generator) for key, size in shapes.items()}, path
    )
    return path


def load_ip_adapter(pipe: Any, path: Path) -> Any:
    pipe.load_ip_adapter(str(path.parent), "", path.name, image_encoder_folder=None)
    return pipe


class Plain:
    """Every frozen model is at the precision at which ours runs the UNet.

    It has the switches that diffusers documents and that leave the picture alone: fused attention,
    channels-last and, if ours is `compiled`, a compiled UNet. Fused projections would shut out the
    IP-Adapter's processors.
    """

    def __init__(self, recipe: Recipe, compiled: bool = False) -> None:
        models = recipe.models
        folders = {
            "controlnet": (diffusers.ControlNetModel, models.canny),
            "vae": (diffusers.AutoencoderKL, models.vae),
        }
        parts = {
            name: kind.from_pretrained(hub.locate(location, hub.NETWORK), dtype=DTYPE)
            for name, (kind, location) in folders.items()
            if location
        }
        self.pipe = diffusers.AutoPipelineForText2Image.from_pretrained(
            hub.locate(models.backbone, hub.PIPELINE),
            **parts,
            **{"safety_checker": None, "feature_extractor": None, "dtype": DTYPE},
        ).to(DEVICE)
        self.pipe.scheduler = diffusers.DDIMScheduler.from_config(self.pipe.scheduler.config)
        self.pipe.set_progress_bar_config(disable=True)
        for network in (self.pipe.unet, self.pipe.controlnet, self.pipe.vae):
            network.to(memory_format=torch.channels_last)
        if compiled:
            self.pipe.unet.compile()
        name = f"local-dir:{hub.locate(models.location('clip'), hub.OPEN_CLIP)}"
        clip, self.preprocess = open_clip.create_model_from_pretrained(name)
        self.clip = clip.visual.eval().requires_grad_(False).to(DEVICE, DTYPE)
        self.recipe = recipe

    def warm_up(self) -> None:
        """Reads every weight once, as ours has by the time that it is timed."""
        blank = Image.new("RGB", (64, 64))
        self.pipe("", image=blank, num_inference_steps=1)
        self.encode([blank])

    def add_ip_adapter(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder) / "ip-adapter.safetensors"
            load_ip_adapter(self.pipe, write_ip_adapter(file, self.pipe.unet, self.clip.output_dim))

    def seen(self, images: Sequence[Image.Image], grey: bool = False) -> Tensor:
        images = [image.convert("L").convert("RGB") if grey else image for image in images]
        return torch.stack(list(map(self.preprocess, images))).to(DEVICE, DTYPE)

    @torch.no_grad()
    def stylize(self, content: Image.Image, style: Image.Image) -> None:
        paper, embedding = self.recipe.presets["paper"], self.clip(self.seen([style]))[None]
        self.pipe(
            "",
            image=make_control_images(to_tensor(content)[None], "canny"),
            ip_adapter_image_embeds=[torch.cat([torch.zeros_like(embedding), embedding])],
            num_inference_steps=paper.steps,
            guidance_scale=paper.guidance,
            controlnet_conditioning_scale=paper.control_scale,
        )

    def render(self, content: Image.Image, prompt: str) -> None:
        settings, pipe = (
            self.recipe.triplets,
            diffusers.AutoPipelineForImage2Image.from_pipe(self.pipe),
        )
        pipe.set_progress_bar_config(disable=True)
        pipe(
            prompt,
            image=content,
            control_image=make_control_images(to_tensor(content)[None], "canny"),
            strength=settings.denoise,
            num_inference_steps=PLAIN_STEPS,
            guidance_scale=settings.sampling.guidance,
            controlnet_conditioning_scale=settings.sampling.control_scale,
        )

    def fit_projector(self, images: Sequence[Image.Image]) -> None:
        """Only the projector has a gradient, so the trunk runs forward alone."""
        colour, grey = self.seen(images), self.seen(images, grey=True)
        targets = self.clip(colour).mean(0).expand(len(images), -1)
        optimiser = torch.optim.Adam([self.clip.proj.requires_grad_(True)], 1e-5)
        for _ in range(PLAIN_EPOCHS):
            optimiser.zero_grad()
            mse_loss(self.clip(grey), targets).backward()
            optimiser.step()
        self.clip.requires_grad_(False)

    def optimiser(self) -> torch.optim.Optimizer:
        unet = self.pipe.unet.requires_grad_(False)
        if self.recipe.trainer.gradient_checkpointing:
            unet.enable_gradient_checkpointing()
        trained = [w for name, w in unet.named_parameters() if "_ip." in name or "hid_proj" in name]
        for weight in trained:
            weight.requires_grad_(True).data = weight.data.float()
        return torch.optim.AdamW(trained, 1e-4, fused=ON_GPU)

    @torch.no_grad()
    def encode(self, images: Sequence[Image.Image]) -> tuple[Tensor, Tensor]:
        """The images are decoded already, as a loader's workers would have them."""
        vae, pixels = self.pipe.vae, torch.stack(list(map(to_tensor, images))).to(DEVICE, DTYPE)
        latents = vae.encode(pixels * 2 - 1).latent_dist.sample() * vae.config.scaling_factor
        return latents, self.clip(self.seen(images)) - self.clip(self.seen(images, grey=True))

    def train_step(self, images: Sequence[Image.Image], optimiser: torch.optim.Optimizer) -> None:
        pipe, count, (latents, style) = self.pipe, len(images), self.encode(images)
        options = {
            "device": DEVICE,
            "num_images_per_prompt": 1,
            "do_classifier_free_guidance": False,
        }
        with torch.no_grad():
            text = pipe.encode_prompt(["a photo"] * count, **options)
        noise, timesteps = torch.randn_like(latents), torch.randint(1000, (count,), device=DEVICE)
        added: dict[str, Any] = {"image_embeds": [style[:, None]]}
        if pipe.unet.config.addition_embed_type:
            added |= {"text_embeds": text[2], "time_ids": latents.new_zeros(count, 6)}
        noisy = pipe.scheduler.add_noise(latents, noise, timesteps)
        with torch.autocast(DEVICE.type, DTYPE, enabled=torch.float32 != DTYPE):
            predicted = pipe.unet(noisy, timesteps, text[0], added_cond_kwargs=added).sample
        optimiser.zero_grad()
        mse_loss(predicted.float(), noise.float()).backward()
        optimiser.step()


def plain_sampling(recipe: Recipe, plan: Plan) -> Usage:
    plain = Plain(recipe, plan.compiled)
    plain.warm_up()
    plain.add_ip_adapter()
    return timed(lambda: plain.stylize(*plan.pair), runs=plan.runs)


def plain_stages(recipe: Recipe, plan: Plan) -> dict[str, Usage]:
    plain, batch = Plain(recipe, plan.compiled), photos(plan.batch, recipe.resolution)
    content, fitted = plan.pair[0], photos(plan.fitted, recipe.resolution)
    plain.warm_up()
    usages = {
        "triplets": timed(lambda: plain.render(content, PROMPT)),
        "extractor": timed(lambda: plain.fit_projector(fitted), plan.fitted),
        "encoding": timed(lambda: plain.encode(batch), plan.batch),
    }
    plain.add_ip_adapter()
    step = partial(plain.train_step, batch, plain.optimiser())
    step()
    return usages | {"training": timed(step, plan.batch, plan.runs)}
