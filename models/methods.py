"""The networks of each method, as an export's config describes them."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from scadapter.configs.errors import UserError
from scadapter.configs.export import WEIGHTS, ExportConfig, read_config
from scadapter.models.adapter import Adapter
from scadapter.models.backbone import loading
from scadapter.models.baselines.ip_adapter import IPAdapter
from scadapter.models.extractors import Clip, ClipEncoder
from scadapter.models.steering import ImageEncoder, StyleAdapter


def build_encoder(config: ExportConfig) -> Any:
    return ClipEncoder(Clip(config.models.clip), config.content_source)


def build_adapter(config: ExportConfig, unet: Any, encoder: Any) -> StyleAdapter:
    embedding = encoder.content_projector.shape[1]
    if config.method == "ip-adapter":
        return IPAdapter(unet, embedding)
    return Adapter(unet, embedding, config.network)


def load_encoder(folder: Path, config: ExportConfig | None = None) -> ImageEncoder:
    config, weights = config or read_config(folder), _read_weights(folder)
    with torch.random.fork_rng(devices=[]):  # Loading must not move the user's random state.
        encoder = build_encoder(config)
    trained = encoder.trained()
    _check_fit({key: weights[key] for key in weights.keys() & trained}, trained, config, "clip")
    for key, tensor in trained.items():
        tensor.copy_(weights[key])
    return encoder


def load_adapter(
    folder: Path, config: ExportConfig, unet: Any, encoder: ImageEncoder
) -> StyleAdapter:
    with torch.device("meta"):
        adapter = build_adapter(config, unet, encoder)
    weights = {k: v.float() for k, v in _read_weights(folder).items() if k not in encoder.trained()}
    _check_fit(weights, adapter.state_dict(), config, "backbone")
    adapter.load_state_dict(weights, assign=True)
    return adapter.requires_grad_(False)


def _read_weights(folder: Path) -> dict[str, Tensor]:
    with loading(str(folder)):
        return load_file(folder / WEIGHTS)


def _check_fit(
    given: dict[str, Tensor], wanted: dict[str, Tensor], config: ExportConfig, role: str
) -> None:
    if misfit := first_misfit(given, wanted):
        raise UserError(
            f"This adapter was trained for another {role} than {getattr(config.models, role)}: "
            f"{misfit}. Use a {role} of the kind that it was trained with."
        )


def first_misfit(given: dict[str, Tensor], wanted: dict[str, Tensor]) -> str | None:
    def shape(tensors: dict[str, Tensor], key: str) -> str:
        return " x ".join(map(str, tensors[key].shape)) if key in tensors else "absent"

    for key in [*wanted, *given]:
        if shape(given, key) != shape(wanted, key):
            return f"its {key} is {shape(given, key)}, and would have to be {shape(wanted, key)}"
    return None
