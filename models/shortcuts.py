"""Work that diffusers' sampling loop would repeat for nothing. The picture stays the same."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only


@contextlib.contextmanager
def sparing_controlnet(controlnet: nn.Module, twins: bool) -> Iterator[None]:
    """The hint is embedded once, not at every step.

    `twins` says that both halves of a guided batch have the same prompt. The ControlNet sees no
    image prompt, so it then runs on one half.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(_wrapped(controlnet.get_submodule("controlnet_cond_embedding"), _once))
        if twins:
            stack.enter_context(_wrapped(controlnet, _on_one_half))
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
        arguments, options = tree_map_only(Tensor, half, (arguments, options))
        return tree_map_only(
            Tensor, lambda one: torch.cat([one, one]), forward(*arguments, **options)
        )

    return halved
