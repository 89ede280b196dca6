"""An export's `config.json`."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from scadapter.configs.documents import did_you_mean, validate
from scadapter.configs.errors import UserError
from scadapter.configs.fields import BaseConfig, Count, Name, Whole
from scadapter.configs.frozen_models import ModelsConfig
from scadapter.configs.locations import is_single_file
from scadapter.configs.recipe import Recipe
from scadapter.configs.registry import MethodName, find_method
from scadapter.configs.sampling import PresetConfig
from scadapter.configs.training import ContentSource, NetworkConfig

VERSION = 3  # Earlier versions lack some of the keys, and mean their defaults.
WEIGHTS, CONFIG = "adapter.safetensors", "config.json"


class ExportConfig(BaseConfig):
    version: int = VERSION
    method: MethodName = "scadapter"
    models: ModelsConfig  # Hub ids carry the commit that was trained with.
    resolution: Count
    network: NetworkConfig = NetworkConfig()  # These three are for methods that train on triplets.
    content_source: ContentSource = "grey"
    patch_statistics: Whole = 0
    options: dict[str, Any] = {}  # The recipe's section that is named after the method.
    sampling: PresetConfig
    presets: dict[Name, PresetConfig] = {}

    @classmethod
    def from_recipe(cls, recipe: Recipe) -> ExportConfig:
        shared = recipe.model_dump(
            include={"method", "models", "resolution", "sampling", "presets"}
        )
        own = {"options": recipe.options.model_dump(mode="json")} if recipe.options else {}
        return cls(**shared, **own)

    def with_models(self, others: Mapping[str, str | Path]) -> ExportConfig:
        named = self.models.model_dump() | {
            role: str(location) for role, location in others.items()
        }
        if is_single_file(named["backbone"]) and not is_single_file(self.models.backbone):
            # A fine-tune has the shape of the backbone that it replaces.
            named["backbone_configs"] = named["backbone_configs"] or self.models.backbone
        return self.model_copy(update={"models": validate(ModelsConfig, named)})

    def document(self) -> dict[str, Any]:
        """The content of `config.json`, without the keys that its method has no use for."""
        return self.model_dump(mode="json", include={"version", "method", *self.model_fields_set})

    @property
    def all_presets(self) -> dict[str, PresetConfig]:
        """The export's own presets, and `default` and `photo`, which every adapter has."""
        photo = self.sampling.model_copy(update={"keep_detail": True})
        return {"default": self.sampling, "photo": photo} | self.presets

    def preset(self, name: str | None) -> PresetConfig:
        presets = self.all_presets
        if name and name not in presets:
            raise UserError(
                f"This adapter has no preset {name}. It has: {', '.join(presets)}."
                + did_you_mean(name, presets)
            )
        return presets[name or "default"]


def read_config(folder: Path) -> ExportConfig:
    if not (folder / CONFIG).is_file() or not (folder / WEIGHTS).is_file():
        inner = folder / "export"
        hint = f" Did you mean {inner}?" if (inner / CONFIG).is_file() else ""
        raise UserError(f"{folder} is not an export: it needs {CONFIG} and {WEIGHTS}.{hint}")
    try:
        document = json.loads((folder / CONFIG).read_bytes())
        version = document["version"]
    except ValueError, KeyError, TypeError, RecursionError:
        raise UserError(f"{folder / CONFIG} is not the config of a scadapter export.") from None
    if version not in range(1, VERSION + 1):
        raise UserError(
            f"{folder} has format version {version!s:.20}, and this scadapter reads up to "
            f"{VERSION}. Upgrade scadapter."
        )
    return validate(ExportConfig, document | {"version": VERSION})


def read_start(folder: Path) -> ExportConfig:
    """The config of the export that `adapter.init` names."""
    config = read_config(folder)
    if not find_method(config.method).warm_starts:
        raise UserError(f"adapter.init, {folder}, is an export of {config.method}, not scadapter.")
    return config
