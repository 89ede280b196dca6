"""From a recipe's name or file, and `key=value` overrides, to a checked `Recipe`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from scadapter.configs.documents import find_document, read_document, validate
from scadapter.configs.errors import UserError
from scadapter.configs.schema import Recipe, Triplets


def load_recipe(name: str, overrides: Sequence[str] = ()) -> Recipe:
    # The one section whose defaults differ from those of its class.
    document = {"triplets": {"sampling": Triplets().sampling.model_dump()}}
    for layer, folder in _layers(find_document("recipe", name), ()):
        document = _apply(document, layer, folder)
    for override in overrides:
        document = _apply(document, _parse_override(override), Path())
    for section in ("styles", "presets"):
        entries = document.get(section)
        if isinstance(entries, dict):
            document[section] = {key: value for key, value in entries.items() if value is not None}
    return validate(Recipe, document)


def dump_recipe(recipe: Recipe) -> str:
    return yaml.safe_dump(recipe.model_dump(mode="json"), sort_keys=False, allow_unicode=True)


def _layers(path: Path, children: tuple[Path, ...]) -> list[tuple[dict[str, Any], Path]]:
    """The documents that `path` extends, then its own, each with its folder."""
    if path.resolve() in children:
        raise UserError(f"{path} extends itself. Name another recipe in `extends`.")
    document = read_document(path)
    parent = document.pop("extends", None)
    if parent is None:
        return [(document, path.parent)]
    parents = _layers(
        find_document("recipe", str(parent), path.parent), (*children, path.resolve())
    )
    return [*parents, (document, path.parent)]


def _apply(document: dict[str, Any], layer: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Merge `layer` in. Naming a style file replaces all styles; a mapping changes some."""
    if isinstance(layer.get("styles"), str):
        layer = layer | {"styles": read_document(find_document("style", layer["styles"], folder))}
        document = document | {"styles": {}}
    # A top-level section whose lines are all commented out changes nothing.
    return _merge(document, {key: value for key, value in layer.items() if value is not None})


def _merge(base: Any, change: Any) -> Any:
    if isinstance(base, dict) and isinstance(change, dict):
        return base | {key: _merge(base.get(key), value) for key, value in change.items()}
    return change


def _parse_override(override: str) -> dict[str, Any]:
    """Values stay text, for the schema to read, except for `null` and `[lists]`."""
    key, equals, text = override.partition("=")
    if not equals or not key:
        raise UserError(f"Cannot read {override!r}. Write a setting as key=value.")
    value: Any = None if text == "null" else text
    if text.startswith("[") and text.endswith("]"):
        value = [item.strip(" '\"") for item in text[1:-1].split(",") if item.strip()]
    for part in reversed(key.split(".")):
        value = {part: value}
    return value
