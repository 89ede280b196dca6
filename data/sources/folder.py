"""A folder or zip of images, with captions beside them or in a table, or without any."""

import contextlib
import functools
import io
import json
import logging
import os
import posixpath
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

lazy import pyarrow as pa
lazy import pyarrow.parquet as pq

from scadapter.configs.errors import UserError
from scadapter.data.imaging.images import BadSampleError, is_image_name, walk_files
from scadapter.data.sources.entries import (
    CREDITS,
    Entry,
    first_caption,
    key_number,
    key_text,
    under_our_names,
)
from scadapter.data.sources.file_tree import FileTree
from scadapter.data.sources.side_files import (
    CAPTION,
    CAPTION_SUFFIXES,
    IMAGE,
    TABLE,
    classify,
    stem_of,
)
from scadapter.data.sources.text_tables import TableRow, read_rows

log = logging.getLogger(__name__)
_TEXT_TABLES = ("metadata.csv", "metadata.jsonl")


def list_folder(folder: Path, roles: dict[str, str] | None = None) -> Iterator[TableRow]:
    """A row for each image, with its name below `folder`, its caption and its credits.

    `roles` is filled with what became of each file.
    """
    tree, roles = FileTree(folder), {} if roles is None else roles
    roles |= classify(tree.names())
    images = {_comparable(name): name for name in roles if is_image_name(name)}
    described: dict[str, TableRow] = {}
    beside = defaultdict(list)
    for name, role in list(roles.items()):
        if role == TABLE:
            described |= _read_metadata(tree, name, images, roles)
        elif role == CAPTION:
            beside[stem_of(name)].append(name)
    for name in [name for name, role in roles.items() if role == IMAGE]:
        row, files = described.get(_comparable(name), {}), beside[stem_of(name)] + beside[name]
        for file in sorted(
            files, key=lambda one: CAPTION_SUFFIXES.index(one[len(stem_of(one)) :].lower())
        ):
            if row.get("caption"):
                roles[file] = "left: its image has a caption already"
            elif not (row := row | _read_caption(tree, file)).get("caption"):
                roles[file] = "left: it holds no caption"
        yield row | {"key": key_number(name), "name": name}


def source_files(folder: Path) -> list[str]:
    """A folder's images, their .txt captions, and the tables in CSV or JSON Lines."""
    names = list(walk_files(folder))
    images = set(filter(is_image_name, names))
    captioned = images | set(map(stem_of, images))
    return [
        name
        for name in names
        if name in images
        or (name.lower().endswith(".txt") and name[:-4] in captioned)
        or posixpath.basename(name).lower() in _TEXT_TABLES
    ]


def other_caption_files(folder: Path) -> list[str]:
    """The rest of what `list_folder` reads."""
    roles, known = classify(walk_files(folder)), set(source_files(folder))
    return [name for name, role in roles.items() if role in (CAPTION, TABLE) and name not in known]


def folder_entries(folder: Path, rows: Iterable[dict[str, Any]]) -> Iterator[Entry]:
    tree = FileTree(folder)
    for row in rows:
        name = os.fsdecode(row["name"])
        yield Entry(key_text(row["key"]), name, row, functools.partial(tree.read, name))


def _read(tree: FileTree, name: str) -> bytes:
    try:
        return tree.read(name)
    except BadSampleError as error:
        raise UserError(f"Cannot read {tree.path / name}: {error}.") from None


def _read_text(tree: FileTree, name: str) -> str:
    try:
        return _read(tree, name).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{tree.path / name} is not UTF-8 text. Save it as UTF-8.") from None


def _read_json(tree: FileTree, name: str) -> Any:
    """None if it is not JSON. Many tools leave such files, and files.csv says what gave nothing."""
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(_read(tree, name))
    return None


def _read_caption(tree: FileTree, name: str) -> TableRow:
    if not name.lower().endswith(".json"):
        return {"caption": _read_text(tree, name).replace("\r\n", "\n")}
    document = _read_json(tree, name)
    row = under_our_names(document) if isinstance(document, dict) else {}
    return _fields(row) if _has_text(row) else {}


