"""Other people's WebDataset shards, streamed: PD12M's mirror, or what img2dataset wrote."""

import itertools
import json
import tarfile
from collections.abc import Callable, Iterator
from typing import IO, Any

import fsspec

from scadapter.configs.errors import UserError
from scadapter.data.images import BadSampleError, is_image_name
from scadapter.data.sources.entries import Entry, key_number, key_text, named_columns

_Member = tuple[str, bytes | None]  # None stands for content over the size limit.
CUT = "the source shard is cut short"


def mirror_entries(url: str, number: int, max_bytes: float) -> Iterator[Entry]:
    """The samples of source shard `number`. Only as much is read as is asked for."""
    shard = url.rpartition("/")[2]
    try:
        filesystem, path = fsspec.url_to_fs(url)
        # Block size 0 is a single streaming request, which needs no support for ranges.
        options = {"block_size": 0} if url.startswith(("http", "hf:")) else {}
        with filesystem.open(path, "rb", **options) as stream:
            by_stem = itertools.groupby(_members(stream, max_bytes), lambda m: _split(m[0])[0])
            for stem, members in by_stem:
                key = key_text(key_number(f"{number}/{stem}"))
                yield _entry(key, f"{shard}/{stem}", list(members))
    except tarfile.ReadError:
        yield Entry(key_text(number), shard, {}, _failing(CUT))
    except Exception as error:  # Each of fsspec's file systems has errors of its own.
        cause = "it is not there" if isinstance(error, FileNotFoundError) else error
        raise UserError(f"Cannot read {url}: {cause}. Run again to go on from there.") from None


def _members(stream: IO[bytes], max_bytes: float) -> Iterator[_Member]:
    with tarfile.open(fileobj=stream, mode="r|*") as tar:
        while member := tar.next():
            tar.members.clear()  # type: ignore[attr-defined]
            file = tar.extractfile(member) if member.isfile() else None
            if file and not member.name.rpartition("/")[2].startswith("."):
                yield member.name, file.read() if member.size <= max_bytes else None
        # tarfile ends without a word where a header is missing. A whole tar has an end block.
        if tar.fileobj.tell() < tar.offset + tarfile.BLOCKSIZE:
            raise tarfile.ReadError


def _split(name: str) -> tuple[str, str]:
    """At the last dot. WebDataset's first dot would merge `a.v1.jpg` and `a.v2.jpg`."""
    stem, _, suffix = name.rpartition(".")
    return stem, suffix.lower()


def _entry(key: str, name: str, members: list[_Member]) -> Entry:
    images = [content for member, content in members if is_image_name(member)]
    texts = {_split(member)[1]: content for member, content in members}
    if not images or images[0] is None:
        reason = "larger than curate.download.max_megabytes" if images else "no image"
        return Entry(key, name, {}, _failing(reason))
    try:
        described = dict(json.loads(texts.get("json") or "{}"))
        fields: dict[str, Any] = {
            ours: described[theirs] for ours, theirs in named_columns(list(described)).items()
        }
        fields["caption"] = (texts.get("txt") or b"").decode("utf-8-sig") or fields.get("caption")
    except (ValueError, TypeError):
        return Entry(key, name, {}, _failing("its .json or .txt cannot be read"))
    image = images[0]
    return Entry(key, name, fields, lambda: image)


def _failing(reason: str) -> Callable[[], bytes]:
    def fetch() -> bytes:
        raise BadSampleError(reason)

    return fetch
