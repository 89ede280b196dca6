"""Style transfer with an exported adapter."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import torch
from diffusers import ImagePipelineOutput
from PIL import Image
from safetensors.torch import load_file
from torch import Tensor

from scadapter.configs.documents import validate
from scadapter.configs.errors import UserError
from scadapter.configs.schema import Models, Sampling
from scadapter.data.images import as_srgb, load_image
from scadapter.data.pixels import to_image, to_tensor
from scadapter.models.adapter import Adapter, Condition
from scadapter.models.attention import install_injection
from scadapter.models.backbone import Backbone, loading
from scadapter.models.controls import Controls, check_controls, check_size
from scadapter.models.export import PROJECTOR, WEIGHTS, ExportConfig, read_config
from scadapter.models.extractors import Clip, Extractors
from scadapter.models.precision import choose_dtype
from scadapter.models.transfer import transfer

Picture = Image.Image | str | Path


class SCAdapterPipeline:
    def __init__(
        self, config: ExportConfig, weights: dict[str, Tensor], backbone: Backbone, clip: Clip
    ) -> None:
        self.config, self.backbone, self.clip = config, backbone, clip
        self.adapter = Adapter(backbone.unet, clip.projector.shape[1], config.network)
        _check_fit(weights, self.adapter.state_dict(), clip.projector, config.models)
        self.adapter.load_state_dict({k: v for k, v in weights.items() if k != PROJECTOR})
        self.adapter.to(backbone.device).requires_grad_(False)
        self.extractors = Extractors(clip.projector, weights[PROJECTOR]).to(backbone.device)
        install_injection(backbone.unet)

    @classmethod
    def from_pretrained(
        cls,
        folder: str | Path,
        device: str | torch.device | None = None,
        dtype: torch.dtype | None = None,
        **models: str | Path,
    ) -> Self:
        """Load an export and the frozen models that it names, on the GPU if there is one.

        `backbone=`, `clip=`, `vae=`, `canny=` and `tile=` name other copies of those models.
        """
        config = read_config(Path(folder))
        named = config.models.model_dump() | {key: str(value) for key, value in models.items()}
        config = config.model_copy(update={"models": validate(Models, named)})
        device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        with loading(str(folder)):
            weights = load_file(Path(folder) / WEIGHTS)
        backbone = Backbone(config.models, device, dtype or choose_dtype("auto", device))
        return cls(config, weights, backbone, Clip(config.models.clip, device))

    def __call__(
        self,
        content: Picture,
        style: Picture | Sequence[Picture],
        *,
        weights: Sequence[float] | None = None,
        omega: float = 1.0,
        prompt: str = "",
        preset: str | None = None,
        seed: int = 0,
        content_strength: float = 1.0,
        style_strength: float = 1.0,
    ) -> ImagePipelineOutput:
        """The `content` picture in the `style` of one reference, or of several by `weights`.

        `omega` goes from the content's own look (0) to the reference's (1). With both strengths
        at 0 the adapter is off. The result has the content's size.
        """
        styles = [style] if isinstance(style, Picture) else list(style)
        controls = Controls(prompt, seed, content_strength, style_strength)
        references = torch.stack([self.style_of(picture) for picture in styles])
        pixels, size = self.prepare(content)
        sampling = self.config.preset(preset)
        result = self.transfer(pixels, references[None], weights, omega, sampling, controls, True)
        return ImagePipelineOutput([to_image(result[0]).resize(size, Image.Resampling.LANCZOS)])

    def prepare(self, picture: Picture) -> tuple[Tensor, tuple[int, int]]:
        """Pixels with about the trained area and the picture's aspect, and its own size."""
        side = self.config.resolution
        if isinstance(picture, Image.Image):
            image = as_srgb(picture)
            size = image.size
        elif isinstance(picture, str | Path):
            image, size = load_image(Path(picture), 4 * side)
        else:
            raise UserError(
                f"A picture is a path or a Pillow image, not a {type(picture).__name__}."
            )
        check_size(size, "The picture" if isinstance(picture, Image.Image) else picture)
        scale = side / math.sqrt(size[0] * size[1])
        width, height = (max(1, round(length * scale / 8)) * 8 for length in size)
        return to_tensor(image.resize((width, height), Image.Resampling.LANCZOS)), size

    def style_of(self, picture: Picture) -> Tensor:
        """S(I)."""
        return self.extractors.style(self.clip.features(self.prepare(picture)[0][None]))[0]

    def transfer(
        self,
        pixels: Tensor,
        references: Tensor,
        weights: Sequence[float] | None,
        omega: float,
        sampling: Sampling,
        controls: Controls,
        progress: bool = False,
    ) -> Tensor:
        """One prepared content (3, H, W) in each of B blends of styles (B, R, embedding)."""
        mixed = references.shape[1]
        weights = [1.0] * mixed if weights is None else weights
        check_controls(weights, mixed, omega, controls)
        features = self.clip.features(pixels[None])
        condition = Condition.of(self.extractors, features, references, omega, weights)
        return transfer(
            self.backbone, self.adapter, condition, pixels, sampling, controls, progress
        )


def _check_fit(
    weights: dict[str, Tensor], wanted: dict[str, Tensor], projector: Tensor, models: Models
) -> None:
    def shape(tensors: dict[str, Tensor], key: str) -> str:
        return " x ".join(map(str, tensors[key].shape)) if key in tensors else "absent"

    wanted = {PROJECTOR: projector} | wanted
    for key in [*wanted, *weights]:
        if shape(weights, key) != shape(wanted, key):
            role = "clip" if key == PROJECTOR else "backbone"
            raise UserError(
                f"This adapter was trained for another {role} than {getattr(models, role)}: "
                f"its {key} is {shape(weights, key)}, and would have to be {shape(wanted, key)}. "
                f"Use a {role} of the kind that it was trained with."
            )
