"""The export: the small folder that users load and share."""

import json
from pathlib import Path

from scadapter.configs.documents import did_you_mean, validate
from scadapter.configs.errors import UserError
from scadapter.configs.fields import Count, Name, Section
from scadapter.configs.schema import Models, Network, Sampling

VERSION = 1
WEIGHTS, CONFIG = "adapter.safetensors", "config.json"
PROJECTOR = "content_projector"  # Beside the adapter's own keys in WEIGHTS.


class ExportConfig(Section):
    version: int = VERSION
    method: str = "scadapter"
    models: Models  # Hub ids carry the commit that was trained with.
    resolution: Count
    network: Network
    sampling: Sampling
    presets: dict[Name, Sampling] = {}

    def preset(self, name: str | None) -> Sampling:
        presets = {"default": self.sampling} | self.presets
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
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{folder / CONFIG} is not the config of a scadapter export.") from None
    if version != VERSION:
        raise UserError(
            f"{folder} has format version {version}, and this scadapter reads version {VERSION}. "
            "Upgrade scadapter."
        )
    return validate(ExportConfig, document)
