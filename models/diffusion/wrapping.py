"""Changing, for a while, what a call to one of diffusers' modules does."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

type Call = Callable[..., Any]
_CALL = "_compiled_call_impl"  # If a module has one, torch calls it in the place of the module.


def is_compiled(module: nn.Module) -> bool:
    """Whether `module` is compiled as a whole. Wrapping a part of it would compile it again."""
    return bool(getattr(module, _CALL)) or hasattr(module, "_orig_mod")


@contextlib.contextmanager
def wrapped(module: nn.Module, wrap: Callable[[Call], Call]) -> Iterator[None]:
    """Wrap the whole call: outside of the module's hooks, its offloading and its compiled code."""
    earlier = vars(module).get(_CALL)
    vars(module)[_CALL] = wrap(earlier or module._call_impl)
    try:
        yield
    finally:
        del vars(module)[_CALL]
        if earlier:
            vars(module)[_CALL] = earlier


def batch_size(*inputs: Any) -> int:
    return next(len(one) for one in tree_leaves(inputs) if isinstance(one, Tensor) and one.ndim)


def on_conditional_half(call: Call, pictures: int) -> Call:
    """Run only the second half of a guided batch of `pictures`, and give its result for both."""

    def half(tensor: Tensor) -> Tensor:
        return tensor[len(tensor) // 2 :] if tensor.ndim else tensor

    def halved(*arguments: Any, **options: Any) -> Any:
        if batch_size(arguments, options) == pictures:
            return call(*arguments, **options)
        arguments, options = tree_map_only(Tensor, half, (arguments, options))
        return tree_map_only(Tensor, lambda one: torch.cat([one, one]), call(*arguments, **options))

    return halved
