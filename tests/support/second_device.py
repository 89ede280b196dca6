"""A second device for machines without a GPU. It computes on the CPU, under CUDA's rules.

As a program, it takes a JSON list of command lines, and runs `scadapter` on each. A backend is
registered for good, so it needs a process of its own.
"""

import contextlib
import json
import sys
from unittest.mock import patch

import lightning
import torch
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from scadapter.cli import main
from scadapter.pipelines.runtime.distributed import DistributedContext

NAME = "mockgpu"
aten = torch.ops.aten
TRANSFERS = (aten.copy_, aten._to_copy, aten._has_compatible_shallow_copy_type)
INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)


class DeviceTensor(torch.Tensor):
    """It claims to be on the device, and keeps its `values` in an ordinary tensor."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = values.size(), values.stride(), values.storage_offset()
        tensor = cls._make_wrapper_subclass(cls, *layout, dtype=values.dtype, device=f"{NAME}:0")
        tensor.values_on_cpu = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return DeviceRules.apply(operation, args, kwargs or {})

    def __repr__(self):
        return f"{NAME}:{self.values_on_cpu!r}"

    def __deepcopy__(self, memo):
        twin = self.detach().clone().requires_grad_(self.requires_grad)
        twin._is_param = isinstance(self, torch.nn.Parameter)
        return twin

    def tolist(self):
        return self.values_on_cpu.tolist()

    def _assign(self, other):
        torch.Tensor.data.__set__(self, other)
        self.values_on_cpu = other.values_on_cpu

    data = property(torch.Tensor.detach, _assign)


class DeviceRules(TorchDispatchMode):
    """As a mode it also sees the operations that only name the device, such as `torch.zeros`."""

    operations = 0  # On the device.

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return self.apply(operation, args, kwargs or {})

    @classmethod
    def apply(cls, operation, args, kwargs):
        tensors = list(filter(torch.is_tensor, pytree.tree_leaves([args, kwargs])))
        placed = any(isinstance(one, DeviceTensor) for one in tensors)
        named = kwargs.get("device")
        lands = torch.device(named).type == NAME if named else placed
        if not placed and not lands:
            return operation(*args, **kwargs)
        cls.operations += 1
        if placed:
            check_mixing(operation, args, tensors)
        if lands and kwargs.get("generator"):
            raise RuntimeError(f"{operation} has a generator of the CPU")
        plain = pytree.tree_map_only(DeviceTensor, lambda one: one.values_on_cpu, (args, kwargs))
        results = operation(*plain[0], **plain[1] | ({"device": "cpu"} if named else {}))
        given = {id(getattr(one, "values_on_cpu", one)): one for one in tensors}

        def place(result):
            if operation._schema.is_mutable and id(result) in given:
                return given[id(result)]
            return DeviceTensor(result) if lands else result

        return pytree.tree_map_only(torch.Tensor, place, results)


def check_mixing(operation, args, tensors):
    """Beside its own tensors, CUDA takes from the CPU only scalars to read, and indices."""
    kind = operation.overloadpacket
    if kind in TRANSFERS:
        return
    if kind in INDEXING and isinstance(args[0], DeviceTensor):
        tensors = list(filter(torch.is_tensor, args[2:]))
    for one in tensors:
        is_written = operation._schema.is_mutable and one is args[0]
        if not isinstance(one, DeviceTensor) and (one.ndim or is_written):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {operation}")


class AnyDevice(CPUAccelerator):
    def setup_device(self, device):
        """Lightning's own would insist on the CPU."""


@contextlib.contextmanager
def in_use():
    _setup_privateuseone_for_python_backend(NAME)
    backend, device = getattr(torch, NAME), torch.device(NAME, 0)
    backend.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
    backend.empty_cache = lambda: None
    no_autocast = torch.library.Library("_", "IMPL")
    no_autocast.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    torch.__future__.set_swap_module_params_on_conversion(True)
    torch._C._set_only_lift_cpu_tensors(True)  # So that `torch.tensor(device=...)` is seen too.
    start = lightning.Trainer.__init__

    def start_on_device(trainer, **options):
        start(
            trainer,
            **options | {"accelerator": AnyDevice(), "strategy": SingleDeviceStrategy(device)},
        )

    with (
        patch.object(DistributedContext, "device", device),
        patch.object(lightning.Trainer, "__init__", start_on_device),
        torch.autograd.set_multithreading_enabled(False),
        DeviceRules(),
    ):
        yield


def run_commands(commands):
    with in_use():
        for command in commands:
            before, code = DeviceRules.operations, main(command)
            print(f"{command[0]}: exit {code}, {DeviceRules.operations - before} operations")


if __name__ == "__main__":
    run_commands(json.loads(sys.argv[1]))
