"""Work that diffusers' sampling loop would repeat for nothing. The picture stays the same."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only


def is_compiled(network: nn.Module) -> bool:
    """Whether any part of `network` is compiled, by `torch.compile` or by its own `compile`."""
    return any(m._compiled_call_impl or hasattr(m, "_orig_mod") for m in network.modules())


@contextlib.contextmanager
def cached_controlnet(controlnet: nn.Module, same_halves: bool) -> Iterator[None]:
    """Embed the control image and project the prompt once, and not at every step.

    `same_halves` says that both halves of a guided batch have the same prompt. The ControlNet sees
    no image prompt, so it then runs on one half.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(_wrapped(controlnet.get_submodule("controlnet_cond_embedding"), _once))
        stack.enter_context(_cached_text_projections(controlnet))
        if same_halves:
            stack.enter_context(_wrapped(controlnet, _on_one_half))
        yield


@contextlib.contextmanager
def cached_unet(unet: nn.Module, same_halves: bool) -> Iterator[None]:
    """Project the prompt's keys and values once, and not at every step.

    `same_halves` says that both halves of a guided batch are alike until a prompt is attended to.
    The costly layers before that then run on one half.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(_cached_text_projections(unet))
        for module in _before_any_prompt(unet) if same_halves else ():
            stack.enter_context(_wrapped(module, _on_one_half))
        yield


def _before_any_prompt(unet: Any) -> Iterator[nn.Module]:
    for block in unet.down_blocks:
        if getattr(block, "has_cross_attention", False):
            yield from (block.resnets[0], block.attentions[0].transformer_blocks[0].attn1)
            return
        yield from block.resnets


@contextlib.contextmanager
def _cached_text_projections(network: nn.Module) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name, module in network.named_modules():
            if name.endswith(("attn2.to_k", "attn2.to_v")):
                stack.enter_context(_wrapped(module, _once))
        yield


@contextlib.contextmanager
def _wrapped(module: nn.Module, wrap: Callable[[Callable[..., Any]], Any]) -> Iterator[None]:
    """accelerate's offloading has a `forward` of its own on the instance, which must come back."""
    earlier = vars(module).get("forward")
    module.forward = wrap(module.forward)
    try:
        yield
    finally:
        del module.forward
        if earlier:
            module.forward = earlier


def _once(forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    results: list[Tensor] = []

    def remembered(*arguments: Any) -> Tensor:
        if not results:
            results.append(forward(*arguments))
        return results[0]

    return remembered


def _on_one_half(forward: Callable[..., Any]) -> Callable[..., Any]:
    def half(tensor: Tensor) -> Tensor:
        return tensor[: len(tensor) // 2] if tensor.ndim else tensor

    def halved(*arguments: Any, **options: Any) -> Any:
        options.pop("image_prompt", None)  # Of no use before the first cross-attention.
        arguments, options = tree_map_only(Tensor, half, (arguments, options))
        return tree_map_only(
            Tensor, lambda one: torch.cat([one, one]), forward(*arguments, **options)
        )

    return halved
