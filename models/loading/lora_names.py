"""The names under which trainers store a LoRA's tensors: PEFT's, diffusers', kohya's, LyCORIS'."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import nn

# What a tensor is to its layer, by the end of its key.
_PARTS = {
    "down": r"[._]lora(_A(\.\w+)?|[._]down|_linear_layer\.down)\.weight",
    "up": r"[._]lora(_B(\.\w+)?|[._]up|_linear_layer\.up)\.weight",
    "mid": r"\.lora_mid\.weight",
    "magnitude": r"\.lora_magnitude_vector(\.\w+)*",
    "dora_scale": r"\.dora_scale",
}
_NAMED_AS_THEY_ARE = r"\.(alpha|diff|hada_(w[12]_[ab]|t[12])|lokr_(w[12](_[ab])?|t2))"
_PREFIXES = {
    "unet": ("", "unet_", "lora_unet_", "lycoris_", "diffusion_model_"),
    "text_encoder": ("", "text_encoder_", "lora_te_", "lora_te1_"),
    "text_encoder_2": ("text_encoder_2_", "lora_te2_"),
}
# From diffusers' names of the UNet's layers to those of the original code.
_ORIGINAL = {
    "conv_in": "input_blocks.0.0",
    "conv_out": "out.2",
    "time_embedding.linear_1": "time_embed.0",
    "time_embedding.linear_2": "time_embed.2",
    "add_embedding.linear_1": "label_emb.0.0",
    "add_embedding.linear_2": "label_emb.0.2",
}
_IN_RESNET = {
    "conv1": "in_layers.2",
    "conv2": "out_layers.3",
    "time_emb_proj": "emb_layers.1",
    "conv_shortcut": "skip_connection",
}


class LayerName(NamedTuple):
    network: str  # The pipeline's component.
    path: str

    def __str__(self) -> str:
        return f"{self.network}.{self.path}"


def split_key(key: str) -> tuple[str, str | None]:
    """A layer's name as `index_layers` spells it, and the tensor's part in it, if that is known."""
    endings = [*_PARTS.items(), (None, _NAMED_AS_THEY_ARE)]
    for part, ending in endings:
        if match := re.search(f"{ending}$", key):
            name = key[: match.start()].replace("base_model.model.", "").replace(".processor", "")
            return name.replace(".", "_"), part or match[1]
    return key, None


def index_layers(networks: Mapping[str, nn.Module]) -> dict[str, LayerName]:
    """Each layer that a LoRA can change, under every name that it goes by."""
    index = {}
    for network, model in networks.items():
        for path, module in model.named_modules():
            is_within_peft = re.search(r"\.(lora_\w+|base_layer)(\.|$)", path)
            layer = getattr(module, "base_layer", module)
            if isinstance(layer, nn.Linear | nn.Conv2d) and not is_within_peft:
                for name in _spellings(network, model, path):
                    for prefix in _PREFIXES[network]:
                        index[prefix + name.replace(".", "_")] = LayerName(network, path)
    return index


def _spellings(network: str, model: Any, path: str) -> Iterator[str]:
    if network == "unet":
        yield from (path, path.removesuffix(".0"), _original_name(model, path))
        return
    bare = path.removeprefix("text_model.")  # Releases of transformers differ in this level.
    for name in (bare, re.sub(r"\.(q|k|v|out)_proj$", r".to_\1", bare)):
        yield from (name, f"text_model.{name}")


def _original_name(unet: Any, path: str) -> str:
    if not (match := re.fullmatch(r"(down|mid|up)_block(?:s\.(\d+))?\.(\w+)\.(\d+)\.(.+)", path)):
        return _ORIGINAL.get(path, path)
    side, block, kind, number, rest = (
        match[1],
        int(match[2] or 0),
        match[3],
        int(match[4]),
        match[5],
    )
    rest, slot = _IN_RESNET.get(rest, rest), int(kind == "attentions")
    per_block = len(unet.down_blocks[0].resnets) + 1
    if side == "mid":
        return f"middle_block.{2 * number + slot}.{rest}"
    if kind == "downsamplers":
        return f"input_blocks.{per_block * (block + 1)}.0.op"
    if kind == "upsamplers":
        slot = 1 + hasattr(unet.up_blocks[block], "attentions")
        return f"output_blocks.{per_block * (block + 1) - 1}.{slot}.{rest}"
    if side == "down":
        return f"input_blocks.{per_block * block + number + 1}.{slot}.{rest}"
    return f"output_blocks.{per_block * block + number}.{slot}.{rest}"
