"""A user's text file with a key on each line."""

from pathlib import Path

from scadapter.configs.errors import UserError

_MAX_BYTES = 100e6  # Millions of keys.


def read_keys(path: Path) -> set[str]:
    """Empty lines, and all after a `#`, are left out."""
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise UserError(f"{path} is over {_MAX_BYTES / 1e6:.0f} MB, so it is no list of keys.")
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {str(error.strerror).lower()}.") from None
    return {line.partition("#")[0].strip() for line in lines} - {""}
