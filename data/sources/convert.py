"""From a source's entries to resized samples, many at a time."""

import ctypes
import hashlib
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from threading import Semaphore
from typing import NamedTuple

from scadapter.configs.sources import CurateConfig
from scadapter.data.datasets.captions import word_pattern
from scadapter.data.imaging.copies import perceptual_hash
from scadapter.data.imaging.images import BadSampleError, decode_image, to_jpeg
from scadapter.data.sources.entries import (
    CREDITS,
    MAX_CAPTION,
    Entry,
    first_caption,
    size_problem,
    without_secrets,
)
from scadapter.data.sources.mirror import SIDE_FILE
from scadapter.data.storage.shards import Record

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # From malloc.h.


class Skipped(NamedTuple):
    name: str
    reason: str
    broken: bool  # False for a sound image that the settings leave out.


def _keep_freed_memory() -> None:
    """glibc would give each image's buffers back to the kernel, and the next would fault them in
    again: a tenth of the time."""
    for option, size in ((_M_TRIM_THRESHOLD, 1 << 27), (_M_MMAP_THRESHOLD, 1 << 24)):
        ctypes.CDLL(None).mallopt(option, size)


def convert_all(
    entries: Iterable[Entry],
    settings: CurateConfig,
    resolution: int,
    threads: int,
    cores: int,
    poll: Callable[[], None],
) -> Iterator[Record | Skipped]:
    """Convert the entries in order. `threads` fetch at once; only `cores` hold a decoded image.

    `poll` is called at least once a second, and may raise to end the work.
    """

    def oldest() -> Record | Skipped:
        poll()
        while not wait([running[0]], timeout=1).done:
            poll()
        return running.popleft().result()

    _keep_freed_memory()
    decoding = Semaphore(cores)
    pool = ThreadPoolExecutor(threads)
    running: deque[Future[Record | Skipped]] = deque()
    try:
        for entry in entries:
            running.append(pool.submit(_convert, entry, settings, resolution, decoding))
            # Reading ahead keeps the threads busy while one download stalls.
            while running and (len(running) > 8 * threads or running[0].done()):
                yield oldest()
        while running:
            yield oldest()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _convert(
    entry: Entry, settings: CurateConfig, resolution: int, decoding: Semaphore
) -> Record | Skipped:
    caption = " ".join(str(first_caption(entry.fields.get("caption"))).split())[:MAX_CAPTION]
    if settings.exclude_words and re.search(word_pattern(settings.exclude_words), caption):
        return Skipped(entry.name, "its caption has one of curate.exclude_words", False)
    try:
        content = entry.fetch()
        with decoding:
            image, (full_width, full_height) = decode_image(content, resolution)
    except BadSampleError as error:
        return Skipped(entry.name, str(error), str(error) != SIDE_FILE)
    if complaint := size_problem(full_width, full_height, settings):
        return Skipped(entry.name, complaint, False)
    meta = {
        "key": entry.key,
        "name": entry.name,
        "caption": caption.encode(errors="replace").decode(),
        "width": image.width,
        "height": image.height,
        "full_width": full_width,
        "full_height": full_height,
        "sha256": hashlib.sha256(content).hexdigest(),
        "phash": perceptual_hash(image),
    }
    meta |= {
        name: _credit(entry.fields[name]) for name in CREDITS if entry.fields.get(name) is not None
    }
    return Record(meta, "jpg", to_jpeg(image))


def _credit(value: object) -> object:
    return value if isinstance(value, int | float) else without_secrets(str(value))
