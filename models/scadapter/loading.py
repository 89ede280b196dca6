"""SCAdapter's networks from files: CLIP, and the weights that training starts from."""

from pathlib import Path
from typing import Any

import torch
from diffusers.models.modeling_utils import no_init_weights
from safetensors.torch import load_file
from torch import Tensor

from scadapter.configs.errors import UserError
from scadapter.configs.export import WEIGHTS, ExportConfig, read_config
from scadapter.configs.training import NetworkConfig
from scadapter.models.diffusion.backbone import CPU
from scadapter.models.loading import export, hub
from scadapter.models.loading.architectures import read_architecture
from scadapter.models.loading.weight_files import first_mismatch, loading
from scadapter.models.scadapter.adapter import ImageProjection, SCAdapter
from scadapter.models.scadapter.clip import Clip
from scadapter.models.scadapter.extractors import BASIS, PROJECTOR, ClipEncoder
from scadapter.models.scadapter.quick_open_clip import open_clip

_PROJECTION = "image_proj.proj.weight"
_ENCODERS = {1024: "ViT-H/14", 1280: "ViT-bigG/14"}  # By the width of the embedding.


def load_clip(location: str, device: torch.device = CPU, text: bool = False) -> Clip:
    name = f"local-dir:{hub.locate(location, hub.OPEN_CLIP)}"
    with loading(location), no_init_weights():  # Every weight is then read from the file.
        model = open_clip.create_model(name, require_pretrained=True).eval().requires_grad_(False)
    if text:
        return Clip(model.to(device), open_clip.get_tokenizer(name))
    return Clip(model).to(device)


def clip_architecture(location: str) -> tuple[int, dict[str, Any]]:
    """The size of CLIP's embedding, and the config of its vision tower."""
    config = read_architecture(location, hub.OPEN_CLIP.config)["model_cfg"]
    return config["embed_dim"], config["vision_cfg"]


def build_vision_tower(location: str) -> Any:
    """Without its weights, for estimates."""
    return open_clip.model._build_vision_tower(*clip_architecture(location)).eval()


def load_clip_encoder(config: ExportConfig) -> ClipEncoder:
    clip = load_clip(config.models.location("clip"))
    return ClipEncoder(clip, config.content_source, config.patch_statistics)


def starting_adapter(
    unet: Any, embedding: int, network: NetworkConfig, init: str | None, patch_statistics: int = 0
) -> SCAdapter:
    if not init:
        return SCAdapter(unet, embedding, network, patch_statistics)
    path = export.locate_start(init)
    with loading(init):
        weights = load_file(path / WEIGHTS if path.is_dir() else path)
    if path.is_dir():
        adapter = SCAdapter(unet, embedding, _exported_network(path, network), patch_statistics)
        weights = {key: value for key, value in weights.items() if key not in (PROJECTOR, BASIS)}
    else:
        _check_ip_adapter(weights, embedding, network, init)
        wide = network.model_copy(update={"hidden_size": max(network.hidden_size, 2 * embedding)})
        adapter = SCAdapter(unet, embedding, wide, patch_statistics)
        weights = _from_ip_adapter(weights, adapter, unet, init)
    if mismatch := first_mismatch(weights, adapter.state_dict()):
        raise UserError(
            f"adapter.init, {init}, is for other models than this recipe's: {mismatch}."
        )
    adapter.load_state_dict(weights)
    return adapter


def _exported_network(folder: Path, network: NetworkConfig) -> NetworkConfig:
    """The export's shape, which must be the recipe's. Only its hidden size may differ."""
    config = read_config(folder)
    for key, theirs in config.network:
        if key != "hidden_size" and theirs != getattr(network, key):
            shown = f"[{','.join(theirs)}]" if isinstance(theirs, tuple) else theirs
            raise UserError(f"adapter.init has another shape. Set adapter.network.{key}={shown}.")
    return config.network


def _check_ip_adapter(
    weights: dict[str, Tensor], embedding: int, network: NetworkConfig, name: str
) -> None:
    if _PROJECTION not in weights:
        raise UserError(
            f"{name} is not a plain IP-Adapter: it has no {_PROJECTION}. The Plus and FaceID "
            "files read other features. For one of our exports, give its folder."
        )
    theirs = weights[_PROJECTION].shape[1]
    if theirs != embedding:
        raise UserError(
            f"{name} is for {_ENCODERS.get(theirs, 'another encoder')} (embeddings of {theirs}), "
            f"and models.clip gives {embedding}. For ViT-H/14, use ip-adapter_sd15.safetensors or "
            "ip-adapter_sdxl_vit-h.safetensors."
        )
    tokens = len(weights[_PROJECTION]) // len(weights["image_proj.norm.weight"])
    if {network.content_tokens, network.style_tokens} != {tokens}:
        raise UserError(f"{name} has {tokens} tokens. Set content_tokens and style_tokens to that.")


def _from_ip_adapter(
    weights: dict[str, Tensor], adapter: SCAdapter, unet: Any, name: str
) -> dict[str, Tensor]:
    """IP-Adapter's weights under our names. Its file numbers all attention: down, up, then mid."""
    numbers = {key.removesuffix(".processor"): n for n, key in enumerate(unet.attn_processors)}
    wanted = {f"ip_adapter.{n}.to_k_ip.weight" for key, n in numbers.items() if "attn2" in key}
    width = len(weights["image_proj.norm.weight"])
    if wanted != {k for k in weights if "to_k_ip" in k} or width != unet.config.cross_attention_dim:
        raise UserError(f"{name} is an IP-Adapter for another backbone than this recipe's.")
    taken: dict[str, Tensor] = {}
    for role in ("content", "style"):
        tokenizer = _as_projection(weights, getattr(adapter, f"{role}_tokenizer"))
        taken |= {f"{role}_tokenizer.{key}": value for key, value in tokenizer.items()}
        for layer in getattr(adapter, role).layers:
            for part in ("to_k", "to_v"):
                theirs = f"ip_adapter.{numbers[layer]}.{part}_ip.weight"
                taken[f"{role}.{layer}.{part}.weight"] = weights[theirs]
    return taken


def _as_projection(weights: dict[str, Tensor], new: ImageProjection) -> dict[str, Tensor]:
    """IP-Adapter's one linear layer as our two, exactly: gelu(x) - gelu(-x) is x."""
    linear = weights[_PROJECTION].float()
    state = {key: value.clone() for key, value in new.state_dict().items()}
    used, identity = 2 * linear.shape[1], torch.eye(linear.shape[1])
    state["inner.weight"][:used].zero_()[:, : len(identity)] = torch.cat([identity, -identity])
    state["inner.bias"][:used] = 0
    state["outer.weight"].zero_()[:, :used] = torch.cat([linear, -linear], 1)
    return state | {
        "outer.bias": weights["image_proj.proj.bias"],
        "norm.weight": weights["image_proj.norm.weight"],
        "norm.bias": weights["image_proj.norm.bias"],
    }
