"""The trained part (Fig. 3): image projections, and key and value weights for content and style."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from diffusers import UNet2DConditionModel
from torch import Tensor, nn

from scadapter.configs.training import Block, NetworkConfig
from scadapter.models.diffusion.adapters import ConditioningInputs, StyleAdapter
from scadapter.models.scadapter.attention import (
    ImagePrompt,
    KeyValue,
    install_processors,
    remove_processors,
)
from scadapter.models.scadapter.clip import ClipFeatures
from scadapter.models.scadapter.csadain import csadain
from scadapter.models.scadapter.extractors import Extractors


class Condition(NamedTuple):
    """What the adapter is given for a batch. A dropped image is a zero embedding."""

    content: Tensor  # C(I_C): (B, embedding)
    own_style: Tensor  # S(I_C), or the whole descriptor: (B, size)
    references: Tensor  # The same for I_S: (B, R, size)
    weights: Tensor  # (B, R); each row sums to 1.
    omega: Tensor  # (B,)

    @classmethod
    def of(
        cls,
        extractors: Extractors,
        content: ClipFeatures,
        references: ClipFeatures,
        omega: Tensor | float = 1.0,
    ) -> Condition:
        """A batch with one reference in each row. `content` may be one image, for all rows."""
        styles = extractors.descriptor(references)
        return cls(
            extractors.content(content).expand(len(styles), -1),
            extractors.descriptor(content).expand_as(styles),
            styles[:, None],
            styles.new_ones(len(styles), 1),
            omega * styles.new_ones(len(styles)),
        )

    @classmethod
    def from_inputs(cls, inputs: ConditioningInputs) -> Condition:
        references = torch.stack(
            [torch.cat([one["descriptor"] for one in row]) for row in inputs.styles]
        )
        absent = {key: torch.zeros_like(value) for key, value in inputs.styles[0][0].items()}
        content, own = (
            torch.cat([encoded.get(key, absent[key]) for encoded in inputs.contents])
            for key in ("content", "descriptor")
        )
        weights = references.new_tensor(inputs.weights).expand(len(references), -1)
        return cls(
            content, own, references, weights, references.new_full((len(own),), inputs.omega)
        )

    def dropping(self, content: Tensor, style: Tensor) -> Condition:
        """Drop the images that the boolean (B,) arguments mark."""
        return self._replace(
            content=self.content * ~content[:, None],
            own_style=self.own_style * ~style[:, None],
            references=self.references * ~style[:, None, None],
        )

    def for_guidance(self) -> Condition:
        """Twice the batch, with the unconditional half first, as diffusers orders it."""
        everything = torch.ones_like(self.omega, dtype=torch.bool)
        halves = zip(self.dropping(everything, everything), self, strict=True)
        return Condition(*map(torch.cat, halves))


class ImageProjection(nn.Module):
    """Two MLP layers from a CLIP embedding to a few tokens in the prompt's space."""

    def __init__(self, embedding: int, hidden: int, tokens: int, width: int) -> None:
        super().__init__()
        self.inner = nn.Linear(embedding, hidden)
        self.outer = nn.Linear(hidden, tokens * width)
        self.norm = nn.LayerNorm(width)

    def forward(self, embedding: Tensor) -> Tensor:
        tokens = self.outer(nn.functional.gelu(self.inner(embedding)))
        return self.norm(tokens.unflatten(-1, (-1, *self.norm.normalized_shape)))


class KeyValueProjections(nn.Module):
    """New `to_k` and `to_v` for the cross-attention of some blocks, under the UNet's own names."""

    def __init__(self, unet: UNet2DConditionModel, blocks: Sequence[Block]) -> None:
        super().__init__()
        self.layers = [
            name
            for name, _ in unet.named_modules()
            if name.endswith(".attn2") and name.startswith(tuple(blocks))
        ]
        for layer in self.layers:
            for part in ("to_k", "to_v"):
                text = unet.get_submodule(f"{layer}.{part}").weight
                linear = nn.Linear(text.shape[1], text.shape[0], bias=False, device="meta")
                linear.weight = nn.Parameter(text.detach().to(torch.float32, copy=True))
                self._nest(layer).add_module(part, linear)

    def _nest(self, name: str) -> nn.Module:
        module: nn.Module = self
        for part in name.split("."):
            if not hasattr(module, part):
                module.add_module(part, nn.Module())
            module = module.get_submodule(part)
        return module

    def forward(self, tokens: Tensor) -> dict[str, KeyValue]:
        return {
            layer: KeyValue(*(linear(tokens) for linear in self.get_submodule(layer).children()))
            for layer in self.layers
        }


class PromptAdapter(StyleAdapter):
    """An adapter whose `forward` turns a `Condition` into keys and values for cross-attention."""

    def attach(self, unet: UNet2DConditionModel) -> None:
        install_processors(unet)

    def detach(self, unet: UNet2DConditionModel) -> None:
        remove_processors(unet)

    def prepare_conditioning(self, inputs: ConditioningInputs, guided: bool) -> dict[str, Any]:
        condition = Condition.from_inputs(inputs)
        prompt = self(condition.for_guidance() if guided else condition)
        content, style = (
            float(strength) if strength in (0, 1) else condition.omega.new_tensor(strength)
            for strength in (inputs.content_strength, inputs.style_strength)
        )
        return prompt._replace(content_strength=content, style_strength=style).as_kwargs()


class SCAdapter(PromptAdapter):
    """The adapter of Fig. 3. Its key and value weights start as copies of the text's."""

    def __init__(
        self,
        unet: UNet2DConditionModel,
        embedding: int,
        network: NetworkConfig,
        patch_statistics: int = 0,
    ) -> None:
        super().__init__()
        width, hidden = unet.config.cross_attention_dim, network.hidden_size
        self.content_tokenizer = ImageProjection(embedding, hidden, network.content_tokens, width)
        self.style_tokenizer = ImageProjection(
            embedding + patch_statistics, hidden, network.style_tokens, width
        )
        self.content = KeyValueProjections(unet, network.content_blocks)
        self.style = KeyValueProjections(unet, network.style_blocks)
        self.kvs = network.style_attention == "kvs"

    def forward(self, condition: Condition) -> ImagePrompt:
        style = csadain(
            self.style_tokenizer(condition.references),
            condition.weights,
            self.style_tokenizer(condition.own_style),
            condition.omega,
        )
        content = self.content_tokenizer(condition.content)
        return ImagePrompt(self.content(content), self.style(style), kvs=self.kvs)
