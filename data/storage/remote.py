"""Shards on remote storage, read through a bounded cache that a node's processes share."""

import fcntl
import hashlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from scadapter.configs.errors import UserError
from scadapter.configs.operations import StorageConfig
from scadapter.configs.sources import DownloadConfig
from scadapter.data.storage.files import atomic, remove_partials
from scadapter.data.storage.urls import open_filesystem, retrying

_TRANSFER = DownloadConfig(timeout=120, retries=5)


class Remote:
    def __init__(self, storage: StorageConfig) -> None:
        self.capacity = int(storage.cache_gigabytes * 1e9)
        parent = Path(storage.cache or tempfile.gettempdir())
        # A folder of our own, since files are deleted from it.
        self.cache = parent / f"scadapter-shards-{os.getuid()}"

    def open(self, url: str, size: int, sha256: str) -> BinaryIO:
        """The cached copy, fetched if need be. It stays readable if it is evicted meanwhile."""
        path = self.cache / f"{sha256}.tar"
        try:
            os.utime(path)
            return path.open("rb")
        except FileNotFoundError:
            self.cache.mkdir(mode=0o700, parents=True, exist_ok=True)
        # One download at a time: no shard is fetched twice, and the bound holds.
        with (self.cache / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not path.exists():
                self._make_room(size)
                download(url, sha256, path)
            return path.open("rb")

    def check_room(self, size: int) -> None:
        if size > self.capacity:
            raise UserError(
                f"The shards that are read together take {size / 1e9:.2g} GB, which do not fit the "
                "cache. Raise storage.cache_gigabytes."
            )

    def _make_room(self, size: int) -> None:
        self.check_room(size)
        remove_partials(self.cache)
        files = sorted(self.cache.glob("*.tar"), key=lambda file: -file.stat().st_mtime_ns)
        for file in files:
            size += file.stat().st_size
            if size > self.capacity:
                file.unlink()


def download(
    url: str, sha256: str | None, path: Path, settings: DownloadConfig = _TRANSFER
) -> None:
    def attempt() -> Iterator[Path]:
        with atomic(path) as partial:
            filesystem, location = open_filesystem(url, settings)
            filesystem.get_file(location, str(partial))
            if sha256 and file_sha256(partial) != sha256:
                raise OSError("it is cut or damaged (its checksum is wrong)")
        yield path

    next(retrying(url, attempt, settings))


def upload(file: Path, url: str) -> None:
    filesystem, location = open_filesystem(url, _TRANSFER)
    try:
        filesystem.makedirs(location.rpartition("/")[0], exist_ok=True)
        filesystem.put_file(str(file), location)
        if filesystem.size(location) != file.stat().st_size:  # The local copy is about to go.
            raise OSError("it did not arrive whole")
    except Exception as error:  # Each of fsspec's file systems has errors of its own.
        raise UserError(
            f"Cannot write {url}: {error}. Check storage.url, or set storage.upload=false if it "
            "is read-only."
        ) from None


def delete(url: str) -> None:
    filesystem, location = open_filesystem(url, _TRANSFER)
    filesystem.rm_file(location)


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
