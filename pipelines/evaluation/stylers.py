"""What a protocol's pictures are made by: the run's adapter, or a baseline on its backbone."""

from collections.abc import Callable, Sequence

import torch
from PIL import Image

from scadapter.configs.registry import find_method
from scadapter.data.grouping import in_batches
from scadapter.data.imaging.pixels import to_image
from scadapter.models.baselines.colour_transfer import transfer_colours
from scadapter.models.baselines.styleid import Inversion, StyleID
from scadapter.models.inference.input_images import InputImage
from scadapter.models.inference.pipeline import SCAdapterPipeline, load_pipeline
from scadapter.models.inference.transfer import latent_adain
from scadapter.models.layers.palette import mean_palette
from scadapter.pipelines.runtime.context import Context

Styler = Callable[
    [InputImage, Sequence[InputImage], int], list[Image.Image]
]  # Content, styles, seed.
_INVERSION_BYTES = 8e9  # Styles beyond these are inverted again for each content.


def run_pipeline(context: Context) -> SCAdapterPipeline:
    recipe = context.recipe
    pipe = load_pipeline(context.run / "export", recipe.trainer.precision, context.dist.device)
    pipe.batch_size = recipe.trainer.batch_size
    if change := find_method(recipe.method).baselines.get(recipe.evaluate.baseline or ""):
        change(pipe)
    return pipe


def make_styler(context: Context, pipe: SCAdapterPipeline) -> Styler:
    settings = context.recipe.evaluate

    def adapter(content: InputImage, styles: Sequence[InputImage], seed: int) -> list[Image.Image]:
        return pipe(
            content, [[style] for style in styles], seed=seed, preset=settings.preset
        ).images

    def copy(content: InputImage, styles: Sequence[InputImage], _: int) -> list[Image.Image]:
        return [content.full()] * len(styles)

    @torch.no_grad()
    def adain(content: InputImage, styles: Sequence[InputImage], _: int) -> list[Image.Image]:
        backbone = pipe.backbone
        shifted = (latent_adain(backbone, content, [style]) for style in styles)
        return [to_image(backbone.decode(latents)[0]) for latents in shifted]

    if settings.baseline == "styleid":
        return _StyleIDStyler(StyleID(pipe.backbone), pipe.batch_size)
    plain = {"copy": copy, "colour-transfer": colour_transfer, "adain": adain}
    return plain.get(str(settings.baseline), adapter)


def colour_transfer(content: InputImage, styles: Sequence[InputImage], _: int) -> list[Image.Image]:
    palettes = (mean_palette([style.pixels]) for style in styles)
    return [to_image(transfer_colours(content.pixels, palette)) for palette in palettes]


class _StyleIDStyler:
    def __init__(self, method: StyleID, batch_size: int) -> None:
        self.method, self.batch_size = method, batch_size
        self._kept: dict[InputImage, Inversion] = {}

    def __call__(
        self, content: InputImage, styles: Sequence[InputImage], _: int
    ) -> list[Image.Image]:
        self._kept = {style: self._kept[style] for style in styles if style in self._kept}
        inverted = self.method.invert(content.pixels, as_style=False)
        results: list[Image.Image] = []
        for group in in_batches(styles, self.batch_size):
            results += map(to_image, self.method.transfer(inverted, list(map(self._invert, group))))
        return results

    def _invert(self, style: InputImage) -> Inversion:
        inversion = self._kept.get(style) or self.method.invert(style.pixels, as_style=True)
        if (len(self._kept) + 1) * inversion.size <= _INVERSION_BYTES:
            self._kept[style] = inversion
        return inversion
