"""What `curate.source` names, and its images shard by shard."""

import glob
import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import fsspec
import pyarrow.parquet as pq
from braceexpand import braceexpand

from scadapter.configs.errors import UserError
from scadapter.configs.locations import is_url, local_path
from scadapter.configs.schema import Curate
from scadapter.data.files import read_json, write_json
from scadapter.data.images import SUFFIXES, is_image_name, walk_files
from scadapter.data.sources.download import Downloader
from scadapter.data.sources.entries import Entry
from scadapter.data.sources.folder import folder_entries, list_folder
from scadapter.data.sources.mirror import mirror_entries
from scadapter.data.sources.plan import as_batches, write_plan
from scadapter.data.sources.table import list_table, table_entries

Kind = Literal["folder", "table", "mirror"]
MAX_FILES = 100_000  # Tables or tars that a pattern may name. PD12M's mirror has about 2,500.
_TARS, _TABLES = (".tar", ".tar.gz", ".tgz"), (".parquet", ".csv", ".tsv", ".jsonl")
_FIX = "Set curate.source to a folder of images, to tables of URLs, or to WebDataset shards."


@dataclass(frozen=True)
class Source:
    kind: Kind
    files: list[str]  # The folder, the tables or the tars.

    def peek(self, settings: Curate) -> int | None:
        """Read a little, to raise on wrong columns. Returns a folder's count of images."""
        if self.kind == "folder":
            return sum(1 for _ in list_folder(Path(self.files[0])))
        if self.kind == "table":
            next(list_table(self.files[:1], settings), None)
        else:
            next(mirror_entries(self.files[0], 0, settings.download.max_megabytes * 1e6), None)
        return None


def find_source(location: str) -> Source:
    folder = local_path(location)
    if folder and folder.is_dir():
        return _in_folder(folder)
    if not location.lower().endswith((*_TARS, *_TABLES)):
        what = "Cannot tell what is at" if is_url(location) else "There is no folder"
        raise UserError(f"{what} {location}. {_FIX}")
    files = [location] if folder and folder.is_file() else _expand(location)
    return Source("mirror" if location.lower().endswith(_TARS) else "table", files)


def _in_folder(folder: Path) -> Source:
    if any(map(is_image_name, walk_files(folder))):
        return Source("folder", [str(folder)])
    names = list(walk_files(folder))
    # img2dataset leaves a table beside each tar; the tars are what is meant.
    kinds: list[tuple[Kind, tuple[str, ...]]] = [("mirror", _TARS), ("table", (".parquet",))]
    for kind, suffixes in kinds:
        if files := [str(folder / name) for name in names if name.lower().endswith(suffixes)]:
            return Source(kind, files)
    raise UserError(f"{folder} holds no images ({' '.join(SUFFIXES)}). {_FIX}")


def _expand(pattern: str) -> list[str]:
    """Expand `{000..124}` and `*`."""
    if any(abs(int(b) - int(a)) > MAX_FILES for a, b in re.findall(r"{(\d+)\.\.(\d+)", pattern)):
        raise UserError(f"{pattern} names more than {MAX_FILES:,} files. Check its range.")
    files: list[str] = []
    try:
        for name in itertools.islice(braceexpand(pattern), MAX_FILES):
            filesystem, path = fsspec.url_to_fs(name)
            if glob.has_magic(name):
                matches = sorted(filesystem.glob(path))
                files += map(filesystem.unstrip_protocol, matches) if is_url(name) else matches
            elif (is_url(name) and files) or filesystem.exists(path):  # One request, not 2,500.
                files.append(name)
            else:
                raise FileNotFoundError(name)
    except FileNotFoundError as error:
        raise UserError(f"Cannot find {error}. Check curate.source, and the network.") from None
    except Exception as error:  # Each of fsspec's file systems has errors of its own.
        cause = str(error).strip().partition("\n")[0]
        raise UserError(f"Cannot list {pattern}: {cause}. Check curate.source.") from None
    if not files:
        raise UserError(f"No file matches {pattern}. {_FIX}")
    return files


class Plan:
    """Which images go into which shard. It is made once, and every part of the stage reads it."""

    def __init__(self, folder: Path, settings: Curate) -> None:
        self.settings = settings
        self._rows = folder / "plan.parquet"
        if not (folder / "plan.json").exists():
            write_json(folder / "plan.json", vars(self._make()))
        self.source = Source(**read_json(folder / "plan.json"))
        self._table = None if self.source.kind == "mirror" else pq.ParquetFile(self._rows)
        self.shards = self._table.num_row_groups if self._table else len(self.source.files)
        if not self.shards:
            (folder / "plan.json").unlink()
            raise UserError(
                f"No row of {settings.source} passes curate.min_side, curate.max_aspect and "
                "curate.exclude_words."
            )

    def _make(self) -> Source:
        source = find_source(self.settings.source)
        if source.kind == "folder":
            write_plan(as_batches(list_folder(Path(source.files[0]))), self.settings, self._rows)
        elif source.kind == "table":
            write_plan(list_table(source.files, self.settings), self.settings, self._rows)
        return source

    @property
    def quota(self) -> int | None:
        """The most samples in a shard. A mirror meets `limit` by reading the start of each tar."""
        limit = self.settings.limit
        return math.ceil(limit / self.shards) if limit and not self._table else None

    def entries(self, shard: int) -> Iterator[Entry]:
        download = self.settings.download
        if not self._table:
            return mirror_entries(self.source.files[shard], shard, download.max_megabytes * 1e6)
        rows = self._table.read_row_group(shard).to_pylist()
        if self.source.kind == "folder":
            return folder_entries(Path(self.source.files[0]), rows)
        return table_entries(rows, Downloader(download))
