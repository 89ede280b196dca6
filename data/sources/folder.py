"""A folder of images, with `.txt` captions, `metadata.csv` or `metadata.jsonl`, or no captions."""

import functools
import logging
import os
import posixpath
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from scadapter.configs.errors import UserError
from scadapter.data.imaging.images import BadSampleError, is_image_name, walk_files
from scadapter.data.sources.entries import CREDITS, Entry, key_number, key_text
from scadapter.data.sources.text_tables import TableRow, read_rows

log = logging.getLogger(__name__)
_METADATA = ("metadata.csv", "metadata.jsonl")


def list_folder(folder: Path) -> Iterator[TableRow]:
    """A row for each image, with its name below `folder`, its caption and its credits."""
    names = list(walk_files(folder))
    images = [name for name in names if is_image_name(name)]
    texts = {name[:-4]: name for name in names if name.lower().endswith(".txt")}
    present = set(map(_comparable, images))
    described: dict[str, TableRow] = {}
    for name in names:
        if posixpath.basename(name).lower() in _METADATA:
            described |= _read_metadata(folder, name, present)
    for name in images:
        row = described.get(_comparable(name), {})
        text = texts.get(name.rpartition(".")[0]) or texts.get(name)
        if text and not row.get("caption"):
            row = row | {"caption": _read_caption(folder / text)}
        yield row | {"key": key_number(name), "name": name}


def source_files(folder: Path) -> list[str]:
    """The files that `list_folder` depends on: images, their captions, and tables."""
    names = list(walk_files(folder))
    images = set(filter(is_image_name, names))
    captioned = images | {name.rpartition(".")[0] for name in images}
    return [
        name
        for name in names
        if name in images
        or (name.lower().endswith(".txt") and name[:-4] in captioned)
        or posixpath.basename(name).lower() in _METADATA
    ]


def folder_entries(folder: Path, rows: Iterable[dict[str, Any]]) -> Iterator[Entry]:
    for row in rows:
        name = os.fsdecode(row["name"])
        yield Entry(key_text(row["key"]), name, row, functools.partial(_read_file, folder / name))


def _read_file(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise BadSampleError(str(error.strerror).lower()) from None


def _read_caption(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {str(error.strerror).lower()}.") from None


def _comparable(name: str) -> str:
    """Windows writes backslashes, and macOS decomposes accents."""
    return unicodedata.normalize("NFC", posixpath.normpath(name.replace("\\", "/")))


def _read_metadata(folder: Path, table: str, images: set[str]) -> dict[str, TableRow]:
    described: dict[str, TableRow] = {}
    with (folder / table).open("rb") as file:
        rows = list(read_rows(file, str(folder / table), "file_name"))
    for row in rows:
        name = _comparable(posixpath.join(posixpath.dirname(table), str(row["file_name"] or "")))
        fields = {column: row[column] for column in ("caption", *CREDITS) if column in row}
        if described.setdefault(name, fields) != fields:
            raise UserError(f"{folder / table} describes {name} twice, differently. Keep one row.")
    if described and not any(described.values()):
        raise UserError(f"{folder / table} has no column named caption or text. Add one.")
    strays = sorted(described.keys() - images)
    if strays and len(strays) == len(described):
        raise UserError(
            f"No row of {folder / table} names an image that is there (such as {strays[0]}). "
            "file_name is the path from the table's own folder, with its suffix."
        )
    if strays:
        log.warning("%d rows of %s name no image, such as %s.", len(strays), table, strays[0])
    return described
