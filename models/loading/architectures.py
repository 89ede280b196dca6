"""The shapes and sizes of the recipes' hub models, so that estimates need no download."""

import json
from typing import Any, NamedTuple

from scadapter.configs.errors import UserError
from scadapter.models.loading import hub

UNET, VAE = "unet/config.json", "vae/config.json"
TEXT, TEXT_2 = "text_encoder/config.json", "text_encoder_2/config.json"


class HubModel(NamedTuple):
    gigabytes: float  # To download.
    configs: dict[str, dict[str, Any]] = {}  # By file, what differs from the library's defaults.


def _text(width: int, layers: int, activation: str) -> dict[str, Any]:
    return {
        "hidden_size": width,
        "intermediate_size": 4 * width,
        "projection_dim": width,
        "num_hidden_layers": layers,
        "num_attention_heads": width // 64,
        "hidden_act": activation,
    }


def _clip(embedding: int, **vision: int) -> dict[str, dict[str, Any]]:
    return {hub.OPEN_CLIP.config: {"model_cfg": {"embed_dim": embedding, "vision_cfg": vision}}}


_VAE = {
    "block_out_channels": (128, 256, 512, 512),
    "down_block_types": ("DownEncoderBlock2D",) * 4,
    "up_block_types": ("UpDecoderBlock2D",) * 4,
    "layers_per_block": 2,
}
_SD15: dict[str, dict[str, Any]] = {
    UNET: {"sample_size": 64, "cross_attention_dim": 768},
    VAE: _VAE,
    TEXT: _text(768, 12, "quick_gelu"),
}
_SDXL_UNET: dict[str, Any] = {
    "sample_size": 128,
    "block_out_channels": (320, 640, 1280),
    "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
    "up_block_types": ("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
    "transformer_layers_per_block": (1, 2, 10),
    "attention_head_dim": (5, 10, 20),
    "cross_attention_dim": 2048,
    "use_linear_projection": True,
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": 256,
    "projection_class_embeddings_input_dim": 2816,
}
_SDXL = _SD15 | {UNET: _SDXL_UNET, TEXT_2: _text(1280, 32, "gelu")}
# Sizes are 4 bytes for each parameter. A file in half precision has half of that.
KNOWN = {
    "stable-diffusion-v1-5/stable-diffusion-v1-5": HubModel(4.3, _SD15),
    "stabilityai/stable-diffusion-xl-base-1.0": HubModel(13.9, _SDXL),
    "madebyollin/sdxl-vae-fp16-fix": HubModel(
        0.3, {hub.NETWORK.config: _VAE | {"force_upcast": False}}
    ),
    "laion/CLIP-ViT-H-14-laion2B-s32B-b79K": HubModel(
        3.9, _clip(1024, image_size=224, layers=32, width=1280, head_width=80, patch_size=14)
    ),
    "timm/vit_base_patch32_clip_224.openai": HubModel(
        0.6, _clip(512, image_size=224, layers=12, width=768, patch_size=32)
    ),
    "timm/vgg16.tv_in1k": HubModel(0.6, {hub.TIMM.config: {"architecture": "vgg16"}}),
    "lllyasviel/control_v11p_sd15_canny": HubModel(1.4),
    "lllyasviel/control_v11f1e_sd15_tile": HubModel(1.4),
    "diffusers/controlnet-canny-sdxl-1.0": HubModel(5.0),
    "xinsir/controlnet-tile-sdxl-1.0": HubModel(5.0),
}


def find_known(location: str) -> HubModel | None:
    return KNOWN.get(location.partition("@")[0])


def read_architecture(location: str, file: str) -> dict[str, Any]:
    """One config `file` of a model. Only that of a model which is not known here is downloaded."""
    if known := find_known(location):
        return known.configs[file]
    try:
        return json.loads((hub.locate_configs(location) / file).read_bytes())
    except OSError, ValueError:
        raise UserError(f"{location} has no {file} that can be read.") from None
