"""Adding a LoRA from a file to a pipeline, as PEFT's layers."""

from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig

from scadapter.models.loading.lora_files import read_lora

_COMPONENTS = ("unet", "text_encoder", "text_encoder_2")


@torch.no_grad()
def add_lora(pipe: Any, file: Path, origin: str, name: str) -> None:
    """diffusers' own loader drops what it does not know, and guesses scales."""
    networks = {
        key: getattr(pipe, key) for key in _COMPONENTS if getattr(pipe, key, None) is not None
    }
    changes = read_lora(file, origin, networks)
    for key, network in networks.items():
        own = {layer.path: change for layer, change in changes.items() if layer.network == key}
        if not own:
            continue
        # With alpha equal to the rank, PEFT's scale is 1. The file's is in the factors already.
        ranks = {f"^{path}": len(change.down) for path, change in own.items()}
        config = LoraConfig(target_modules="|".join(own), rank_pattern=ranks, alpha_pattern=ranks)
        with torch.random.fork_rng(devices=[]):
            network.add_adapter(config, adapter_name=name)
        for path, change in own.items():
            layer = network.get_submodule(path)
            for factor, values in zip((layer.lora_A, layer.lora_B), change, strict=True):
                weight = factor[name].weight.requires_grad_(False)
                weight.copy_(values.reshape(weight.shape))
