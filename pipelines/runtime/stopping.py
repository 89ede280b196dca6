"""Stopping on a signal. The handler only sets a flag; the work stops where it can be resumed."""

import os
import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import FrameType

SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
EXIT_CODE = 75  # EX_TEMPFAIL: run the same command again.
_received: list[int] = []


class StoppedError(Exception):
    """The work is saved, and not finished."""


def requested() -> bool:
    return bool(_received)


def by_keyboard() -> bool:
    return signal.SIGINT in _received


def check() -> None:
    if requested():
        raise StoppedError


def checked[Item](items: Iterable[Item]) -> Iterator[Item]:
    """The items, with a `check` before each."""
    for item in items:
        check()
        yield item


@contextmanager
def listening() -> Iterator[None]:
    """Note the signals that ask for a stop. A second Ctrl-C stops at once."""

    def note(number: int, _: FrameType | None) -> None:
        if number == signal.SIGINT and by_keyboard():
            raise KeyboardInterrupt
        _received.append(number)

    earlier = {number: signal.signal(number, note) for number in SIGNALS}
    try:
        yield
    finally:
        _received.clear()
        for number, handler in earlier.items():
            signal.signal(number, handler)


def shield_worker(_: int) -> None:
    """Let a loader's worker obey its parent's SIGTERM alone.

    SLURM signals every process of a job, and a worker's death would fail the rank before it saves.
    """
    parent = os.getppid()
    signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)

    def wait_for_parent() -> None:
        while signal.sigwaitinfo(SIGNALS).si_pid != parent:
            continue
        os._exit(0)

    threading.Thread(target=wait_for_parent, daemon=True).start()
