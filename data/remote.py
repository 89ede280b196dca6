"""Shards on remote storage, read through a bounded cache that a node's processes share."""

import fcntl
import hashlib
import os
import shutil
import tempfile
import time
from pathlib import Path
from typing import BinaryIO

import fsspec

from scadapter.configs.errors import UserError
from scadapter.configs.schema import Storage
from scadapter.data.files import atomic, remove_partials

_ATTEMPTS = 4


class Remote:
    def __init__(self, storage: Storage) -> None:
        self.url = str(storage.url).rstrip("/")
        self.uploads = storage.upload
        self.capacity = int(storage.cache_gigabytes * 1e9)
        parent = Path(storage.cache or tempfile.gettempdir())
        # A folder of our own, since files are deleted from it.
        self.cache = parent / f"scadapter-shards-{os.getuid()}"

    def upload(self, file: Path, name: str) -> None:
        try:
            with file.open("rb") as source, fsspec.open(f"{self.url}/{name}", "wb") as target:
                shutil.copyfileobj(source, target, 1 << 22)
        except Exception as error:  # Each of fsspec's file systems has errors of its own.
            raise UserError(
                f"Cannot write {self.url}/{name}: {error}. Check storage.url, or set "
                "storage.upload=false if it is read-only."
            ) from None

    def open(self, name: str, size: int, sha256: str) -> BinaryIO:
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
                self._download(f"{self.url}/{name}", sha256, path)
            return path.open("rb")

    def _make_room(self, size: int) -> None:
        if size > self.capacity:
            raise UserError(
                f"A shard of {size / 1e9:.2g} GB does not fit the cache. "
                "Raise storage.cache_gigabytes."
            )
        remove_partials(self.cache)
        files = sorted(self.cache.glob("*.tar"), key=lambda file: -file.stat().st_mtime_ns)
        for file in files:
            size += file.stat().st_size
            if size > self.capacity:
                file.unlink()

    def _download(self, url: str, sha256: str, path: Path) -> None:
        for attempt in range(_ATTEMPTS):
            try:
                with atomic(path) as partial:
                    filesystem, location = fsspec.url_to_fs(url)
                    filesystem.get_file(location, str(partial))
                    if file_sha256(partial) != sha256:
                        raise OSError("it is cut or damaged (its checksum is wrong)")
                return
            except Exception as error:
                if isinstance(error, FileNotFoundError) or attempt == _ATTEMPTS - 1:
                    cause = "it is not there" if isinstance(error, FileNotFoundError) else error
                    raise UserError(f"Cannot fetch the shard {url}: {cause}.") from None
                time.sleep(0.25 * 4**attempt)


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
