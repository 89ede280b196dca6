"""Files that appear whole or not at all."""

import csv
import io
import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from scadapter.configs.errors import UserError

PARTIAL = ".partial-"


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a hidden path, to be written as a file or a folder, and rename it to `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{PARTIAL}{uuid.uuid4().hex}{path.suffix}")
    try:
        yield partial
        # Without this, a node that loses power can leave the new name on an empty file.
        for file in partial.rglob("*") if partial.is_dir() else [partial]:
            descriptor = os.open(file, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
        partial.replace(path)
    finally:
        remove(partial)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def remove_partials(folder: Path) -> None:
    """Delete what killed writers left below `folder`. No other writer may be at work there."""
    for path in list(folder.rglob(f"{PARTIAL}*")):
        remove(path)


def write_bytes(path: Path, content: bytes) -> None:
    with atomic(path) as partial:
        partial.write_bytes(content)


def write_json(path: Path, value: Any, indent: int | None = 2) -> None:
    write_bytes(path, json.dumps(value, indent=indent).encode() + b"\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError, RecursionError:
        raise UserError(f"{path} is damaged. Delete it and run again.") from None


def check_version(document: dict[str, Any], newest: int, path: Path) -> None:
    if document.get("version") not in range(1, newest + 1):
        raise UserError(
            f"{path} has format version {document.get('version')}, and this scadapter reads up to "
            f"version {newest}. Upgrade scadapter."
        )


def write_csv(path: Path, rows: Iterable[Sequence[Any]]) -> None:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def inert(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r")) else cell

    text = io.StringIO()
    csv.writer(text).writerows(map(inert, row) for row in rows)
    write_bytes(path, text.getvalue().encode(errors="replace"))
