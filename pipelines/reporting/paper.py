"""The paper's figure for a score, where ours was taken as the paper's was."""

import json
from pathlib import Path

import yaml

from scadapter.configs.recipe import Recipe
from scadapter.models.loading import hub
from scadapter.pipelines.evaluation.scores import Score

_BACKBONES = {768: "sd15", 2048: "sdxl"}  # By the width of their prompts.
_PROTOCOLS = {
    "artistic": ["20 contents x 40 styles at 512 px"],
    "photo": ["50 contents x 10 styles at 512 px"],
    "clusters": ["900 images in 12 classes"],
    "timing": ["one pair at 512 px on NVIDIA A100", "one pair at 1024 px on NVIDIA A100"],
}


def paper_figures(recipe: Recipe, scores: dict[str, Score]) -> dict[str, float]:
    """The paper's figure for each score. A stand-in, or other counts or sizes, have none."""
    row = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_bytes()).get(_row(recipe), {})
    figures = {}
    for protocol, published in row.items():
        for metric, value in published.items():
            taken = scores.get(f"{protocol}/{metric}", {}).get("protocol", "")
            if taken.startswith(tuple(f"{protocol}: {how}" for how in _PROTOCOLS[protocol])):
                figures[f"{protocol}/{metric}"] = value
    return figures


def _row(recipe: Recipe) -> str:
    config = hub.locate_configs(recipe.models.backbone) / "unet" / "config.json"
    backbone = _BACKBONES.get(json.loads(config.read_bytes())["cross_attention_dim"], "other")
    if recipe.evaluate.baseline:
        return f"{backbone} {recipe.evaluate.baseline}"
    adapter = recipe.adapter
    preset = recipe.evaluation_preset
    departures = {
        "no-kvs": recipe.adapter.network.style_attention != "kvs",
        "no-consistency": not recipe.adapter.consistency_weight,
        "ten-styles": len(recipe.trained_styles) == 10,
        "ours": bool(adapter.rendering_share or adapter.noise_shift != 1 or adapter.init),
        "sampler": (preset.steps, preset.guidance, preset.start) != (50, 10, "noise"),
        recipe.extractor.content: recipe.extractor.content != "grey",
    }
    return " ".join(
        [backbone, recipe.method, *(name for name, departs in departures.items() if departs)]
    )
