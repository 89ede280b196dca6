"""Large files through fsspec: local, HTTP, the hub or S3, with time-outs and retries."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import fsspec
import urllib3
lazy from aiohttp import ClientConnectionError, ClientTimeout

from scadapter.configs.errors import UserError
from scadapter.configs.locations import is_url
from scadapter.configs.sources import DownloadConfig
from scadapter.data.storage.failures import PASSING_FAULTS

MAX_WAIT = 120.0  # Seconds. A server that asks for more is asked again after this long.
_DOUBLINGS = 6  # Of the pause, which so reaches 16 seconds.
type Poll = Callable[[], None]  # It is called during a wait, and may raise to end it.


def _go_on() -> None:
    """The poll of a wait that nothing ends."""


class MissingError(UserError):
    """The server says that there is no such file."""


def open_filesystem(location: str, settings: DownloadConfig) -> tuple[Any, str]:
    if not is_url(location):  # fsspec would take a path with :: in it for a chain of URLs.
        return fsspec.filesystem("file"), location
    if not location.startswith(("http://", "https://")):
        try:
            return fsspec.url_to_fs(location)
        except (ImportError, ValueError) as error:
            raise UserError(f"Cannot use {location}: {error}.") from None
    # aiohttp's default ends any transfer after 5 minutes, and ignores proxies and ~/.netrc.
    timeout = ClientTimeout(total=None, sock_connect=settings.timeout, sock_read=settings.timeout)
    return fsspec.url_to_fs(location, client_kwargs={"timeout": timeout, "trust_env": True})


def pause(attempt: int, retry_after: str | None = None, poll: Poll = _go_on) -> None:
    """Before the attempt after number `attempt`: as the server asks, or longer each time."""
    asked = 0.0
    with contextlib.suppress(urllib3.exceptions.InvalidHeader):
        asked = urllib3.Retry().parse_retry_after(retry_after or "0")
    left = min(MAX_WAIT, max(asked, 0.25 * 2 ** min(attempt, _DOUBLINGS)))
    while left > 0:
        poll()
        time.sleep(min(left, 0.25))
        left -= 0.25


def outage_seconds(settings: DownloadConfig) -> float:
    return 60 * settings.outage_minutes * bool(settings.retries)


def retrying[Item](
    location: str,
    read: Callable[[], Iterable[Item]],
    settings: DownloadConfig,
    poll: Poll | None = None,
) -> Iterator[Item]:
    """The items of `read()`, each once. After a fault it reads again, past those already given.

    With a `poll`, which may raise to end a wait, it also waits out an outage.
    """
    given, last_sign = 0, time.monotonic()
    for attempt in itertools.count():
        try:
            for item in itertools.islice(read(), given, None):
                given, last_sign = given + 1, time.monotonic()
                yield item
            return
        except UserError:
            raise
        except Exception as error:  # Each of fsspec's file systems has errors of its own.
            # Its HTTP client reports any failure to learn a file's size as "not found".
            cause = error.__cause__ or error
            status = getattr(cause, "status", None)
            if isinstance(cause, FileNotFoundError) or status == 404:
                raise MissingError(f"Cannot read {location}: it is not there.") from None
            is_down = status in PASSING_FAULTS or isinstance(
                cause, (ClientConnectionError, TimeoutError)
            )
            waits = poll and is_down and time.monotonic() - last_sign < outage_seconds(settings)
            if (attempt >= settings.retries and not waits) or not is_url(location):
                text = str(cause).strip().partition("\n")[0] or type(cause).__name__
                raise UserError(
                    f"Cannot read {location}: {f'HTTP {status}' if status else text}. "
                    "Finished work is kept, and the same command goes on from it."
                ) from None
            pause(
                attempt, (getattr(cause, "headers", None) or {}).get("Retry-After"), poll or _go_on
            )
