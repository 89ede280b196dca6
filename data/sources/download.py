"""Fetch one image over HTTP, within limits of time, size and attempts."""

import contextlib
import functools
import hashlib
import itertools
import logging
import socket
import threading
import time
from collections import Counter
from typing import Any

import requests
import urllib3

from scadapter.configs.sources import DownloadConfig
from scadapter.data.imaging.images import BadSampleError
from scadapter.data.storage.failures import NO_CONNECTION, PASSING_FAULTS, TIMED_OUT
from scadapter.data.storage.urls import outage_seconds, pause

log = logging.getLogger(__name__)
_LARGE_SHARE = 0.2


class _RetryableError(BadSampleError):
    def __init__(self, reason: str, retry_after: str | None = None) -> None:
        super().__init__(reason)
        self.retry_after = retry_after


class _ImpatientAdapter(requests.adapters.HTTPAdapter):
    """A socket's time-out is for each read, so headers that drip would never reach it."""

    def get_connection_with_tls_context(self, *arguments: Any, **options: Any) -> Any:
        pool: Any = super().get_connection_with_tls_context(*arguments, **options)
        pool.ConnectionCls = _with_deadline(type(pool).ConnectionCls)
        return pool


@functools.cache
def _with_deadline(connection: Any) -> type:
    class Impatient(connection):
        def getresponse(self) -> Any:
            is_late, own = threading.Event(), self.sock

            def hang_up() -> None:
                is_late.set()
                with contextlib.suppress(OSError):
                    own.shutdown(socket.SHUT_RDWR)

            timer = threading.Timer(self.timeout, hang_up)
            timer.start()
            try:
                return super().getresponse()
            finally:
                timer.cancel()
                if is_late.is_set():  # Headers that were cut off may look whole.
                    raise TimeoutError

    return Impatient


class Downloader:
    """May be called from many threads. A file that fails while others arrive is given up soon."""

    def __init__(self, settings: DownloadConfig) -> None:
        self.settings = settings
        self._local = threading.local()
        self._is_closed = False
        self._arrivals = Counter[str]()  # These three are by host, and under "" for all.
        self._witnesses: dict[str, str] = {}  # The latest URL that arrived.
        self._down_since: dict[str, float] = {}

    def close(self) -> None:
        """End the waits of all threads."""
        self._is_closed = True

    def get(self, url: str, md5: str | None = None) -> bytes:
        host = url.partition("//")[2].partition("/")[0]
        for attempt in itertools.count():
            try:
                content = self._attempt(url, md5)
            except _RetryableError as error:
                if attempt >= self.settings.retries and not self._waits_for(host):
                    raise
                pause(attempt, error.retry_after, self._check_open)
            else:
                break
        name = self._watched(host, arrivals=1)
        self._witnesses |= {name: url, "": url}
        for one in (name, ""):
            self._down_since.pop(one, None)
        return content

    def _watched(self, host: str, arrivals: int = 0) -> str:
        """A host that serves much of the source is watched by itself, and all others under ""."""
        self._arrivals.update(dict.fromkeys((host, ""), arrivals))
        is_large = self._arrivals[host] > _LARGE_SHARE * self._arrivals[""]
        return host if is_large else ""

    def _waits_for(self, host: str) -> bool:
        """Whether this is an outage, and a short one so far: even a file that came does not now."""
        if not outage_seconds(self.settings):
            return False
        if witness := self._witnesses.get(name := self._watched(host)):
            with contextlib.suppress(requests.RequestException):
                answer = self._session.head(witness, timeout=self.settings.timeout)
                if answer.status_code not in PASSING_FAULTS:
                    return False
        now = time.monotonic()
        if (since := self._down_since.setdefault(name, now)) == now:
            log.warning(
                "Downloads are failing. Waiting up to %g minutes.", self.settings.outage_minutes
            )
        return now - since < outage_seconds(self.settings)

    def _check_open(self) -> None:
        if self._is_closed:
            raise BadSampleError("no longer wanted")

    @property
    def _session(self) -> requests.Session:
        if not hasattr(self._local, "session"):
            self._local.session = requests.Session()
            self._local.session.headers["User-Agent"] = "scadapter"
            for scheme in ("http://", "https://"):
                self._local.session.mount(scheme, _ImpatientAdapter())
        return self._local.session

    def _attempt(self, url: str, md5: str | None) -> bytes:
        timeout = self.settings.timeout
        deadline = time.monotonic() + timeout
        try:
            with self._session.get(url, stream=True, timeout=timeout) as response:
                _check_status(response)
                content = self._read(response, deadline)
        except requests.Timeout, urllib3.exceptions.TimeoutError:
            raise _RetryableError(TIMED_OUT) from None
        except ValueError, requests.TooManyRedirects:
            raise BadSampleError("not a usable HTTP URL") from None
        except requests.RequestException, urllib3.exceptions.HTTPError:
            raise _RetryableError(NO_CONNECTION) from None
        if md5 and hashlib.md5(content, usedforsecurity=False).hexdigest() != md5:
            raise BadSampleError("MD5 differs from the metadata's")
        return content

    def _read(self, response: requests.Response, deadline: float) -> bytes:
        chunks, size = [], 0
        # read1 returns what has come, so a server that drips bytes still meets the deadline.
        while chunk := response.raw.read1(1 << 20, decode_content=True):
            chunks.append(chunk)
            size += len(chunk)
            if size > self.settings.max_megabytes * 1e6:
                raise BadSampleError("larger than curate.download.max_megabytes")
            if time.monotonic() > deadline:
                raise _RetryableError(TIMED_OUT)
        return b"".join(chunks)


def _check_status(response: requests.Response) -> None:
    reason = f"HTTP {response.status_code}"
    if response.status_code in PASSING_FAULTS:
        raise _RetryableError(reason, response.headers.get("Retry-After"))
    if response.status_code != 200:
        raise BadSampleError(reason)
