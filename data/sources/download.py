"""Fetch one image over HTTP, within limits of time, size and attempts."""

import hashlib
import threading
import time

import requests
import urllib3

from scadapter.configs.sources import DownloadConfig
from scadapter.data.imaging.images import BadSampleError
from scadapter.data.storage.urls import pause

_PASSING_FAULTS = (408, 429, 500, 502, 503, 504)


class _RetryableError(BadSampleError):
    def __init__(self, reason: str, retry_after: str | None = None) -> None:
        super().__init__(reason)
        self.retry_after = retry_after


class Downloader:
    """May be called from many threads."""

    def __init__(self, settings: DownloadConfig) -> None:
        self.settings = settings
        self._local = threading.local()

    def get(self, url: str, md5: str | None = None) -> bytes:
        for attempt in range(self.settings.retries):
            try:
                return self._attempt(url, md5)
            except _RetryableError as error:
                pause(attempt, error.retry_after)
        return self._attempt(url, md5)

    def _attempt(self, url: str, md5: str | None) -> bytes:
        if not hasattr(self._local, "session"):
            self._local.session = requests.Session()
            self._local.session.headers["User-Agent"] = "scadapter"
        timeout = self.settings.timeout
        deadline = time.monotonic() + timeout
        try:
            with self._local.session.get(url, stream=True, timeout=timeout) as response:
                _check_status(response)
                content = self._read(response, deadline)
        except requests.Timeout, urllib3.exceptions.TimeoutError:
            raise _RetryableError("timed out") from None
        except ValueError, requests.TooManyRedirects:
            raise BadSampleError("not a usable HTTP URL") from None
        except requests.RequestException, urllib3.exceptions.HTTPError:
            raise _RetryableError("connection failed") from None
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
                raise _RetryableError("timed out")
        return b"".join(chunks)


def _check_status(response: requests.Response) -> None:
    reason = f"HTTP {response.status_code}"
    if response.status_code in _PASSING_FAULTS:
        raise _RetryableError(reason, response.headers.get("Retry-After"))
    if response.status_code != 200:
        raise BadSampleError(reason)
