"""The record of the IP-Adapter baseline, which is trained on SCAdapter's data."""

from dataclasses import replace
from typing import Any

from scadapter.configs.extensions import Weights
from scadapter.pipelines.methods import scadapter
lazy from scadapter.models.baselines.ip_adapter import IPAdapter
lazy from scadapter.models.scadapter.extractors import PROJECTOR
lazy from scadapter.pipelines.methods.ip_adapter.module import IPAdapterModule
lazy from scadapter.pipelines.methods.scadapter.module import read_extractors
lazy from scadapter.pipelines.runtime.context import Context


def _export(context: Context, weights: Weights) -> tuple[Weights, dict[str, Any]]:
    return weights | {PROJECTOR: read_extractors(context).tuned}, {"content_source": "none"}


METHOD = replace(
    scadapter.METHOD,
    title="IP-Adapter baseline",
    adapter=lambda config, pipe, encoder: IPAdapter(pipe.unet, encoder.size),
    module=lambda context: IPAdapterModule(context),
    rehearsal=lambda context: IPAdapterModule(context, has_data=False),
    export=_export,
    has_extractors=False,
    warm_starts=False,
    baselines={"instantstyle": lambda pipe: pipe.adapter.keep_style_block(pipe.backbone.is_xl)},
)
