"""What a `source` names, and its images shard by shard."""

import glob
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from braceexpand import braceexpand

from scadapter.configs.errors import UserError
from scadapter.configs.locations import is_url, local_path
from scadapter.configs.sources import CurateConfig, DownloadConfig
from scadapter.data.imaging.images import SUFFIXES, BadSampleError, is_image_name, walk_files
from scadapter.data.sources.download import Downloader
from scadapter.data.sources.folder import folder_entries, list_folder
from scadapter.data.sources.mirror import mirror_entries
from scadapter.data.sources.plan import SCHEMA
from scadapter.data.sources.table import has_images, list_table, table_entries
from scadapter.data.storage.urls import open_filesystem, retrying

SourceKind = Literal["folder", "table", "mirror"]
MAX_FILES = 100_000  # Tables or tars that a pattern may name. PD12M's mirror has about 2,500.
_TARS, TABLES = (".tar", ".tar.gz", ".tgz"), (".parquet", ".csv", ".tsv", ".jsonl")
_TRIED = 3
_FIX = "Set {}.source to a folder or zip of images, to tables, or to WebDataset shards."


@dataclass(frozen=True)
class Source:
    kind: SourceKind
    files: list[str]  # The folder, the tables or the tars.

    def try_out(self, settings: CurateConfig) -> int | None:
        """Raise unless one of the first few images can be had. Returns a folder's count."""
        count, entries = None, mirror_entries(self.files[0], 0, settings.download)
        if self.kind == "folder":
            rows = list(list_folder(Path(self.files[0])))
            count, entries = len(rows), folder_entries(Path(self.files[0]), rows)
        elif self.kind == "table":
            batch = next(
                list_table(self.files[:1], settings, Counter(), secrets=True), SCHEMA.empty_table()
            )
            hasty = settings.download.model_copy(update={"retries": 0, "timeout": 5.0})
            entries = table_entries(batch.slice(0, _TRIED).to_pylist(), Downloader(hasty))
        reason = f"{self.files[0]} has no usable row"
        for entry in itertools.islice(entries, _TRIED):
            try:
                entry.fetch()
            except BadSampleError as error:
                reason = f"{entry.name}: {error}"
            else:
                return count
        raise UserError(f"None of the source's first images can be had ({reason}).")


def find_source(settings: CurateConfig, stage: str = "curate") -> Source:
    location, folder = settings.location, local_path(settings.location)
    fix = _FIX.format(stage)
    if folder and folder.is_dir():
        return _in_folder(folder, settings.download, fix)
    if location.lower().endswith(".zip"):
        if not folder:
            raise UserError(f"A zip is read only on this machine. Download {location} first.")
        if folder.is_file():
            return Source("folder", [location])
    if not location.lower().endswith((*_TARS, *TABLES, ".arrow")):
        what = "Cannot tell what is at" if is_url(location) else "There is no folder"
        raise UserError(f"{what} {location}. {fix}")
    files = [location] if folder and folder.is_file() else _expand(location, settings.download, fix)
    return _of_files(files, settings.download)


def _of_files(files: list[str], settings: DownloadConfig) -> Source:
    """Files that hold the images are a mirror, and those that hold their URLs a table."""
    first = files[0].lower()
    is_filled = first.endswith(".parquet") and has_images(files[0], settings)
    return Source("mirror" if is_filled or first.endswith((*_TARS, ".arrow")) else "table", files)


def check_source(settings: CurateConfig, stage: str) -> None:
    """Raise unless the source is still there to be read."""
    find_source(settings, stage).try_out(settings)


def _in_folder(folder: Path, settings: DownloadConfig, fix: str) -> Source:
    """The commonest kind of file decides, so a cover picture or a backup archive does not."""
    names = list(walk_files(folder))
    images = sum(map(is_image_name, names))
    # img2dataset leaves a table beside each tar; the tars are what is meant.
    for suffixes in (_TARS, ".parquet", ".arrow"):
        files = [str(folder / name) for name in names if name.lower().endswith(suffixes)]
        files = [
            file for file in files if not Path(file).name.startswith("cache-")
        ]  # Of `datasets`.
        if len(files) >= max(1, images):
            return _of_files(files, settings)
    if not images:
        if zips := [name for name in names if name.lower().endswith(".zip")]:
            fix = f"Name {folder / zips[0]} itself, or several zips as a list."
        raise UserError(f"{folder} holds no images ({' '.join(SUFFIXES)}). {fix}")
    return Source("folder", [str(folder)])


def _expand(pattern: str, settings: DownloadConfig, fix: str) -> list[str]:
    """Expand `{000..124}` and `*`."""
    if any(abs(int(b) - int(a)) > MAX_FILES for a, b in re.findall(r"{(\d+)\.\.(\d+)", pattern)):
        raise UserError(f"{pattern} names more than {MAX_FILES:,} files. Check its range.")

    def names() -> Iterator[str]:
        if not is_url(pattern):  # The part that exists is a path, whatever characters it has.
            root = next(folder for folder in Path(pattern).parents if folder.is_dir())
            parts = braceexpand(str(Path(pattern).relative_to(root)))
            for number, name in zip(range(MAX_FILES), parts, strict=False):
                is_named = (root / name).exists() or not glob.has_magic(name)
                if is_named and not number:
                    (root / name).stat()
                yield from map(str, [root / name] if is_named else sorted(root.glob(name)))
            return
        for number, name in zip(range(MAX_FILES), braceexpand(pattern), strict=False):
            filesystem, path = open_filesystem(name, settings)
            if glob.has_magic(name):
                matches = sorted(filesystem.glob(path))
                yield from map(filesystem.unstrip_protocol, matches)
                continue
            if number == 0:  # One request finds a wrong address. Gaps are met, and listed, later.
                filesystem.info(path)
            yield name

    files = list(retrying(pattern, names, settings))
    if not files:
        raise UserError(f"No file matches {pattern}. {fix}")
    return files
