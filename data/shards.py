"""WebDataset shards, each with an index for random access and for noticing damage.

    <folder>/<name>.tar          <key>.json, <key>.txt, and <key>.jpg or <key>.safetensors
    <folder>/index/<name>.json   the tar's size and SHA-256; each sample's offsets, CRCs, metadata
    <folder>/shards.json         the finished shards by group, with their counts in each bucket

A shard exists once its index does.
"""

import functools
import json
import tarfile
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from PIL import Image

from scadapter.configs.errors import UserError
from scadapter.configs.schema import Storage
from scadapter.data.buckets import Buckets
from scadapter.data.files import atomic, check_version, read_json, write_json
from scadapter.data.images import decode_image
from scadapter.data.remote import Remote, file_sha256

VERSION = 1
TRAIN, HELD_OUT, RENDERINGS = "train", "heldout", "renderings"
Meta = dict[str, Any]  # Always has key, caption, width, height, full_width and full_height.


class Place(NamedTuple):
    shard: str
    row: int


class Record(NamedTuple):
    meta: Meta
    suffix: str
    payload: bytes

    def image(self) -> Image.Image:
        return decode_image(self.payload).image


@dataclass
class ShardIndex:
    size: int
    sha256: str
    samples: list[Meta]
    payloads: list[tuple[str, int, int, int]]  # Suffix, offset, length, CRC-32.
    uploaded: bool = False
    notes: dict[str, Any] = field(default_factory=dict)
    version: int = VERSION


class Shards:
    """The shards of one stage. With `storage.url`, those of the training set may be remote."""

    def __init__(self, folder: Path, storage: Storage | None = None) -> None:
        self.folder = folder
        self.remote = Remote(storage) if storage and storage.url else None
        self.index = functools.lru_cache(256)(self.read_index)

    def write(
        self, name: str, records: Iterable[Record], notes: dict[str, Any] | None = None
    ) -> None:
        """`notes` is stored after the last record, so a generator may still add to it."""
        from webdataset import TarWriter

        samples, checks = [], []
        with atomic(self._tar(name)) as partial:
            with partial.open("wb") as file, TarWriter(file, encoder=False, mtime=0) as tar:
                for meta, suffix, payload in records:
                    text = {"json": json.dumps(meta), "txt": meta["caption"]}
                    members = {kind: value.encode() for kind, value in text.items()}
                    tar.write({"__key__": meta["key"], suffix: payload, **members})
                    samples.append(meta)
                    checks.append((suffix, zlib.crc32(payload)))
            with tarfile.open(partial) as written:
                spans = {member.name: (member.offset_data, member.size) for member in written}
            payloads = [
                (suffix, *spans[f"{meta['key']}.{suffix}"], crc)
                for meta, (suffix, crc) in zip(samples, checks, strict=True)
            ]
            index = ShardIndex(partial.stat().st_size, file_sha256(partial), samples, payloads)
            index.notes = notes or {}
            self.forget(name)
        if self.remote and self.remote.uploads and name.startswith(TRAIN):
            self.remote.upload(self._tar(name), f"{self.folder.name}/{name}.tar")
            self._tar(name).unlink()
            index.uploaded = True
        write_json(self._index(name), vars(index), indent=None)
        self.index.cache_clear()

    def forget(self, name: str) -> None:
        self._index(name).unlink(missing_ok=True)

    def is_written(self, name: str) -> bool:
        if not self._index(name).exists():
            return False
        index = self.read_index(name)
        return index.uploaded or self._is_whole(name, index.size)

    def read_index(self, name: str) -> ShardIndex:
        document = read_json(self._index(name))
        check_version(document, VERSION, self._index(name))
        return ShardIndex(**document)

    def write_catalogue(self, groups: dict[str, list[str]], buckets: Buckets) -> None:
        def entry(name: str) -> dict[str, Any]:
            index = self.read_index(name)
            counts = Counter(bucket_name(meta, buckets) for meta in index.samples)
            return {"name": name, "size": index.size, "counts": counts}

        entries = {group: list(map(entry, names)) for group, names in groups.items()}
        write_json(self.folder / "shards.json", {"version": VERSION, "groups": entries}, None)

    def catalogue(self, group: str) -> dict[str, dict[str, int]]:
        """Each shard's count in each bucket. A cut shard is refused here, before any is used."""
        document = read_json(self.folder / "shards.json")
        check_version(document, VERSION, self.folder / "shards.json")
        for entry in document["groups"][group]:
            if not self._is_whole(entry["name"], entry["size"]):
                raise self._damaged(entry["name"], "cut short or missing")
        return {entry["name"]: entry["counts"] for entry in document["groups"][group]}

    def count(self, group: str) -> int:
        return sum(sum(counts.values()) for counts in self.catalogue(group).values())

    def scan(self, names: Iterable[str]) -> Iterator[tuple[Place, Meta]]:
        for name in names:
            for row, meta in enumerate(self.read_index(name).samples):
                yield Place(name, row), meta

    def read(self, place: Place) -> Record:
        index = self.index(place.shard)
        suffix, offset, length, crc = index.payloads[place.row]
        with self._open(place.shard, index) as file:
            file.seek(offset)
            payload = file.read(length)
        if zlib.crc32(payload) != crc:
            raise self._damaged(place.shard, "damaged")
        return Record(index.samples[place.row], suffix, payload)

    def _open(self, name: str, index: ShardIndex) -> BinaryIO:
        try:
            return self._tar(name).open("rb")
        except FileNotFoundError:
            if not self.remote:
                raise self._damaged(name, "missing") from None
        return self.remote.open(f"{self.folder.name}/{name}.tar", index.size, index.sha256)

    def _is_whole(self, name: str, size: int) -> bool:
        try:
            return self._tar(name).stat().st_size == size
        except FileNotFoundError:
            return self.remote is not None

    def _damaged(self, name: str, how: str) -> UserError:
        return UserError(
            f"The shard {self._tar(name)} is {how}. If it is on remote storage, set storage.url. "
            f"Otherwise delete {self._index(name)} and {self.folder / 'manifest.json'}, and run "
            "again: only this shard is made anew."
        )

    def _tar(self, name: str) -> Path:
        return self.folder / f"{name}.tar"

    def _index(self, name: str) -> Path:
        return self.folder / "index" / f"{name}.json"


def bucket_name(meta: Meta, buckets: Buckets) -> str:
    return str(buckets.nearest(meta["width"], meta["height"]))
