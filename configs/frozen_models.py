"""The section `models`: the frozen models, as hub ids (`org/name[@revision]`) or folders."""

from typing import Annotated

from scadapter.configs.dependence import SELECTION, Affects
from scadapter.configs.errors import UserError
from scadapter.configs.fields import BaseConfig, ModelLocation


class ModelsConfig(BaseConfig):
    backbone: ModelLocation
    # For a backbone in a single file: the pipeline with its configs. Default: SD1.5 or SDXL.
    backbone_configs: ModelLocation | None = None
    clip: Annotated[ModelLocation | None, SELECTION] = None
    vae: ModelLocation | None = None  # In place of the backbone's own.
    canny: Annotated[ModelLocation | None, Affects("triplets")] = None
    tile: Annotated[ModelLocation | None, Affects("triplets")] = None
    grey: Annotated[ModelLocation | None, Affects("triplets")] = None  # A ControlNet of luminance.
    teacher: Annotated[ModelLocation | None, Affects("triplets")] = None  # A .safetensors file.
    encoder: Annotated[ModelLocation | None, Affects("adapter")] = None  # A timm model.
    vdvae: Annotated[ModelLocation | None, Affects("adapter")] = None  # A file or a URL.

    def location(self, role: str) -> str:
        if not getattr(self, role):
            raise UserError(f"models.{role} is missing. Set it.")
        return getattr(self, role)
