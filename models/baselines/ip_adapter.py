"""A plain IP-Adapter (arXiv 2308.06721), and InstantStyle's choice of blocks (2404.02733)."""

from typing import Any

from diffusers import UNet2DConditionModel
from torch import nn

from scadapter.models.diffusion.adapters import ConditioningInputs
from scadapter.models.scadapter.adapter import Condition, KeyValueProjections, PromptAdapter
from scadapter.models.scadapter.attention import ImagePrompt

TOKENS = 4


class IPAdapter(PromptAdapter):
    """The reference's whole embedding, through one linear layer, into every cross-attention."""

    def __init__(self, unet: UNet2DConditionModel, embedding: int) -> None:
        super().__init__()
        width = unet.config.cross_attention_dim
        self.proj = nn.Linear(embedding, TOKENS * width)
        self.norm = nn.LayerNorm(width)
        self.image = KeyValueProjections(unet, ("down", "mid", "up"))

    def forward(self, condition: Condition) -> ImagePrompt:
        embedding = (condition.weights[..., None] * condition.references).sum(1)
        tokens = self.norm(self.proj(embedding).unflatten(-1, (TOKENS, -1)))
        return ImagePrompt({}, self.image(tokens), kvs=False)

    def prepare_conditioning(self, inputs: ConditioningInputs, guided: bool) -> dict[str, Any]:
        """An IP-Adapter has no content style to blend with, so omega acts as its scale."""
        scaled = inputs._replace(style_strength=inputs.omega * inputs.style_strength)
        return super().prepare_conditioning(scaled, guided)

    def keep_style_block(self, is_xl: bool) -> None:
        """InstantStyle: the first up block that attends; on SDXL, only its second transformer."""
        first = next(layer for layer in self.image.layers if layer.startswith("up_blocks"))
        block = first.partition("attentions")[0] + ("attentions.1." if is_xl else "")
        self.image.layers = [layer for layer in self.image.layers if layer.startswith(block)]
