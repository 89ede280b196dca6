"""Read a YAML file and check it against a schema, with errors that say what to change."""

import difflib
import os
import typing
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ValidationError

from scadapter.configs.errors import UserError

MAX_BYTES, MAX_DEPTH, _MAX_VALUES = 1_000_000, 20, 100_000
_AS_TEXT = ("int", "float", "bool", "timestamp", "binary")


class _Loader(yaml.SafeLoader):
    """Refuses a key given twice, of which PyYAML would keep the last without a word."""

    _depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        """It also refuses what would nest too deeply, or through aliases grow too large."""
        self._depth, mark = self._depth + 1, self.peek_event().start_mark
        is_alias = self.check_event(yaml.AliasEvent)
        node: Any = super().compose_node(parent, index) if self._depth <= MAX_DEPTH else None
        self._depth -= 1
        if node and not is_alias:
            pairs = node.value if isinstance(node, yaml.MappingNode) else [node.value]
            inner = [] if isinstance(node, yaml.ScalarNode) else [*pair for pair in pairs]
            node.count = 1 + sum(one.count for one in inner)
            node.depth = 1 + max((one.depth for one in inner), default=0)
        # An alias within its own anchor has no count yet.
        if not hasattr(node, "count") or node.count > _MAX_VALUES or node.depth > MAX_DEPTH:
            problem = f"it nests over {MAX_DEPTH} deep, or has over {_MAX_VALUES:,} values"
            raise yaml.MarkedYAMLError(None, None, problem, mark)
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode) or not key.tag.endswith(
                (":str", ":merge", *_AS_TEXT)
            ):
                raise yaml.MarkedYAMLError(None, None, "a key must be a name", key.start_mark)
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(None, None, f"{key.value} is set twice", key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


# YAML 1.1 would read a time limit of 12:00:00 as 43200, 010 as 8 and `no` as false.
# All values stay text, for the schema to read.
for _tag in _AS_TEXT:
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", _Loader.construct_yaml_str)


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(word[:200], list(choices), n=1, cutoff=0.5)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def find_document(kind: str, name: str, beside: Path = Path()) -> Path:
    """The built-in file of this `kind` ("recipe", "style", "cluster") and name, or a user's."""
    built_in = {path.stem: path for path in (Path(__file__).parent / f"{kind}s").glob("*.yaml")}
    path = built_in.get(name, beside / os.path.expanduser(name))  # noqa: PTH111
    if not os.path.isfile(path):  # noqa: PTH113 - it takes any text
        raise UserError(
            f"{name:.200} is neither a file nor a built-in {kind} ({', '.join(sorted(built_in))})."
            + did_you_mean(name, built_in)
        )
    return path


def read_document(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path} is over 1 MB, so it is not a settings file.")
    document = parse_yaml(path.read_bytes(), str(path))
    if not isinstance(document, dict):
        raise UserError(f"{path} should hold lines of the form `key: value`.")
    return document


def parse_yaml(text: str | bytes, path: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{path}{line} is not valid YAML: {error.problem!s:.200}.") from None
    except yaml.YAMLError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def validate[Model: BaseModel](schema: type[Model], document: Mapping[str, Any]) -> Model:
    try:
        return schema.model_validate(document)
    except ValidationError as error:
        problems = [_describe(schema, problem) for problem in error.errors()]
        raise UserError("\n".join(dict.fromkeys(problems[:8]))) from None


def _describe(schema: type[BaseModel], problem: Mapping[str, Any]) -> str:
    path = [str(part) for part in problem["loc"] if part != "[key]"]
    key = ".".join(path)[:200]
    if problem["type"] == "extra_forbidden":
        value = problem["input"]
        if isinstance(value, dict) and value:  # A misspelt section: name the key that was meant.
            key += f".{next(iter(value))!s:.100}"
        return f"Unknown key {key}." + _suggest(schema, path, key)
    if problem["type"] == "missing":
        return f"{key} is missing. Set it."
    if problem["type"] == "value_error":  # The value is not shown: it may be a secret.
        return f"{key} {problem['ctx']['error']}.".strip()
    message = "should be a section of keys" if problem["type"] == "model_type" else problem["msg"]
    shown = problem["input"]
    value = "" if isinstance(shown, dict | list) else f" (got {shown!r:.100})"
    return f"{key}: {message.split(', unable')[0]}{value}."


def _suggest(schema: type[BaseModel], path: list[str], key: str) -> str:
    known = _keys(schema, path)
    same_name = [name for name in known if name.endswith(f".{key}")]
    return f" Did you mean {' or '.join(same_name)}?" if same_name else did_you_mean(key, known)


def _keys(schema: type[BaseModel], path: list[str]) -> list[str]:
    """Every dotted key of `schema`. Under a mapping, the entry that `path` names."""
    keys = []
    for name, field in schema.model_fields.items():
        inner, prefix, rest = field.annotation, name, path[1:]
        if typing.get_origin(inner) is dict and path[:1] == [name] and rest:
            inner, prefix, rest = typing.get_args(inner)[1], f"{name}.{rest[0]}", rest[1:]
        keys.append(prefix)
        if isinstance(inner, type) and issubclass(inner, BaseModel):
            keys += [f"{prefix}.{key}" for key in _keys(inner, rest)]
    return keys
