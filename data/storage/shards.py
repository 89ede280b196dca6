"""WebDataset shards, each with an index for random access and for noticing damage.

    <folder>/<name>.tar          <key>.json, <key>.txt, and <key>.jpg or <key>.safetensors
    <folder>/index/<name>.json   the tar's size and SHA-256; each sample's offsets, CRCs, metadata
    <folder>/shards.json         the finished shards by group, with their counts in each bucket

A shard exists once its index does.
"""

import functools
import json
import os
import tarfile
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from PIL import Image
lazy from webdataset import TarWriter

from scadapter.configs.errors import UserError
from scadapter.configs.operations import StorageConfig
from scadapter.data.imaging.buckets import Buckets
from scadapter.data.imaging.copies import as_array
from scadapter.data.imaging.images import decode_image
from scadapter.data.storage import remote
from scadapter.data.storage.files import atomic, check_version, read_json, write_json

VERSION = 1
CATALOGUE = "shards.json"
TRAIN, HELD_OUT, RENDERINGS = "train", "heldout", "renderings"
CONTROLS, PALETTE_ONLY = "controls", "palette"  # Rendered with none of a style; with its palette.
REFERENCES = "references"  # Row by row, what the renderings of another shard were made after.
_HASH_ROW = np.dtype([("key", "<u8"), ("sha256", "<u8"), ("area", "<i4"), ("phash", "<u8", 4)])
Meta = dict[str, Any]  # Always has key, caption, width, height, full_width and full_height.


class SampleId(NamedTuple):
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
    suffix: str
    samples: list[Meta]
    spans: list[list[int]]  # Offset and length of the payload, and of the .json; CRC-32 of both.
    uploaded_to: str | None = None  # The storage.url under which the only copy is.
    notes: dict[str, Any] = field(default_factory=dict)
    version: int = VERSION