def _has_text(row: TableRow) -> bool:
    """ComfyUI's `prompt`, for one, is a graph."""
    return "caption" in row and isinstance(first_caption(row["caption"]), str)


def _fields(row: TableRow) -> TableRow:
    return {column: row[column] for column in ("caption", *CREDITS) if column in row}


def _comparable(name: str) -> str:
    """Windows writes backslashes, and macOS decomposes accents."""
    return unicodedata.normalize("NFC", posixpath.normpath(name.replace("\\", "/")))


def _finder(folder: str, images: Iterable[str]) -> Callable[[str], str]:
    """From a path on another disk to the one image in `folder` whose path ends most like it."""
    ends = defaultdict(set)
    for name in (
        one.removeprefix(f"{folder}/")
        for one in images
        if not folder or one.startswith(f"{folder}/")
    ):
        for parts in (name.split("/"), stem_of(name).split("/")):
            for start in range(len(parts)):
                ends[tuple(parts[start:])].add(name)

    def find(path: str) -> str:
        parts = _comparable(path).split("/")
        matches = next(filter(None, (ends.get(tuple(parts[n:])) for n in range(len(parts)))), set())
        return min(matches) if len(matches) == 1 else path

    return find


def _table_rows(tree: FileTree, table: str, images: dict[str, str]) -> list[TableRow]:
    location = str(tree.path / table)
    if table.lower().endswith(_TEXT_TABLES):
        return list(read_rows(io.BytesIO(_read(tree, table)), location, "file_name"))
    if table.lower().endswith(".parquet"):
        try:
            rows = pq.read_table(io.BytesIO(_read(tree, table))).to_pylist()
        except pa.ArrowException, OSError:
            raise UserError(f"{location} is not a whole Parquet file. Fetch it again.") from None
    elif isinstance(rows := _read_json(tree, table), dict):  # kohya's: by an image's stem or path.
        find = _finder(posixpath.dirname(table), images)
        rows = [
            {"file_name": find(key)} | row for key, row in rows.items() if isinstance(row, dict)
        ]
    rows = (
        [under_our_names(row) for row in rows if isinstance(row, dict)]
        if isinstance(rows, list)
        else []
    )
    return [row for row in rows if "file_name" in row and _has_text(row)]


def _read_metadata(
    tree: FileTree, table: str, images: dict[str, str], roles: dict[str, str]
) -> dict[str, TableRow]:
    """The fields of each image that the table names. It corrects the `roles` by what it finds."""
    described: dict[str, TableRow] = {}
    folder, mentioned = tree.path, dict[str, str]()

    def within(name: object) -> str:
        return _comparable(posixpath.join(posixpath.dirname(table), str(name or "")))

    for row in _table_rows(tree, table, images):
        name, fields = within(row.get("file_name")), _fields(row)
        if described.setdefault(name, fields) != fields:
            raise UserError(
                f"{folder / table} describes {name:.200} twice, differently. Keep one row."
            )
        others = (one for key, one in row.items() if key not in ("file_name", *fields))
        mentioned |= {
            within(one): name for one in others if isinstance(one, str) and is_image_name(one)
        }
    for side in (mentioned.keys() & images.keys()) - described.keys():
        roles[images[side]] = f"left: a side file of {mentioned[side]}"
    if not described:
        roles[table] = "left: it gives no image a caption"
    if described and not any(described.values()):
        raise UserError(f"{folder / table} has no column named caption or text. Add one.")
    strays = sorted(described.keys() - images.keys())
    if strays and len(strays) == len(described):
        raise UserError(
            f"No row of {folder / table} names an image that is there (such as {strays[0]:.200}). "
            "file_name is the path from the table's own folder, with its suffix."
        )
    if strays:
        log.warning("%d rows of %s name no image, such as %s.", len(strays), table, strays[0])
    return described
