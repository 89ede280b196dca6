"""Style transfer on tensors: what training's sample grids and the pipeline both do."""

import torch
from torch import Tensor

from scadapter.configs.schema import Sampling
from scadapter.models.adapter import Adapter, Condition
from scadapter.models.backbone import Backbone
from scadapter.models.controls import Controls


@torch.no_grad()
def transfer(
    backbone: Backbone,
    adapter: Adapter,
    condition: Condition,
    pixels: Tensor,
    sampling: Sampling,
    controls: Controls,
    progress: bool = False,
) -> Tensor:
    """Sample from noise under each row of `condition`, laid out like `pixels` (3, H, W)."""
    pixels = pixels.expand(len(condition.omega), -1, -1, -1)
    prompt = adapter(condition.for_guidance() if sampling.guidance > 1 else condition)
    prompt = prompt._replace(
        content_strength=controls.content_strength, style_strength=controls.style_strength
    )
    text = backbone.encode_text([controls.prompt] * len(pixels))
    seeds = [controls.seed] * len(pixels)
    return backbone.sample(pixels, text, seeds, sampling, None, prompt.as_kwargs(), progress)
