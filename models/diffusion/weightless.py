"""The frozen diffusion models from their configs alone, to be built on fake or meta tensors."""

from typing import Any

import torch
import transformers
from diffusers import AutoencoderKL, ControlNetModel, DDIMScheduler, UNet2DConditionModel

from scadapter.configs.frozen_models import ModelsConfig
from scadapter.configs.locations import is_single_file
from scadapter.models.diffusion.backbone import Backbone
from scadapter.models.diffusion.pretrained import assemble
from scadapter.models.loading import hub
from scadapter.models.loading.architectures import (
    TEXT,
    TEXT_2,
    UNET,
    VAE,
    find_known,
    read_architecture,
)
from scadapter.models.loading.layouts import configs_of


def build_unet(models: ModelsConfig) -> UNet2DConditionModel:
    return UNet2DConditionModel.from_config(
        read_architecture(configs_of(models, download=False), UNET)
    )


def build_vae(models: ModelsConfig) -> AutoencoderKL:
    source = (models.vae or "", hub.NETWORK.config)
    if not models.vae or is_single_file(models.vae):
        source = configs_of(models, download=False), VAE
    return AutoencoderKL.from_config(read_architecture(*source))


def build_backbone(models: ModelsConfig, dtype: torch.dtype, controls: set[str]) -> Backbone:
    """It has no tokenizer, and only the ControlNets that `controls` names."""

    def text_encoder(kind: Any, file: str) -> Any:
        config = read_architecture(configs_of(models, download=False), file) | {"dtype": None}
        return kind(transformers.CLIPTextConfig(**config))

    def controlnet(location: str) -> ControlNetModel:
        if find_known(location) or is_single_file(location):
            return ControlNetModel.from_unet(parts["unet"], load_weights_from_unet=False)
        return ControlNetModel.from_config(read_architecture(location, hub.NETWORK.config))

    earlier = torch.get_default_dtype()
    torch.set_default_dtype(dtype)  # Fake parameters cannot be cast afterwards.
    try:
        parts = {"unet": build_unet(models), "vae": build_vae(models)}
        parts["text_encoder"] = text_encoder(transformers.CLIPTextModel, TEXT)
        if parts["unet"].config.addition_embed_type:
            parts["text_encoder_2"] = text_encoder(transformers.CLIPTextModelWithProjection, TEXT_2)
        controlnets = {kind: controlnet(models.location(kind)) for kind in controls - {"none"}}
    finally:
        torch.set_default_dtype(earlier)
    for network in (*parts.values(), *controlnets.values()):
        network.eval().requires_grad_(False)
    parts |= {"tokenizer": None, "tokenizer_2": None}
    parts["scheduler"] = DDIMScheduler(steps_offset=1, clip_sample=False)
    return Backbone(assemble(parts, True), models, controlnets)
