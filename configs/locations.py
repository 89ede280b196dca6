"""How a recipe names a folder: a path, a URL, a hub id, or `standin:NAME`."""

import os
import re
from pathlib import Path

STANDIN = "standin:"
_STANDINS_VERSION = 1  # Raise it when a stand-in's files change, so that caches are rebuilt.
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(/[^@]+\.safetensors)?(@[\w./-]+)?")


def cache_folder() -> Path:
    """Our cache lies beside the hub's, which on a cluster is on storage that every node sees."""
    cache = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"))
    home = Path(os.environ.get("HF_HOME", cache / "huggingface")).expanduser()
    return home / "scadapter"


def standins_folder() -> Path:
    return cache_folder() / f"standins-{_STANDINS_VERSION}"


def is_url(location: str) -> bool:
    return "://" in location and not location.startswith("/")


def is_single_file(location: str) -> bool:
    return bool(re.search(r"\.safetensors(@[\w./-]+)?$", location))


def local_path(location: str) -> Path | None:
    """Where an anchored location is on this machine; None for a URL or a hub id."""
    if location.startswith(STANDIN):
        return standins_folder() / location.removeprefix(STANDIN)
    return Path(location) if location.startswith("/") else None


def anchor_path(location: str) -> str:
    """Make a path absolute, so that it means the same in a job's working folder."""
    if not location.strip():
        raise ValueError("must not be empty")
    if "\0" in location:
        raise ValueError("must not hold a null character")
    if is_url(location):
        if re.search(r"://[^/]*:[^@]*@|^https?://([^/]*@|.*[?#;])|\?.*=", location):
            raise ValueError(
                "holds a password or a query, which would be saved with the run. "
                "Give credentials through the environment or ~/.netrc"
            )
        return location
    if location.startswith(STANDIN):
        return location
    # Links stay links, and a name such as ~drafts may be a folder, and no user's home.
    literal = location if os.path.exists(location) else os.path.expanduser(location)  # noqa: PTH110, PTH111
    return os.path.abspath(literal)  # noqa: PTH100


def anchor_model(location: str) -> str:
    """As `anchor_path`, but `org/name[@revision]` stays a hub id unless such a folder exists."""
    if _HUB_ID.fullmatch(location) and not Path(location).exists():
        return location
    return anchor_path(location)
