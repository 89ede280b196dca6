"""Settings by their dotted keys."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any


def flatten(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        nested = isinstance(value, dict)
        flat |= flatten(value, f"{prefix}{key}.") if nested else {prefix + key: value}
    return flat


def leaves(value: Any) -> list[Any]:
    """Every single value in nested settings."""
    if isinstance(value, dict | list):
        return [*leaves(one) for one in (value.values() if isinstance(value, dict) else value)]
    return [value]


def matches(key: str, patterns: Iterable[str]) -> bool:
    """Whether `key` is one of `patterns`, or lies under one."""
    return any(fnmatchcase(f"{key}.", f"{pattern}.*") for pattern in patterns)


def without(tree: dict[str, Any], patterns: Iterable[str], prefix: str = "") -> dict[str, Any]:
    return {
        key: without(value, patterns, f"{prefix}{key}.") if isinstance(value, dict) else value
        for key, value in tree.items()
        if not matches(prefix + key, patterns)
    }
