"""SCAdapter's networks, as an export describes them."""

from typing import Any

from scadapter.configs.export import ExportConfig
from scadapter.models.adapter import Adapter
from scadapter.models.extractors import Clip, ClipEncoder


def build_encoder(config: ExportConfig) -> ClipEncoder:
    return ClipEncoder(Clip(config.models.location("clip")), config.content_source)


def build_adapter(config: ExportConfig, pipe: Any, encoder: ClipEncoder) -> Adapter:
    return Adapter(pipe.unet, encoder.content_projector.shape[1], config.network)
