"""The export: the small folder that users load and share."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

lazy from safetensors.torch import load_file, save

from scadapter.configs.errors import UserError
from scadapter.configs.export import CONFIG, WEIGHTS, ExportConfig, read_start
from scadapter.configs.locations import anchor_model, local_path
from scadapter.data.storage.files import write_bytes, write_json
from scadapter.models.loading import hub
from scadapter.models.loading.weight_files import loading

CARD, SAMPLES = "README.md", "samples.jpg"
LAYOUT = hub.FileLayout("an export", CONFIG, (WEIGHTS,), (CARD, SAMPLES))


def locate_export(location: str | Path) -> Path:
    """A folder as it is, or a hub id's download. A `Path` is never a hub id."""
    if isinstance(location, Path):
        return location
    anchored = anchor_model(location)
    return local_path(anchored) or hub.locate(anchored, LAYOUT)


def locate_start(location: str, download: bool = True) -> Path:
    """What `adapter.init` names: a `.safetensors` file, or else an export's folder."""
    if location.partition("@")[0].endswith(".safetensors"):
        return hub.locate_file(location, download)
    folder = local_path(location) or hub.locate(location, LAYOUT, download)
    if folder.is_file():
        raise UserError(f"{location} is not a .safetensors file. Pickles are not loaded.")
    read_start(folder)
    return folder


def read_card(folder: Path) -> dict[str, bytes]:
    """The model card and its picture, by file name."""
    return {
        name: (folder / name).read_bytes() for name in LAYOUT.others if (folder / name).exists()
    }


def write_export(
    folder: Path,
    config: ExportConfig,
    weights: Mapping[str, Any],
    card: Mapping[str, bytes],
    overwrite: bool = False,
) -> None:
    """Unless it may `overwrite`, the folder must hold no such files, or this same adapter."""
    tensors = {key: value.detach().cpu().contiguous() for key, value in weights.items()}
    if folder.is_file():
        raise UserError(f"{folder} is a file. Save to a folder.")
    if not overwrite and (folder / WEIGHTS).exists() and not _holds(folder / WEIGHTS, tensors):
        raise UserError(
            f"{folder} holds another adapter. Save to another folder, or delete it first."
        )
    for name in () if overwrite or (folder / WEIGHTS).exists() else (CONFIG, *card):
        if (folder / name).exists():
            raise UserError(f"{folder} has a {name} of its own. Save to another folder.")
    # safetensors' own writer would make a file that only its owner can read.
    write_bytes(folder / WEIGHTS, save(tensors, {"format": "pt"}))
    write_json(folder / CONFIG, config.document())
    for name, content in card.items():
        write_bytes(folder / name, content)


def _holds(path: Path, tensors: Mapping[str, Any]) -> bool:
    with loading(str(path)):
        stored = load_file(path)
    return stored.keys() == tensors.keys() and all(stored[k].equal(tensors[k]) for k in stored)


def check_shareable(config: ExportConfig) -> None:
    for name, preset in config.all_presets.items():
        if preset.lora and preset.lora.startswith("/"):
            raise UserError(
                f"The preset {name} names its LoRA by a path, which others do not have. Put a hub "
                f"id in its place in {CONFIG}."
            )
    for role, location in config.models.model_dump().items():
        if location and location.startswith("/"):
            raise UserError(
                f"This adapter names its {role} by a folder, {location}, which others do not have. "
                f"Load it with {role}= set to a hub id, and push that."
            )
