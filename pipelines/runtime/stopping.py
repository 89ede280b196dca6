"""Stopping on a signal. The handler only sets a flag; the work stops where it can be resumed."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from types import FrameType
from typing import Any, TextIO

SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP)
EXIT_CODE = 75  # EX_TEMPFAIL: run the same command again.
_received: list[int] = []


class StoppedError(Exception):
    """The work is saved, and not finished."""


def requested() -> bool:
    return bool(_received)


def by_user() -> bool:
    """Whether the stop came from a terminal, and not from the scheduler."""
    return signal.SIGINT in _received or signal.SIGHUP in _received


def check() -> None:
    if requested():
        raise StoppedError


def checked[Item](items: Iterable[Item]) -> Iterator[Item]:
    """The items, with a `check` before each."""
    for item in items:
        check()
        yield item


class _Forgiving:
    """A stream whose reader may go away, as a closed pipe or terminal does, without ending work."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._attempt(lambda: self._stream.write(text))
        return len(text)

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def _attempt(self, action: Callable[[], object]) -> None:
        try:
            action()
        except OSError:
            with Path(os.devnull).open("w") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())


@contextmanager
def listening() -> Iterator[None]:
    """Note the signals that ask for a stop. A second Ctrl-C stops at once."""

    def note(number: int, _: FrameType | None) -> None:
        if number == signal.SIGINT and number in _received:
            raise KeyboardInterrupt
        _received.append(number)

    # Only the main thread may set a handler. Under nohup, a hang-up is meant to be ignored.
    heard = list(SIGNALS) if threading.current_thread() is threading.main_thread() else []
    heard = [n for n in heard if n != signal.SIGHUP or signal.getsignal(n) != signal.SIG_IGN]
    earlier = {number: signal.signal(number, note) for number in heard}
    try:
        with redirect_stdout(_Forgiving(sys.stdout)), redirect_stderr(_Forgiving(sys.stderr)):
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
