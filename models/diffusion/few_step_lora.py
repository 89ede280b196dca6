"""A preset's few-step LoRA: loaded once, and active only while that preset samples."""

import contextlib
from collections.abc import Iterator
from typing import Any

lazy from peft.tuners.tuners_utils import BaseTunerLayer

from scadapter.configs.errors import UserError
from scadapter.data.seeds import derive_seed
from scadapter.models.diffusion.backbone import Backbone
from scadapter.models.loading import hub

_PREFIX = "scadapter_few_steps_"


@contextlib.contextmanager
def few_step_lora(backbone: Backbone, location: str | None) -> Iterator[None]:
    """Activate a preset's LoRA for a while. The user's own stay active, at their own scales."""
    if not location:
        yield
        return
    name, layers = f"{_PREFIX}{derive_seed(location):x}", _lora_layers(backbone.unet)
    if any(layer.merged or layer.disable_adapters for layer in layers):
        raise UserError(
            "This preset's LoRA cannot act beside fused or disabled ones. After fuse_lora() or "
            "disable_lora(), call unload_lora_weights()."
        )
    earlier = list(layers[0].active_adapters) if layers else []  # diffusers keeps all layers alike.
    try:
        if name not in getattr(backbone.unet, "peft_config", {}):
            backbone.load_lora(hub.locate_file(location), location, name)
            layers = _lora_layers(backbone.unet)
        for layer in layers:
            layer.set_adapter([*earlier, name], inference_mode=True)
        yield
    finally:
        for layer in layers:
            layer.set_adapter(earlier, inference_mode=True)


def remove_few_step_loras(pipe: Any) -> None:
    names = list(getattr(pipe.unet, "peft_config", {}))
    ours = [name for name in names if name.startswith(_PREFIX)]
    if ours and ours == names:
        pipe.unet.unload_lora()
    elif ours:
        pipe.unet.delete_adapters(ours)
        for name, layer in list(pipe.unet.named_modules()):
            if hasattr(layer, "lora_A") and not layer.lora_A:  # PEFT leaves its empty wrappers.
                pipe.unet.set_submodule(name, layer.base_layer)


def _lora_layers(unet: Any) -> list[Any]:
    return [module for module in unet.modules() if isinstance(module, BaseTunerLayer)]
