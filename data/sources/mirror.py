"""Other people's WebDataset shards, streamed: PD12M's mirror, or what img2dataset wrote."""

import itertools
import json
import tarfile
from collections.abc import Callable, Iterable, Iterator
from typing import IO

from scadapter.configs.errors import UserError
from scadapter.configs.locations import is_url
from scadapter.configs.sources import DownloadConfig
from scadapter.data.imaging.images import BadSampleError, is_image_name
from scadapter.data.sources import embedded
from scadapter.data.sources.entries import Entry, key_number, key_text, under_our_names
from scadapter.data.sources.side_files import side_owner
from scadapter.data.storage.urls import MissingError, Poll, open_filesystem, retrying

_Member = tuple[str, bytes | None]  # None stands for content over the size limit.
_Group = tuple[str, list[_Member]]  # The members that share a stem.
CUT, MISSING = "the source shard is cut short", "the source shard is missing"
SIDE_FILE = "a side file of another image"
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
        is_table = url.lower().endswith(embedded.SUFFIXES)
        options = {"block_size": 0} if url.startswith(("http", "hf:")) and not is_table else {}
        with filesystem.open(path, "rb", **options) as stream:
            if is_table:
                yield from embedded.embedded_entries(stream, url, number)
                return
            members = _members(stream, settings.max_megabytes * 1e6, _is_unsorted(url))
            by_stem = itertools.groupby(members, lambda member: _split(member[0])[0])
            seen = set()
            for stem, group in _samples(whole(by_stem)):
                if stem in seen and not _is_pair(group):
                    raise UserError(
                        f"The files of {stem:.200} are not next to each other in {url}. Pack it "
                        "again with `tar --sort=name`, or name an uncompressed local copy."
                    )
                seen.add(stem)
                if side_owner(stem) in seen and not _is_pair(group):
                    yield Entry("", f"{shard}/{stem}", {}, _failing(SIDE_FILE))
                    continue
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
            if stem == plain or _is_pair(members) or plain not in head:
                yield stem, members


def _is_pair(members: list[_Member]) -> bool:
    """Whether they are an image and something that describes it."""
    return {is_image_name(name) for name, _ in members} == {True, False}


def _is_unsorted(url: str) -> bool:
    """Whether it is a plain tar on this machine in which the files of a sample lie apart."""
    if is_url(url) or not url.lower().endswith(".tar"):
        return False
    try:
        with tarfile.open(url, "r:") as tar:
            stems = [_split(member.name)[0] for member in tar if member.isfile()]
    except tarfile.TarError, OSError, ValueError:  # Reading it as a stream says what is wrong.
        return False
    return len(list(itertools.groupby(stems))) > len(set(stems))


def _members(stream: IO[bytes], max_bytes: float, by_name: bool) -> Iterator[_Member]:
    def as_stored() -> Iterator[tarfile.TarInfo]:
        while member := tar.next():
            tar.members.clear()  # type: ignore[attr-defined]
            yield member

    with tarfile.open(fileobj=stream, mode="r:" if by_name else "r|*") as tar:
        for member in sorted(tar, key=lambda one: _split(one.name)) if by_name else as_stored():
            file = tar.extractfile(member) if member.isfile() else None
            if file and not member.name.rpartition("/")[2].startswith("."):
                yield member.name, file.read() if member.size <= max_bytes else None
        if by_name:
            stream.seek(tar.offset)
            stream.read(tarfile.BLOCKSIZE)
        # tarfile ends without a word where a header is missing. A whole tar has an end block.
        if tar.fileobj.tell() < tar.offset + tarfile.BLOCKSIZE:
            raise tarfile.ReadError


def _split(name: str) -> tuple[str, str]:
    """Split at the last dot. WebDataset's first dot would merge `a.v1.jpg` and `a.v2.jpg`."""
    stem, _, suffix = name.rpartition(".")
    return stem, suffix.lower()


def _entry(key: str, name: str, members: list[_Member]) -> Entry:
    # Of 7.jpg and 7.png, the second is a mask in most sets.
    ranked = sorted(members, key=lambda member: member[0].lower().endswith(".png"))
    images = [content for member, content in ranked if is_image_name(member)]
    texts = {_split(member)[1]: content for member, content in members}
    if not images or images[0] is None:
        reason = "larger than curate.download.max_megabytes" if images else "no image"
        return Entry(key, name, {}, _failing(reason))
    try:
        fields = under_our_names(dict(json.loads(texts.get("json") or "{}")))
        written = texts.get("txt") or texts.get("caption") or b""
        fields["caption"] = written.decode("utf-8-sig") or fields.get("caption")
    except ValueError, TypeError, AttributeError, RecursionError:
        return Entry(key, name, {}, _failing("its .json or .txt cannot be read"))
    image = images[0]
    return Entry(key, name, fields, lambda: image)


def _failing(reason: str) -> Callable[[], bytes]:
    def fetch() -> bytes:
        raise BadSampleError(reason)

    return fetch
