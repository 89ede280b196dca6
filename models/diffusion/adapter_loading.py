"""An export's image encoder and adapter, built by its method and filled with its weights."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from scadapter.configs.errors import UserError
from scadapter.configs.export import WEIGHTS, ExportConfig, read_config
from scadapter.configs.registry import find_method
from scadapter.models.diffusion.adapters import ImageEncoder, StyleAdapter
from scadapter.models.loading.weight_files import first_mismatch, loading


def load_encoder(folder: Path, config: ExportConfig | None = None) -> ImageEncoder:
    config, weights = config or read_config(folder), _read_weights(folder)
    with torch.random.fork_rng(devices=[]):  # Loading must not move the user's random state.
        encoder = find_method(config.method).encoder(config)
    trained = encoder.trained()
    _check_fit({key: weights[key] for key in weights.keys() & trained}, trained, config)
    for key, tensor in trained.items():
        tensor.copy_(weights[key])
    return encoder


def load_adapter(
    folder: Path, config: ExportConfig, pipe: Any, encoder: ImageEncoder
) -> StyleAdapter:
    with torch.device("meta"):
        adapter = find_method(config.method).adapter(config, pipe, encoder)
    weights = {k: v.float() for k, v in _read_weights(folder).items() if k not in encoder.trained()}
    _check_fit(weights, adapter.state_dict(), config)
    adapter.load_state_dict(weights, assign=True)
    return adapter.requires_grad_(False)


def _read_weights(folder: Path) -> dict[str, Tensor]:
    with loading(str(folder)):
        return load_file(folder / WEIGHTS)


def _check_fit(given: dict[str, Tensor], wanted: dict[str, Tensor], config: ExportConfig) -> None:
    if mismatch := first_mismatch(given, wanted):
        roles = ("backbone", *find_method(config.method).models[:1])
        models = (f"another {role} than {config.models.location(role)}" for role in roles)
        raise UserError(f"This adapter was trained for {', or '.join(models)}: {mismatch}.")
