"""What every kind of source yields."""

import hashlib
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from scadapter.configs.sources import CurateConfig

CREDITS = ("id", "source", "license")  # Carried from the source into each sample.
CAPTION_COLUMNS = ("caption", "text", "prompt")
_QUERY_PART = r"(?s)^(?![\w-]{1,24}=\d{1,12}$)([\w-]{1,24}=(?=[^=]))?.*"
MAX_CAPTION = 2000  # Characters. The text encoders read 77 tokens.


@dataclass(frozen=True)
class Entry:
    """One image, not yet fetched."""

    key: str
    name: str  # Its file or URL, for the list of skipped samples.
    fields: Mapping[str, Any]  # Its caption and credits, as far as they are known.
    fetch: Callable[[], bytes]  # Raises BadSampleError.


def key_number(identity: str | bytes) -> int:
    """Keys order the images, which shuffles them without a seed."""
    return int.from_bytes(hashlib.sha256(os.fsencode(identity)).digest()[:8])


def key_text(number: int) -> str:
    """A key as hex digits. WebDataset would cut a file's own name at its first dot."""
    return f"{number:016x}"


def column_name(header: str) -> str:
    name = header.strip().lower().replace(" ", "_")
    aliases = dict.fromkeys(CAPTION_COLUMNS, "caption") | {"licence": "license", "md5": "hash"}
    aliases |= dict.fromkeys(("filename", "file", "image", "path"), "file_name")
    return (aliases | {"image_url": "url"}).get(name, name)


def named_columns(headers: list[str]) -> dict[str, str]:
    """Our name for each header. Of `caption` and `text`, or the like, our own spelling wins."""
    ranked = sorted(headers, key=lambda header: column_name(header) == header.strip().lower())
    return {column_name(header): header for header in ranked}


def first_caption(given: Any) -> Any:
    """Sets such as COCO give each image a list of captions."""
    return (given[0] if isinstance(given, list) and given else given) or ""


def under_our_names(row: Mapping[str, Any]) -> dict[str, Any]:
    return {ours: row[theirs] for ours, theirs in named_columns(list(row)).items()}


def without_secrets(text: str) -> str:
    """A URL without what may be a password or a signature. Of a query, short numbers stay."""
    if "://" not in text:
        return text
    text, fragment, _ = re.sub(r"//[^/]*@", "//", text).partition("#")
    address, mark, query = text.partition("?")
    parts = [re.sub(_QUERY_PART, r"\1...", one, count=1) for one in query.split("&") if mark]
    return re.sub(r";[^/]*", ";...", address) + mark + "&".join(parts) + "#..." * bool(fragment)


def size_problem(width: int, height: int, settings: CurateConfig) -> str | None:
    if min(width, height) < settings.min_side:
        return "smaller than curate.min_side"
    if max(width, height) > settings.max_aspect * min(width, height):
        return "narrower than curate.max_aspect"
    return None
