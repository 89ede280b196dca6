"""A progress bar on the terminal, and the same figures in a file for `scadapter status`."""

import sys
import time
from pathlib import Path
from typing import NamedTuple, Self

from tqdm import tqdm

from scadapter.data.storage.files import read_json, write_json

_SAVE_EVERY = 5.0  # Seconds.


class ProgressReport(NamedTuple):
    done: int
    total: int
    unit: str
    seconds_left: float | None


class Progress:
    def __init__(
        self, folder: Path, part: tuple[int, int], total: int, done: int, unit: str, show: bool
    ) -> None:
        self._saves = show or part[1] > 1  # Ranks that work in step would all write the same.
        self._path = folder / "progress" / f"{part[0]}-of-{part[1]}.json"
        self._total, self._first, self._done, self._unit = total, done, done, unit
        self._began = self._saved = time.monotonic()
        self._bar = tqdm(
            desc=folder.name,
            total=total,
            initial=done,
            unit=f" {unit}",
            disable=not show or done == total,
            mininterval=0.2 if sys.stderr.isatty() else 30,  # A job's log stays short.
        )

    def __enter__(self) -> Self:
        self._save()
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        self._bar.close()
        if not failure:
            self._save()

    def advance(self, count: int = 1, **figures: float) -> None:
        self._done += count
        if figures:
            self._bar.set_postfix(figures, refresh=False)
        self._bar.update(count)
        if time.monotonic() - self._saved > _SAVE_EVERY:
            self._save()

    def _save(self) -> None:
        self._saved = time.monotonic()
        rate = (self._done - self._first) / max(self._saved - self._began, 1e-9)
        left = (self._total - self._done) / rate if rate else None
        if self._saves:
            write_json(
                self._path, ProgressReport(self._done, self._total, self._unit, left)._asdict()
            )


def read_progress(folder: Path) -> ProgressReport | None:
    """The sum over the parts that have started, in the stage's latest division into parts."""
    paths = sorted((folder / "progress").glob("*-of-*.json"), key=lambda p: p.stat().st_mtime)
    if not paths:
        return None
    division = paths[-1].name.partition("-")[2]
    parts = [
        ProgressReport(**read_json(path)) for path in paths if path.name.endswith(f"-{division}")
    ]
    left = max((part.seconds_left for part in parts if part.seconds_left), default=None)
    return ProgressReport(
        sum(p.done for p in parts), sum(p.total for p in parts), parts[0].unit, left
    )
