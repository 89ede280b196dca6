"""How image tokens enter the UNet: a second cross-attention for content, KVS for style."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from diffusers import UNet2DConditionModel
from diffusers.models.attention_processor import Attention, AttnProcessor2_0
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from scadapter.configs.errors import UserError

Strength = float | Tensor  # As a tensor it is above 0, and a compiled UNet takes any such value.


class KeyValue(NamedTuple):
    key: Tensor  # (B, tokens, width)
    value: Tensor

    def for_batch(self, size: int) -> KeyValue:
        """One prompt may serve several images, which diffusers puts side by side."""
        if len(self.key) == size:
            return self
        return KeyValue(*(part.repeat_interleave(size // len(part), 0) for part in self))


class ImagePrompt(NamedTuple):
    """The keys and values of each layer that takes them. They are the same at every step."""

    content: dict[str, KeyValue]
    style: dict[str, KeyValue]
    content_strength: Strength = 1.0
    style_strength: Strength = 1.0
    kvs: bool = True  # Without it, style gets a cross-attention of its own, as content does.

    @property
    def layers(self) -> set[str]:
        return {*self.content, *self.style}

    def as_kwargs(self) -> dict[str, Any]:
        """This prompt as diffusers' `cross_attention_kwargs`."""
        return {"image_prompt": self}


def _is(strength: Strength, value: float) -> bool:
    return not isinstance(strength, Tensor) and strength == value


def attend(query: Tensor, pair: KeyValue, heads: int, bias: Tensor | None = None) -> Tensor:
    """Eq. 8: softmax(Q K^T / sqrt(d) + bias) V for each head, on (B, tokens, width)."""
    query, key, value = (
        part.to(query.dtype).unflatten(-1, (heads, -1)).transpose(1, 2) for part in (query, *pair)
    )
    return scaled_dot_product_attention(query, key, value, bias).transpose(1, 2).flatten(2)


def kvs_attention(
    query: Tensor, text: KeyValue, style: KeyValue, heads: int, strength: Strength = 1.0
) -> Tensor:
    """Eq. 6-8: one softmax over the text's keys and the style's.

    Zeroed style keys would still take their share of the softmax, so `strength` multiplies that
    share instead, as a bias of log(strength) on their logits.
    """
    joined = KeyValue(*(torch.cat([t, s.to(t)], 1) for t, s in zip(text, style, strict=True)))
    bias = None
    if not _is(strength, 1):
        bias = query.new_zeros(1, 1, 1, joined.key.shape[1])
        bias[..., text.key.shape[1] :] = torch.as_tensor(strength).log()
    return attend(query, joined, heads, bias)


class ImagePromptProcessor:
    """The processor of one attention layer. It holds no weights: all comes in `image_prompt`."""

    def __init__(self, layer: str, stock: Callable[..., Tensor] | None = None) -> None:
        self.layer = layer
        self.stock = stock or AttnProcessor2_0()

    def __call__(
        self,
        attn: Attention,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        image_prompt: ImagePrompt | None = None,
    ) -> Tensor:
        prompt = image_prompt or ImagePrompt({}, {})
        content = None if _is(prompt.content_strength, 0) else prompt.content.get(self.layer)
        style = None if _is(prompt.style_strength, 0) else prompt.style.get(self.layer)
        if not content and not style:
            return self.stock(attn, hidden_states, encoder_hidden_states, attention_mask)
        content, style = (pair and pair.for_batch(len(hidden_states)) for pair in (content, style))
        query = attn.to_q(hidden_states)  # Eq. 5
        text = KeyValue(attn.to_k(encoder_hidden_states), attn.to_v(encoder_hidden_states))
        if style and prompt.kvs:
            result = kvs_attention(query, text, style, attn.heads, prompt.style_strength)
        else:
            result = attend(query, text, attn.heads)
        if style and not prompt.kvs:
            result = result + prompt.style_strength * attend(query, style, attn.heads)
        if content:
            result = result + prompt.content_strength * attend(query, content, attn.heads)
        return attn.to_out[1](attn.to_out[0](result))


def install_processors(unet: UNet2DConditionModel) -> None:
    """Wrap each attention layer's own processor in ours, unless it is wrapped already.

    Self-attention layers get one too, because diffusers hands them the same arguments.
    """
    layers = _attention_layers(unet)
    if any(isinstance(layer.processor, torch.nn.Module) for layer in layers.values()):
        raise UserError("This UNet has an IP-Adapter. Call unload_ip_adapter() first.")
    for name, layer in layers.items():
        if not isinstance(layer.processor, ImagePromptProcessor):
            layer.set_processor(ImagePromptProcessor(name, layer.processor))


def remove_processors(unet: UNet2DConditionModel) -> None:
    for layer in _attention_layers(unet).values():
        if isinstance(layer.processor, ImagePromptProcessor):
            layer.set_processor(layer.processor.stock)


def _attention_layers(unet: UNet2DConditionModel) -> dict[str, Attention]:
    modules = getattr(unet, "_orig_mod", unet).named_modules()  # Inside torch.compile's wrapper.
    return {name: module for name, module in modules if isinstance(module, Attention)}
