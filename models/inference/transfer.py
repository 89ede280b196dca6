"""Style transfer, from prepared pictures to finished ones."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from scadapter.configs.sampling import PresetConfig
from scadapter.data.imaging.pixels import to_image, to_tensor
from scadapter.models.diffusion.adapters import (
    ConditioningInputs,
    ImageEncoder,
    ImageFeatures,
    StyleAdapter,
)
from scadapter.models.diffusion.backbone import Backbone
from scadapter.models.diffusion.few_step_lora import few_step_lora
from scadapter.models.diffusion.sampling import sample, seeded
from scadapter.models.inference.detail import keep_detail
from scadapter.models.inference.input_images import InputImage
from scadapter.models.inference.masks import Callback, inpainting_callback
from scadapter.models.inference.options import TransferOptions
from scadapter.models.inference.requests import Request
from scadapter.models.layers.adain import adain, blend, channel_statistics
from scadapter.models.layers.palette import mean_palette, towards_palette

_WHOLE_PIXELS = 768 * 768  # No picture of up to this area is cut into tiles.


def prepare_conditioning(
    adapter: StyleAdapter,
    encoder: ImageEncoder,
    device: torch.device,
    requests: Sequence[Request],
    weights: Sequence[float],
    options: TransferOptions,
    guided: bool,
) -> dict[str, Any]:
    """Encode the requests' images, and return the adapter's `cross_attention_kwargs` for them."""

    def encode(image: InputImage | None, content: bool, style: bool) -> ImageFeatures:
        if not image:
            return {}
        key = encoder, content, style
        features = image.cached(key, lambda pixels: encoder(pixels.to(device), content, style))
        return {name: value.to(device) for name, value in features.items()}

    contents = [encode(one.content, True, options.omega < 1) for one in requests]
    styles = [[encode(style, False, True) for style in one.styles] for one in requests]
    strengths = options.omega, options.content_strength, options.style_strength
    inputs = ConditioningInputs(contents, styles, weights, *strengths)
    return adapter.prepare_conditioning(inputs, guided)


def sample_transfers(
    backbone: Backbone,
    preset: PresetConfig,
    requests: Sequence[Request],
    conditioning: dict[str, Any],
    weights: Sequence[float] = (1.0,),
    omega: float = 1.0,
    palette: float = 0.0,
    **options: Any,
) -> list[Image.Image]:
    """One finished picture for each request. `options` go to `sample`.

    Each is moved a share `palette` of the way to its references' palette.
    The requests have one working size, and either all or none of them have a content, or a mask.
    """
    if not requests[0].content:
        preset = preset.model_copy(update={"start": "noise", "control": "none"})
    with _tiling(backbone.pipe.vae, requests[0].working_size), few_step_lora(backbone, preset.lora):
        if requests[0].mask:
            earlier = options.get("callback_on_step_end")
            options["callback_on_step_end"] = _masking(backbone, requests, earlier)
        contents, latents = [one.content for one in requests if one.content], None
        blank = torch.zeros(len(requests), 3, *requests[0].working_size[::-1])
        pixels = torch.stack([one.pixels for one in contents]) if contents else blank
        if preset.start == "adain":
            pairs = zip(contents, (one.styles for one in requests), strict=True)
            latents = torch.cat([latent_adain(backbone, *pair, weights, omega) for pair in pairs])
            if preset.control == "tile":  # It would bring the content's colours back.
                pixels = backbone.decode(latents).clamp(0, 1).cpu()
        denoise = preset.denoise * (omega if preset.denoise_follows_omega else 1)
        results = sample(
            backbone,
            preset,
            pixels,
            backbone.encode_text([one.prompt for one in requests]),
            [one.generator for one in requests],
            None if preset.start == "noise" else denoise,
            start_latents=latents,
            negative=backbone.encode_text([one.negative_prompt or None for one in requests]),
            cross_attention_kwargs=conditioning,
            **options,
        )
    finished = []
    for request, result in zip(requests, results.cpu(), strict=True):
        matched = match_palette(request, result, weights, palette) if palette else result
        finished.append(postprocess(request, matched, preset.keep_detail))
    return finished


def match_palette(
    request: Request, pixels: Tensor, weights: Sequence[float], strength: float
) -> Tensor:
    """Only what lies within the mask is measured and moved."""
    inside = torch.ones(pixels.shape[1:], dtype=torch.bool)
    if request.mask:
        inside = _small_mask(request.mask, request.working_size)[0] > 0
    if not inside.any():
        return pixels
    palette = blend([style.cached("palette", mean_palette) for style in request.styles], weights)
    moved = towards_palette(pixels[None, :, inside, None], palette, strength)
    return pixels.masked_scatter(inside, moved)


def postprocess(request: Request, pixels: Tensor, detailed: bool) -> Image.Image:
    """The sampled `pixels` at the content's own size, and only within the mask."""
    content = request.content
    if content and detailed:
        image = keep_detail(content.full(), content.pixels, pixels)
    else:
        image = to_image(pixels).resize(request.size, Image.Resampling.LANCZOS)
    if content and request.mask:
        return Image.composite(image, content.full(), request.mask)
    return image


def _masking(backbone: Backbone, requests: Sequence[Request], then: Callback | None) -> Callback:
    original = torch.cat([_latents(backbone, one.content) for one in requests if one.content])
    masks = torch.stack([_small_mask(one.mask, one.working_size) for one in requests if one.mask])
    # Generators of their own, so that a mask does not change the noise that a seed gives.
    generators = seeded([one.generator.initial_seed() ^ 1 for one in requests])
    return inpainting_callback(original, masks, generators, then)


def _small_mask(mask: Image.Image, size: tuple[int, int]) -> Tensor:
    return to_tensor(mask.resize(size).convert("RGB"))[:1]


def latent_adain(
    backbone: Backbone,
    content: InputImage,
    styles: Sequence[InputImage],
    weights: Sequence[float] = (1.0,),
    omega: float = 1.0,
) -> Tensor:
    """The content's latents, with the mean and deviation of the styles': (1, C, h, w)."""

    def measure(pixels: Tensor) -> Tensor:
        return channel_statistics(backbone.encode(pixels))

    latents = _latents(backbone, content)
    statistics = [style.cached((backbone.pipe.vae, "statistics"), measure) for style in styles]
    return adain(latents, blend(statistics, weights).to(latents), omega)


def _latents(backbone: Backbone, picture: InputImage) -> Tensor:
    return picture.cached((backbone.pipe.vae, "latents"), backbone.encode).to(backbone.device)


@contextlib.contextmanager
def _tiling(vae: Any, size: tuple[int, int]) -> Iterator[None]:
    """The VAE's attention takes memory by the square of the area."""
    earlier = vae.use_tiling
    most = max(_WHOLE_PIXELS, 2 * vae.tile_sample_min_size**2)
    vae.use_tiling = earlier or size[0] * size[1] > most
    try:
        yield
    finally:
        vae.use_tiling = earlier
