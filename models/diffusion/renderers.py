"""The two built-in renderers: img2img with a style's LoRA, and image filters."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

lazy import torch

from scadapter.configs.extensions import Renderer
from scadapter.configs.recipe import Recipe
from scadapter.configs.triplets import StyleConfig
from scadapter.data.datasets.captions import style_prompt
lazy from scadapter.data.imaging.filters import FILTERS
lazy from scadapter.models.diffusion.sampling import sample, seeded
lazy from scadapter.models.layers.palette import towards_palette

if TYPE_CHECKING:  # Reading a recipe imports this file, and must not import torch.
    from torch import Tensor

    from scadapter.models.diffusion.backbone import Backbone, PromptEmbeds


class PreparedStyle(NamedTuple):
    """What `loras` has made for a style. A control is rendered with parts of it taken out."""

    lora: Path | None
    prompt: str
    direction: Tensor  # The way in which CLIP's embedding moves when an image takes the style.
    palette: Tensor | None


class RenderRequest(NamedTuple):
    """One batch of images, all of one size, to be shown in one style."""

    pixels: Tensor  # (B, 3, H, W) in [0, 1], on the stage's device.
    strength: float  # 1 for the whole style, and less for a part of it.
    seeds: list[int]  # One for each image. Draw all randomness from these.
    captions: list[str]
    settings: Any  # The style's `options`, as the renderer's own settings class.
    style: StyleConfig
    recipe: Recipe
    backbone: Callable[[], Backbone]  # Loads it at the first call. It has the style's LoRA.
    prepared: PreparedStyle | None  # Only for a renderer that `uses_lora`.
    references: Tensor | None = None  # (B, 3, side, side), for one that `uses_reference`.


def render_with_filter(request: RenderRequest) -> Tensor:
    apply, pixels = FILTERS[str(request.style.filter)], request.pixels
    filtered = torch.stack([apply(image) for image in pixels.cpu()])
    return pixels.lerp(filtered.to(pixels), request.strength)


def render_with_diffusion(request: RenderRequest) -> Tensor:
    """A partial strength scales all that carries the style: the LoRA, prompt and palette."""
    assert request.prepared
    pixels, strength, backbone = request.pixels, request.strength, request.backbone()
    settings, palette = request.recipe.triplets, request.prepared.palette

    def encode(prompt: str) -> PromptEmbeds:
        words = request.style.keywords
        return backbone.encode_text([style_prompt(prompt, one, words) for one in request.captions])

    text = encode(request.prepared.prompt)
    if strength < 1:
        text = encode("").towards(text, strength)
    denoise = settings.denoise if request.style.denoise is None else request.style.denoise
    # Noise hardly touches a picture's mean colour, so img2img would keep the content's.
    start = None if palette is None else towards_palette(pixels, palette, strength)
    generators = seeded(request.seeds)
    return sample(backbone, settings.sampling, pixels, text, generators, denoise, start=start)


FILTER = Renderer(title="image filter", render=render_with_filter)
DIFFUSION = Renderer(title="img2img", render=render_with_diffusion, uses_lora=True)
