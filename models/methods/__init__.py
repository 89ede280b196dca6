"""Each method's networks: a file named after it, with `build_encoder` and `build_adapter`."""

import importlib
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from scadapter.configs.errors import UserError
from scadapter.configs.export import WEIGHTS, ExportConfig, read_config
from scadapter.configs.methods import METHODS
from scadapter.models.backbone import loading
from scadapter.models.steering import ImageEncoder, StyleAdapter
from scadapter.models.weight_files import first_misfit


def _networks(config: ExportConfig) -> Any:
    return importlib.import_module(f"{__name__}.{config.method.replace('-', '_')}")


def load_encoder(folder: Path, config: ExportConfig | None = None) -> ImageEncoder:
    config, weights = config or read_config(folder), _read_weights(folder)
    with torch.random.fork_rng(devices=[]):  # Loading must not move the user's random state.
        encoder = _networks(config).build_encoder(config)
    trained = encoder.trained()
    _check_fit({key: weights[key] for key in weights.keys() & trained}, trained, config)
    for key, tensor in trained.items():
        tensor.copy_(weights[key])
    return encoder


def load_adapter(
    folder: Path, config: ExportConfig, pipe: Any, encoder: ImageEncoder
) -> StyleAdapter:
    with torch.device("meta"):
        adapter = _networks(config).build_adapter(config, pipe, encoder)
    weights = {k: v.float() for k, v in _read_weights(folder).items() if k not in encoder.trained()}
    _check_fit(weights, adapter.state_dict(), config)
    adapter.load_state_dict(weights, assign=True)
    return adapter.requires_grad_(False)


def _read_weights(folder: Path) -> dict[str, Tensor]:
    with loading(str(folder)):
        return load_file(folder / WEIGHTS)


def _check_fit(given: dict[str, Tensor], wanted: dict[str, Tensor], config: ExportConfig) -> None:
    if misfit := first_misfit(given, wanted):
        roles = ("backbone", *METHODS[config.method].needs[:1])
        models = (f"another {role} than {config.models.location(role)}" for role in roles)
        raise UserError(f"This adapter was trained for {', or '.join(models)}: {misfit}.")
