"""What a recipe's `styles` may name: a file of styles, or a folder of example folders."""

import os
import re
import unicodedata
from pathlib import Path
from typing import Any

from scadapter.configs.documents import find_document, read_document
from scadapter.configs.errors import UserError


def read_styles(name: str, beside: Path) -> dict[str, Any]:
    """The styles of a file or folder. A built-in name comes first; `./demo` means the folder."""
    folder = beside / os.path.expanduser(name)  # noqa: PTH111 - it takes any text
    try:
        path = find_document("style", name, beside)
    except UserError:
        if not folder.is_dir():
            raise
        return _from_folders(folder)
    return read_document(path)


def _from_folders(folder: Path) -> dict[str, Any]:
    """A style for each subfolder. A folder that has none is one style itself."""
    inner = [
        p for p in sorted(folder.iterdir()) if p.is_dir() and not p.name.startswith((".", "__"))
    ]
    styles: dict[str, Any] = {}
    for number, examples in enumerate(inner or [folder.resolve()], 1):
        plain = unicodedata.normalize("NFKD", examples.name).encode("ascii", "ignore").decode()
        name = "-".join(re.findall(r"[a-z0-9]+", plain.lower()))[:40] or f"style-{number}"
        styles[f"{name}-{number}" if name in (*styles, "original") else name] = {
            "examples": str(examples)
        }
    return styles
