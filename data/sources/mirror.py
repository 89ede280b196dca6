"""Other people's WebDataset shards, streamed: PD12M's mirror, or what img2dataset wrote."""

import itertools
import json
import tarfile
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

from scadapter.configs.sources import DownloadConfig
from scadapter.data.imaging.images import BadSampleError, is_image_name
from scadapter.data.sources.entries import Entry, key_number, key_text, named_columns
from scadapter.data.storage.urls import MissingError, Poll, open_filesystem, retrying

_Member = tuple[str, bytes | None]  # None stands for content over the size limit.
_Group = tuple[str, list[_Member]]  # The members that share a stem.
CUT, MISSING = "the source shard is cut short", "the source shard is missing"
_MAX_SIDE_FILES = 16


def mirror_entries(
    url: str, number: int, settings: DownloadConfig, poll: Poll | None = None
) -> Iterator[Entry]:
    """The samples of source shard `number`. Only as much is read as is asked for."""
    shard = url.rpartition("/")[2]

    is_cut = False

    def whole(by_stem: Iterable[tuple[str, Iterator[_Member]]]) -> Iterator[_Group]:
        nonlocal is_cut
        try:
            yield from ((stem, list(members)) for stem, members in by_stem)
        except tarfile.ReadError:
            is_cut = True

    def read() -> Iterator[Entry]:
        filesystem, path = open_filesystem(url, settings)
        # Block size 0 is a single streaming request, which needs no support for ranges.
        options = {"block_size": 0} if url.startswith(("http", "hf:")) else {}
        with filesystem.open(path, "rb", **options) as stream:
            members = _members(stream, settings.max_megabytes * 1e6)
            by_stem = itertools.groupby(members, lambda member: _split(member[0])[0])
            for stem, group in _samples(whole(by_stem)):
                yield _entry(key_text(key_number(f"{number}/{stem}")), f"{shard}/{stem}", group)
        if is_cut:
            yield Entry("", shard, {}, _failing(CUT))

    try:
        yield from retrying(url, read, settings, poll)
    except MissingError:
        yield Entry("", shard, {}, _failing(MISSING))


def _samples(groups: Iterable[_Group]) -> Iterator[_Group]:
    """Leave out side files: `7.depth.png` belongs to `7.jpg`, but `a.v1.jpg` may be a sample."""

    def key(group: _Group) -> str:
        folder, slash, name = group[0].rpartition("/")
        return folder + slash + name.partition(".")[0]

    for plain, related in itertools.groupby(groups, key):
        head: dict[str, list[_Member]] = {}  # A side file may lie between a sample's own files.
        for stem, members in itertools.islice(related, _MAX_SIDE_FILES):
            head.setdefault(stem, []).extend(members)
        for stem, members in itertools.chain(head.items(), related):
            names = [name for name, _ in members]
            is_whole = any(map(is_image_name, names)) and not all(map(is_image_name, names))
            if stem == plain or is_whole or plain not in head:
                yield stem, members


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
    """Split at the last dot. WebDataset's first dot would merge `a.v1.jpg` and `a.v2.jpg`."""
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
    except ValueError, TypeError:
        return Entry(key, name, {}, _failing("its .json or .txt cannot be read"))
    image = images[0]
    return Entry(key, name, fields, lambda: image)


def _failing(reason: str) -> Callable[[], bytes]:
    def fetch() -> bytes:
        raise BadSampleError(reason)

    return fetch
