"""The IP-Adapter baseline's networks, as an export describes them."""

from typing import Any

from scadapter.configs.export import ExportConfig
from scadapter.models.baselines.ip_adapter import IPAdapter
from scadapter.models.extractors import ClipEncoder
from scadapter.models.methods import scadapter

build_encoder = scadapter.build_encoder


def build_adapter(config: ExportConfig, pipe: Any, encoder: ClipEncoder) -> IPAdapter:
    return IPAdapter(pipe.unet, encoder.content_projector.shape[1])
