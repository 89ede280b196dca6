"""How an adapter's maps enter the UNet: added to its skip connections, as a ControlNet's are."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from scadapter.configs.errors import UserError
from scadapter.models.diffusion.adapters import ConditioningInputs, ImageFeatures, StyleAdapter
from scadapter.models.layers.adain import blend

_KEY, _HOOK = "skip_residuals", "_scadapter_residuals"
_DOWN, _MIDDLE = "down_block_additional_residuals", "mid_block_additional_residual"


class ResidualAdapter(StyleAdapter):
    @abstractmethod
    def forward(
        self, content: ImageFeatures, style: ImageFeatures, omega: float = 1.0
    ) -> list[Tensor]:
        """A residual for each of the UNet's skip connections, and last for its middle."""

    def prepare_conditioning(self, inputs: ConditioningInputs, guided: bool) -> dict[str, Any]:
        """Both halves of a guided batch get the condition, so guidance acts on the prompt."""
        if not all(inputs.contents):
            raise UserError("This method needs a content image.")
        rows = []
        for content, styles in zip(inputs.contents, inputs.styles, strict=True):
            style = {key: blend([one[key] for one in styles], inputs.weights) for key in styles[0]}
            rows.append(self(content, style, inputs.omega * inputs.style_strength))
        columns = zip(*rows, strict=True)
        return as_kwargs(
            [inputs.content_strength * torch.cat(one * (1 + guided)) for one in columns]
        )

    def attach(self, unet: Any) -> None:
        unet = getattr(unet, "_orig_mod", unet)  # Inside torch.compile's wrapper.
        if _HOOK not in vars(unet):
            vars(unet)[_HOOK] = unet.register_forward_pre_hook(_add_residuals, with_kwargs=True)

    def detach(self, unet: Any) -> None:
        if hook := vars(getattr(unet, "_orig_mod", unet)).pop(_HOOK, None):
            hook.remove()


def skip_channels(unet: Any) -> list[list[int]]:
    """At each resolution, the channels of each skip connection. The middle block comes last."""
    widths = unet.config.block_out_channels
    levels = [
        [widths[max(0, number - 1)], *[widths[number]] * len(block.resnets)]
        for number, block in enumerate(unet.down_blocks)
    ]
    levels[-1].append(widths[-1])
    return levels


def as_kwargs(residuals: Sequence[Tensor]) -> dict[str, Any]:
    """The residuals as `cross_attention_kwargs`, which every diffusers pipeline hands its UNet."""
    return {_KEY: residuals}


def _add_residuals(_: Any, arguments: Any, options: dict[str, Any]) -> Any:
    attention = options.get("cross_attention_kwargs") or {}
    if _KEY not in attention:
        return None
    latents, residuals = arguments[0], attention[_KEY]
    if residuals[0].shape[-2:] != latents.shape[-2:]:
        raise UserError("The picture must have the size at which its content is worked on.")
    copies = len(latents) // len(residuals[0])  # One condition may serve several images.
    *down, middle = (
        (one if copies == 1 else one.repeat_interleave(copies, 0)).to(latents) for one in residuals
    )
    if options.get(_MIDDLE) is not None:  # A ControlNet's.
        down = [ours + theirs for ours, theirs in zip(down, options[_DOWN], strict=True)]
        middle = middle + options[_MIDDLE]
    others = {key: value for key, value in attention.items() if key != _KEY}
    return arguments, options | {"cross_attention_kwargs": others, _DOWN: down, _MIDDLE: middle}
