"""Locks that the kernel holds for a process, so a dead writer blocks nobody."""

import errno
import fcntl
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from scadapter.configs.errors import UserError


class BusyError(UserError):
    """Another process is writing the run."""


@contextmanager
def lock(run: Path, name: str, *, shared: bool = False, wait: bool = False) -> Iterator[None]:
    """A POSIX lock: it works across NFS and Lustre, and forked workers do not inherit it."""
    (run / ".locks").mkdir(parents=True, exist_ok=True)
    with (run / ".locks" / name).open("a+") as file:
        mode = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
        try:
            fcntl.lockf(file, mode if wait else mode | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise BusyError(
                    f"Another process is writing {run}. Wait for it, stop it, or change --out."
                ) from None
            raise UserError(
                f"The file system of {run} does not support locks ({error.strerror}). "
                "Give an --out on one that does."
            ) from None
        yield


def is_busy(run: Path) -> bool:
    """Asks without taking the lock, which could turn a starting job away."""
    query = struct.pack("hhqqi", fcntl.F_WRLCK, 0, 0, 0, 0)
    try:
        with (run / ".locks" / "run").open("rb") as file:
            holder = fcntl.fcntl(file, fcntl.F_GETLK, query)
    except FileNotFoundError:
        return False
    return struct.unpack_from("h", holder)[0] != fcntl.F_UNLCK
