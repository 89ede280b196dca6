"""The memory of training, from the method's own step on fake tensors, and the batch that fits.

Fake tensors have shapes and no values, and take the same fused attention as a GPU.
"""

import functools
import weakref
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from scadapter.configs.errors import UserError
from scadapter.configs.recipe import Recipe
from scadapter.configs.registry import find_method
from scadapter.data.datasets.triplets import LatentShape
from scadapter.models.diffusion.backbone import CPU, ControlInput
from scadapter.models.diffusion.precision import choose_precision
from scadapter.models.diffusion.sampling import sampling_batch
from scadapter.models.diffusion.weightless import build_vae
from scadapter.models.scadapter.loading import build_vision_tower
from scadapter.pipelines.runtime.context import Context
from scadapter.pipelines.runtime.distributed import DistributedContext
from scadapter.pipelines.training.batch_plan import split_batch
from scadapter.pipelines.training.module import MethodModule

# Of a card, tensors may take this share, less some bytes. The rest is for CUDA's context,
# workspaces and fragmentation, which fake tensors do not have.
_USABLE_SHARE, _CONTEXT_BYTES = 0.85, 1e9


class MemoryPeaks(NamedTuple):
    """Bytes on one device."""

    training: int
    validation: int  # Its sample grid, which needs more than its losses.


class _StorageCounter(TorchDispatchMode):
    """Counts the bytes of every tensor from the operation that makes it until it is freed."""

    def __init__(self) -> None:
        super().__init__()
        self.live = self.peak = 0
        self._seen: set[int] = set()

    def __torch_dispatch__(self, operation: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        results = operation(*args, **kwargs or {})
        for storage in (
            one.untyped_storage() for one in tree_leaves(results) if torch.is_tensor(one)
        ):
            if id(storage) not in self._seen:
                self._seen.add(id(storage))
                self.live += storage.nbytes()
                weakref.finalize(storage, self._free, id(storage), storage.nbytes())
        self.peak = max(self.peak, self.live)
        return results

    def _free(self, key: int, size: int) -> None:
        self._seen.discard(key)
        self.live -= size

    def take_peak(self) -> int:
        peak, self.peak = self.peak, self.live
        return peak


def _unchanged(network: torch.nn.Module, *_: Any, **__: Any) -> torch.nn.Module:
    return network


def with_trainer(recipe: Recipe, **settings: Any) -> Recipe:
    return recipe.model_copy(update={"trainer": recipe.trainer.model_copy(update=settings)})


def estimate_memory(recipe: Recipe) -> MemoryPeaks | None:
    """For the recipe's `trainer` as it is. None if its method has no rehearsal."""
    rehearsal, dist = find_method(recipe.method).rehearsal, DistributedContext()
    if not rehearsal:
        return None
    dist.device, recipe = CPU, with_trainer(recipe, compile=False)
    context = Context(recipe, Path(), "adapter", dist, has_weights=False)
    with (
        torch.random.fork_rng(devices=[]),
        FakeTensorMode(allow_non_fake_inputs=True),
        _StorageCounter() as counter,
        # Fake parameters cannot be moved or cast, and they are built as they should be.
        patch.multiple(torch.nn.Module, to=_unchanged, float=_unchanged, half=_unchanged),
    ):
        module = rehearsal(context)
        # AdamW's moments, the average, and the gradients of an earlier pass.
        copies = 2 + bool(recipe.adapter.ema_decay)
        held: list[Any] = [torch.empty_like(weight) for weight in [*module.parameters()] * copies]
        for weight in module.parameters():
            weight.grad = torch.empty_like(weight)
        if recipe.data == "triplets" and recipe.adapter.features == "live":
            held += build_vae(recipe.models), build_vision_tower(recipe.models.location("clip"))
        counter.take_peak()
        module.training_step(module.load_blank(recipe.trainer.batch_size))["loss"].backward()
        training = counter.take_peak()
        module.zero_grad()
        counter.take_peak()
        _sampling_step(module)
        return MemoryPeaks(training, counter.take_peak())


@torch.no_grad()
def _sampling_step(module: MethodModule) -> None:
    recipe, backbone = module.context.recipe, module.backbone
    count = min(
        recipe.adapter.sample_images, sampling_batch(recipe.trainer.batch_size, recipe.resolution)
    )
    if not count:
        return
    sampling, side = recipe.sampling, recipe.resolution
    size = count * (1 + (sampling.guidance > 1))
    draws = LatentShape(*backbone.latent_shape).blank(size, side)
    text, control = backbone.encode_tokens(backbone.blank_tokens(size)), None
    if sampling.control != "none":
        control = ControlInput(sampling.control, torch.zeros(size, 3, side, side), 1.0)
    latents = backbone.predict(draws["noise"], draws["time"], text, draws["frame"], None, control)
    backbone.decode(latents[:count])


def capacity_of(recipe: Recipe, device: torch.device) -> float:
    """The bytes that a device has, or 0 for a CPU."""
    if recipe.trainer.memory_gb or device.type != "cuda":
        return (recipe.trainer.memory_gb or 0) * 1e9
    return torch.cuda.get_device_properties(device).total_memory


def capacity_for(peak: float) -> float:
    """The smallest card on which tensors may take `peak` bytes."""
    return (peak + _CONTEXT_BYTES) / _USABLE_SHARE


def fit_to_device(recipe: Recipe, dist: DistributedContext) -> Recipe:
    """`fit_to_memory`, for the smallest card of all ranks. Every rank must call this."""
    capacity = capacity_of(recipe, dist.device)
    recipe = with_trainer(recipe, precision=choose_precision(recipe.trainer.precision, dist.device))
    return fit_to_memory(recipe, dist.world_size, min(dist.gather(capacity, patient=True)))


def fit_to_memory(recipe: Recipe, processes: int, capacity: float) -> Recipe:
    """The recipe with the batch and the checkpointing for `capacity` bytes, or for any, if 0.

    Checkpointing costs half as much again, so it is on only if not even two samples fit without.
    """
    largest, asked = split_batch(recipe, processes).size, recipe.trainer.gradient_checkpointing
    if not capacity or not find_method(recipe.method).rehearsal:
        return with_trainer(recipe, batch_size=largest, gradient_checkpointing=bool(asked))
    share = recipe.adapter.global_batch_size // processes

    def candidate(size: int, checkpoints: bool) -> Recipe:
        return with_trainer(recipe, batch_size=size, gradient_checkpointing=checkpoints)

    @functools.cache
    def needed(size: int, checkpoints: bool) -> float:
        return capacity_for(max(estimate_memory(candidate(size, checkpoints)) or [0]))

    for checkpoints in (False, True) if asked is None else (asked,):
        least = min(2, largest) if asked is None and not checkpoints else 1
        sizes = [size for size in range(largest, least - 1, -1) if share % size == 0]
        for size in sizes:
            if needed(size, checkpoints) <= capacity:
                return candidate(size, checkpoints)
            if needed(sizes[-1], checkpoints) > capacity:
                break
    cures = ["lower resolution"]
    cures += ["leave trainer.gradient_checkpointing out"] * (asked is False)
    cures += ["set trainer.precision=bf16"] * (recipe.trainer.precision == "fp32")
    raise UserError(
        f"Even one sample at a time needs a device of {needed(1, checkpoints) / 1e9:.1f} GB, and "
        f"this has {capacity / 1e9:.1f}. Use a larger one, or {', or '.join(cures)}. To try all "
        "the same, raise trainer.memory_gb."
    )