class Shards:
    """The shards of one stage. With `storage.url`, those of the training set may be remote."""

    def __init__(self, folder: Path, storage: StorageConfig | None = None) -> None:
        self.folder, self.storage = folder, storage or StorageConfig()
        self.remote = remote.Remote(self.storage)
        self._spans = functools.lru_cache(1024)(self._read_spans)

    def write(
        self, name: str, records: Iterable[Record], notes: dict[str, Any] | None = None
    ) -> None:
        """`notes` is stored after the last record, so a generator may still add to it."""
        with atomic(self._tar(name)) as partial:
            index = _write_tar(partial, records)
            index.notes = notes or {}
            self.forget(name)
        if self.storage.url and self.storage.upload and name.startswith(TRAIN):
            index.uploaded_to = self.storage.url
            remote.upload(self._tar(name), self._url(name, index))
            self._tar(name).unlink()
        self.write_index(name, index)

    def write_index(self, name: str, index: ShardIndex) -> None:
        write_json(self._index(name), vars(index), indent=None)
        self._spans.cache_clear()

    def forget(self, name: str) -> None:
        self._index(name).unlink(missing_ok=True)

    def has_index(self, name: str) -> bool:
        return self._index(name).exists()

    def is_written(self, name: str) -> bool:
        if not self.has_index(name):
            return False
        return self._is_whole(name, self.read_index(name).size)

    def holds(self, name: str, keys: Iterable[str]) -> bool:
        """Whether the shard is written, with just these samples in this order."""
        return self.is_written(name) and self.keys(name) == list(keys)

    def keys(self, name: str) -> list[str]:
        return [meta["key"] for meta in self.read_index(name).samples]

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
        write_json(self.folder / CATALOGUE, {"version": VERSION, "groups": entries}, None)

    def catalogue(self, group: str) -> dict[str, dict[str, int]]:
        """Each shard's count in each bucket. A cut shard is refused here, before any is used."""
        entries = self._groups().get(group, [])
        for entry in entries:
            if not self._is_whole(entry["name"], entry["size"]):
                raise self._damaged(entry["name"], "cut short or missing")
        return {entry["name"]: entry["counts"] for entry in entries}

    def lost(self) -> list[str]:
        """The catalogue's shards that are cut or gone. It opens no index that it need not."""
        entries = [*group for group in self._groups().values()]
        indexes = {path.stem for path in self.folder.glob("index/*.json")}
        return [
            one["name"]
            for one in entries
            if one["name"] not in indexes or not self._is_whole(one["name"], one["size"])
        ]

    def listed(self, group: str) -> list[str]:
        """The names in the catalogue as it was last written, whole or not."""
        is_there = (self.folder / CATALOGUE).exists()
        return [entry["name"] for entry in self._groups().get(group, [])] if is_there else []

    def _groups(self) -> dict[str, list[dict[str, Any]]]:
        document = read_json(self.folder / CATALOGUE)
        check_version(document, VERSION, self.folder / CATALOGUE)
        return document["groups"]

    def count(self, group: str) -> int:
        return sum(sum(counts.values()) for counts in self.catalogue(group).values())

    def scan(self, names: Iterable[str]) -> Iterator[tuple[SampleId, Meta]]:
        for name in names:
            for row, meta in enumerate(self.read_index(name).samples):
                yield SampleId(name, row), meta

    def hash_rows(self, name: str) -> np.ndarray:
        """The key, SHA-256, area and perceptual hash of each image in a source's shard."""
        samples = self.read_index(name).samples
        rows = np.empty(len(samples), _HASH_ROW)
        rows["key"] = [int(meta["key"], 16) for meta in samples]
        rows["sha256"] = [int(meta["sha256"][:16], 16) for meta in samples]
        rows["area"] = [meta["full_width"] * meta["full_height"] for meta in samples]
        rows["phash"] = as_array(meta["phash"] for meta in samples)
        return rows

    def read(self, sample_id: SampleId) -> Record:
        index, spans = self._spans(sample_id.shard)
        *pieces, crc = spans[sample_id.row].tolist()
        with self._open(sample_id.shard, index) as file:
            payload = os.pread(file.fileno(), pieces[1], pieces[0])
            meta = os.pread(file.fileno(), pieces[3], pieces[2])
        if zlib.crc32(meta, zlib.crc32(payload)) != crc:
            raise self._damaged(sample_id.shard, "damaged")
        return Record(json.loads(meta), index.suffix, payload)

    def check_window(self, group: str, window: int, *beside: Shards) -> None:
        """Refuse a cache that cannot hold `window` shards: each sample would cost a download.

        It must hold as many of each of the stages that are read `beside` this one.
        """
        self.remote.check_room(sum(one._window_bytes(group, window) for one in (self, *beside)))

    def _window_bytes(self, group: str, window: int) -> int:
        entries = self._groups()[group]
        sizes = [entry["size"] for entry in entries if not self._tar(entry["name"]).exists()]
        return sum(sorted(sizes)[-window - 1 :])

    def _read_spans(self, name: str) -> tuple[ShardIndex, np.ndarray]:
        """The index without its metadata, so that a thousand of them take 40 MB."""
        index = self.read_index(name)
        return replace(index, samples=[], spans=[], notes={}), np.array(index.spans, np.int64)

    def _open(self, name: str, index: ShardIndex) -> BinaryIO:
        try:
            return open(f"{self.folder}/{name}.tar", "rb", buffering=0)  # noqa: PTH123 - once a sample
        except FileNotFoundError:
            if not (self.storage.url or index.uploaded_to):
                raise self._damaged(name, "missing") from None
        return self.remote.open(self._url(name, index), index.size, index.sha256)

    def _url(self, name: str, index: ShardIndex) -> str:
        """Uploads are named by their content too, so that runs may share one storage.url."""
        tag = f"-{index.sha256[:16]}" if index.uploaded_to else ""
        base = str(self.storage.url or index.uploaded_to).rstrip("/")
        return f"{base}/{self.folder.name}/{name}{tag}.tar"

    def _is_whole(self, name: str, size: int) -> bool:
        try:
            return self._tar(name).stat().st_size == size
        except FileNotFoundError:
            is_remote = self.storage.url and (name.startswith(TRAIN) or not self.storage.upload)
            return bool(is_remote or (self.has_index(name) and self.read_index(name).uploaded_to))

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


def _write_tar(path: Path, records: Iterable[Record]) -> ShardIndex:
    samples, checks, suffix = [], [], ""
    with path.open("wb") as file, TarWriter(file, encoder=False, mtime=0) as tar:
        for meta, suffix, payload in records:
            texts = {"json": json.dumps(meta).encode(), "txt": meta["caption"].encode()}
            tar.write({"__key__": meta["key"], suffix: payload, **texts})
            samples.append(meta)
            checks.append(zlib.crc32(texts["json"], zlib.crc32(payload)))
    with tarfile.open(path) as written:
        sample_ids = {member.name: (member.offset_data, member.size) for member in written}
    spans = [
        [*sample_ids[f"{meta['key']}.{suffix}"], *sample_ids[f"{meta['key']}.json"], crc]
        for meta, crc in zip(samples, checks, strict=True)
    ]
    return ShardIndex(path.stat().st_size, remote.file_sha256(path), suffix, samples, spans)


def training_shard(source: int, number: int, addition: int = 0) -> str:
    name = f"{TRAIN}-{source}-{number:06d}" if source else f"{TRAIN}-{number:06d}"
    return f"{name}_{addition}" if addition else name


def addition_of(shard: str) -> int:
    """0 for a `training_shard` of the first images, and then one more each time that more came."""
    return int(shard.partition("_")[2] or 0)


def source_of(shard: str) -> int:
    """The number of the source that a `training_shard` comes from."""
    return int(shard.split("-")[1]) if shard.count("-") == 2 else 0


def references_of(shard: str) -> str:
    return f"{REFERENCES}-{shard}"


def bucket_name(meta: Meta, buckets: Buckets) -> str:
    return str(buckets.nearest(meta["width"], meta["height"]))
