"""torch's file format from before 1.6, in which many published weights are saved.

torch itself reads such a file only by running its pickle. This reader runs none of it. The file is
five pickles (a magic number, a version, the machine's description, the saved object, and the keys
of its storages), and then each storage as an element count and raw bytes.
"""

import pickle
from collections import OrderedDict
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

_MAGIC = 0x1950A86A20F9469CFC6C
_DTYPES = {
    "FloatStorage": torch.float32,
    "DoubleStorage": torch.float64,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}


def load_old_format(path: Path) -> Any:
    """The saved object, on the CPU. It may hold only tensors and plain containers."""
    storages: dict[str, Tensor] = {}
    with path.open("rb") as file:

        def next_pickle() -> Any:
            return _TensorUnpickler(file, storages, path.stat().st_size).load()

        if next_pickle() != _MAGIC:
            raise pickle.UnpicklingError("not a file of torch's")
        _, _, saved, keys = (next_pickle() for _ in range(4))
        if sorted(keys) != sorted(storages):
            raise pickle.UnpicklingError("a tensor has no data")
        for key in keys:
            count, raw = int.from_bytes(file.read(8), "little"), storages[key].view(torch.uint8)
            if count != len(storages[key]) or file.readinto(raw.numpy().data) != len(raw):
                raise pickle.UnpicklingError("a tensor is cut short")
    return saved


class _TensorUnpickler(pickle.Unpickler):
    """Builds tensors as views of empty `storages`, which together may take `room` bytes."""

    def __init__(self, file: BinaryIO, storages: dict[str, Tensor], room: int) -> None:
        super().__init__(file, encoding="utf-8")  # Python 2 wrote many of these files.
        self.storages, self.room = storages, room

    def find_class(self, module: str, name: str) -> Any:
        """The only names that the pickle can reach. Nothing is imported for it."""
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return lambda data, offset, size, stride, *_: data.as_strided(size, stride, offset)
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
            case "torch" | "torch.cuda", _ if name in _DTYPES:
                return _DTYPES[name]
        raise pickle.UnpicklingError(f"{module}.{name} is not part of a tensor")

    def persistent_load(self, reference: Any) -> Tensor:
        kind, dtype, key, _device, count, view = reference
        if kind != "storage" or view is not None:
            raise pickle.UnpicklingError("not a whole storage")
        if key not in self.storages:
            self.room -= count * dtype.itemsize
            if self.room < 0:
                raise pickle.UnpicklingError("the tensors are larger than the file")
            self.storages[key] = torch.empty(count, dtype=dtype)
        return self.storages[key]
