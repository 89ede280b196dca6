"""Work that diffusers' sampling loop would repeat for nothing. The picture stays the same.

`same_prompts` says that both halves of a guided batch have the same prompt, as they do on SD1.5
when none is given. Each function returns the wrappers to put on some modules.
"""

from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any

from torch import Tensor, nn

from scadapter.models.diffusion.wrapping import Call, is_compiled, on_conditional_half

type Wrappers = Iterator[tuple[nn.Module, Callable[[Call], Call]]]


def controlnet_caches(controlnet: nn.Module, pictures: int, same_prompts: bool) -> Wrappers:
    """The control image is embedded once. The ControlNet sees no image prompt, so may run once."""
    yield controlnet.get_submodule("controlnet_cond_embedding"), _once
    yield from _text_projections(controlnet)
    if same_prompts:
        yield controlnet, partial(on_conditional_half, pictures=pictures)


def unet_caches(
    unet: Any, pictures: int, same_prompts: bool, adapted: Collection[str] | None
) -> Wrappers:
    """The prompt is projected once, and all before the halves first differ runs on one of them.

    `adapted` names the layers that an image prompt changes. None stands for any.
    """
    if is_compiled(unet):
        return
    halved = partial(on_conditional_half, pictures=pictures)
    # SDXL's prompt also enters with the timestep, before any attention.
    is_alike = same_prompts or not unet.config.addition_embed_type
    for name, block in unet_blocks(unet).items():
        attends = getattr(block, "has_cross_attention", False)
        is_adapted = adapted is None or any(layer.startswith(f"{name}.") for layer in adapted)
        differs = attends and (is_adapted or not same_prompts)
        if not is_compiled(block):
            yield from _text_projections(block)
            if is_alike and differs:
                yield block.resnets[0], halved
                yield block.attentions[0].transformer_blocks[0].attn1, halved
        is_alike = is_alike and not differs
        if is_alike:
            yield block, halved


def adapted_layers(conditioning: dict[str, Any] | None) -> Collection[str] | None:
    """The layers that `cross_attention_kwargs` change, if each of its values lists its `layers`."""
    values = (conditioning or {}).values()
    return (
        {*one.layers for one in values} if all(hasattr(one, "layers") for one in values) else None
    )


def unet_blocks(unet: Any) -> dict[str, Any]:
    """By name, in the order in which they run."""
    down = {f"down_blocks.{number}": block for number, block in enumerate(unet.down_blocks)}
    up = {f"up_blocks.{number}": block for number, block in enumerate(unet.up_blocks)}
    return down | {"mid_block": unet.mid_block} | up


def _text_projections(network: nn.Module) -> Wrappers:
    for name, module in network.named_modules():
        if name.endswith(("attn2.to_k", "attn2.to_v")):
            yield module, _once


def _once(call: Call) -> Call:
    results: list[Tensor] = []

    def remembered(inputs: Tensor) -> Tensor:
        if not results:
            results.append(call(inputs))
        return results[0]

    return remembered
