"""Checkpoints: one safetensors file each, the same whatever the strategy or number of devices.

Tensors are named `<part>.<parameter>`, where the part is `weights`, `exp_avg`, `exp_avg_sq` or
`ema`. The header holds the format version, the counters, and a CRC-32 of all of these.
"""

import json
import logging
import zlib
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from scadapter.configs.errors import UserError
from scadapter.data.storage.files import atomic, check_version
from scadapter.pipelines.runtime.run_files import best_step, list_checkpoints

log = logging.getLogger(__name__)
VERSION = 1


class Checkpoint(NamedTuple):
    tensors: dict[str, Tensor]
    counters: dict[str, float]  # step, updates, loss_scale, clean_steps

    @property
    def step(self) -> int:
        return int(self.counters["step"])

    def part(self, name: str) -> dict[str, Tensor]:
        pairs = (key.partition(".") for key in self.tensors)
        return {rest: self.tensors[f"{part}.{rest}"] for part, _, rest in pairs if part == name}

    def crc(self) -> int:
        crc = zlib.crc32(json.dumps(self.counters, sort_keys=True).encode())
        for name in sorted(self.tensors):
            crc = zlib.crc32(self.tensors[name].numpy().data, zlib.crc32(name.encode(), crc))
        return crc


class DamagedError(UserError):
    """A checkpoint that is not as it was written."""


def save_checkpoint(folder: Path, checkpoint: Checkpoint, keep: int) -> None:
    """The `keep` latest stay, and the best."""
    header = {"version": VERSION, "counters": checkpoint.counters, "crc": checkpoint.crc()}
    with atomic(folder / "checkpoints" / f"step-{checkpoint.step:09d}.safetensors") as partial:
        save_file(checkpoint.tensors, partial, {"scadapter": json.dumps(header)})
    best = best_step(folder)
    for step, old in list(list_checkpoints(folder).items())[:-keep]:
        if step != best:
            old.unlink()


def load_checkpoint(path: Path) -> Checkpoint:
    try:
        with safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})["scadapter"])
        check_version(header, VERSION, path)
        checkpoint = Checkpoint(load_file(path), header["counters"])
        if checkpoint.crc() == header["crc"]:
            return checkpoint
    except SafetensorError, ValueError, KeyError:
        pass
    raise DamagedError(f"The checkpoint {path} is damaged.")


def newest_sound_checkpoint(folder: Path) -> Path | None:
    """Damaged ones are renamed, not deleted."""
    paths = list(list_checkpoints(folder).values())
    for number, path in reversed(list(enumerate(paths))):
        try:
            load_checkpoint(path)
        except DamagedError as error:
            if number == 0:
                raise UserError(
                    f"{error} There is none before it. Restore it, or delete it to train from "
                    "the start."
                ) from None
            log.warning("%s Going on from the one before it.", error)
            path.rename(path.with_suffix(".damaged"))
        else:
            return path
    return None
