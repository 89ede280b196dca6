"""From a recipe's name or file, and `key=value` overrides, to a checked `Recipe`."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from scadapter.configs.documents import (
    MAX_DEPTH,
    find_document,
    parse_yaml,
    read_document,
    validate,
)
from scadapter.configs.errors import UserError
from scadapter.configs.export import CONFIG, read_start
from scadapter.configs.locations import STANDIN
from scadapter.configs.recipe import Recipe, recipe_schema
from scadapter.configs.registry import registered
from scadapter.configs.styles import read_styles
from scadapter.configs.triplets import TripletsConfig

_MAX_LAYERS = 200


def load_recipe(name: str, overrides: Sequence[str | Mapping[str, Any]] = ()) -> Recipe:
    """An override is `key=value`, or a mapping from keys, which may be dotted, to values."""
    document: dict[str, Any] = {}
    for layer, folder in _layers(find_document("recipe", name), ()):
        document = _apply(document, layer, folder)
    for override in overrides:
        given = [parse_override(override)] if isinstance(override, str) else _nested(override)
        for layer in given:
            document = _apply(document, layer, Path())
    # The one section whose defaults differ from those of its class.
    defaults = {"triplets": {"sampling": TripletsConfig().sampling.model_dump()}}
    return _checked(_merge(_merge(defaults, _inherited(document)), document))


def _inherited(document: dict[str, Any]) -> dict[str, Any]:
    """A recipe that names no backbone takes what it leaves out from `adapter.init`."""
    adapter: Any
    adapter, models = document.get("adapter"), document.get("models") or {}
    is_sound = isinstance(adapter, dict) and isinstance(models, dict)
    if not is_sound or "init" not in adapter or "backbone" in models:
        return {}
    if (
        not isinstance(adapter["init"], str)
        or not (Path(adapter["init"]).expanduser() / CONFIG).is_file()
    ):
        raise UserError(
            "Set adapter.init to the folder of an export, such as runs/sd15/export. One on the hub "
            "must first be fetched, with `hf download NAME --local-dir FOLDER`."
        )
    config = read_start(Path(adapter["init"]).expanduser()).model_dump(mode="json")
    taken = {key: config[key] for key in ("models", "resolution", "sampling", "presets")}
    return taken | {
        "adapter": {"network": config["network"]},
        # A stand-in for CLIP reads no text.
        "curate": {"picks": {"zero_shot": not config["models"]["clip"].startswith(STANDIN)}},
        "extractor": {
            "content": config["content_source"],
            "patch_statistics": config["patch_statistics"],
        },
        "triplets": {"sampling": {"control": config["sampling"]["control"]}},
    }


def change_recipe(recipe: Recipe, change: dict[str, Any], folder: Path) -> Recipe:
    """`recipe` with the part of a recipe that a file in `folder` holds."""
    document = recipe.document()
    for layer, origin in _extended(change, folder):
        document = _apply(document, layer, origin)
    return _checked(document)


def _checked(document: dict[str, Any]) -> Recipe:
    for section in ("styles", "presets"):
        entries = document.get(section)
        if isinstance(entries, dict):
            document[section] = {key: value for key, value in entries.items() if value is not None}
    if isinstance(document.get("triplets"), dict) and document["triplets"].get("source"):
        document["styles"] = {}  # Ready-made triplets take their place.
    named = {str(document.get("method", Recipe.model_fields["method"].default)), *document}
    methods = (named - Recipe.model_fields.keys()) & registered("method").names
    return validate(recipe_schema(frozenset(methods)), document)


def dump_recipe(recipe: Recipe | dict[str, Any]) -> str:
    document = recipe.document() if isinstance(recipe, Recipe) else recipe
    return yaml.safe_dump(document, sort_keys=False, allow_unicode=True)


def _layers(path: Path, children: tuple[Path, ...]) -> list[tuple[dict[str, Any], Path]]:
    """The documents that `path` extends, then its own, each with its folder."""
    if path.resolve() in children:
        raise UserError(f"{path} extends itself. Name another recipe in `extends`.")
    layers = len(children) < MAX_DEPTH and _extended(
        read_document(path), path.parent, (*children, path.resolve())
    )
    if not layers:
        raise UserError(f"{path} is at the end of over {MAX_DEPTH} recipes that extend each other.")
    return layers


def _extended(
    document: dict[str, Any], folder: Path, children: tuple[Path, ...] = ()
) -> list[tuple[dict[str, Any], Path]]:
    parents = document.get("extends") or []
    paths = [
        find_document("recipe", str(parent), folder)
        for parent in (parents if isinstance(parents, list) else [parents])
    ]
    own = {key: value for key, value in document.items() if key != "extends"}
    layers = []
    for path in paths:
        layers += _layers(path, children)
        if len(layers) > _MAX_LAYERS:
            raise UserError(f"With {path}, `extends` brings in over {_MAX_LAYERS} recipes.")
    return [*layers, (own, folder)]


def _apply(document: dict[str, Any], layer: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Merge `layer` in. Naming a file or folder of styles replaces all; a mapping changes some."""
    if isinstance(layer.get("styles"), str):
        layer = layer | {"styles": read_styles(layer["styles"], folder)}
        document = document | {"styles": {}}
    # A top-level section whose lines are all commented out changes nothing.
    return _merge(document, {key: value for key, value in layer.items() if value is not None})


def _merge(base: Any, change: Any) -> Any:
    if isinstance(base, dict) and isinstance(change, dict):
        return base | {key: _merge(base.get(key), value) for key, value in change.items()}
    return change


def parse_override(override: str) -> dict[str, Any]:
    """Values stay text, for the schema to read, except for `null`, `[lists]` and `{mappings}`."""
    key, equals, text = override.partition("=")
    if not equals or not key:
        raise UserError(f"Cannot read {override!r:.200}. Write a setting as key=value.")
    value: Any = None if text == "null" else text
    if os.path.exists(text):  # noqa: PTH110 - it takes any text
        pass  # A path that exists is a path, whatever it looks like.
    elif re.match(r"(\[.*)?{\s*[\"']?[\w-]+[\"']?\s*:", text) and text.endswith(("}", "]")):
        # Hydra leaves out the space after a key. Quoted text stays as it is.
        key_or_text = r"""\"[^"]*"|'[^']*'|([{,]\s*[\w-]+:)(?! |//)"""
        spaced = re.sub(key_or_text, lambda match: match[0] + " " * bool(match[1]), text)
        value = parse_yaml(spaced, f"The value of {key:.200}")
    elif text.startswith("[") and text.endswith("]"):
        value = [item.strip(" '\"") for item in text[1:-1].split(",") if item.strip()]
    return _under(key.lstrip("+"), value)


def _nested(overrides: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Paths become text, and tuples lists, as in a file."""
    plain = json.loads(json.dumps(dict(overrides), default=str))
    return [_under(key, value) for key, value in plain.items()]


def _under(key: str, value: Any) -> dict[str, Any]:
    if key.count(".") >= MAX_DEPTH:
        raise UserError(f"Unknown key {key:.200}.")
    for part in reversed(key.split(".")):
        value = {part: value}
    return value
