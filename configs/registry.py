"""Finding a method, renderer or metric by its name, among the installed packages' entry points."""

import functools
from importlib.metadata import EntryPoints, entry_points
from typing import Annotated

from pydantic import AfterValidator

from scadapter.configs.documents import did_you_mean
from scadapter.configs.errors import UserError
from scadapter.configs.extensions import Method, Metric, Renderer


@functools.cache
def registered(kind: str) -> EntryPoints:
    return entry_points(group=f"scadapter.{kind}s")


@functools.cache
def _find[Extension](kind: type[Extension], name: str) -> Extension:
    """Only the record that is asked for is imported, so a broken package harms no other."""
    offered = registered(word := kind.__name__.lower())
    points = list(offered.select(name=name))
    if not points:
        names = ", ".join(sorted(offered.names)) or "none, so install scadapter again"
        hint = did_you_mean(name, offered.names) or " Install the package that adds it."
        raise UserError(f"There is no {word} {name:.100}. There are: {names}.{hint}")
    origins = " and ".join(point.value for point in points)
    if len(points) > 1:
        raise UserError(f"The {word} {name} is registered twice, by {origins}. Uninstall one.")
    try:
        record = points[0].load()
    except Exception as error:  # Another package's code may raise anything.
        raise UserError(f"The {word} {name} ({origins}) cannot be registered: {error}.") from error
    if not isinstance(record, kind):
        raise UserError(f"The {word} {name} ({origins}) is not a scadapter.{kind.__name__}.")
    return record


def find_method(name: str) -> Method:
    return _find(Method, name)


def find_renderer(name: str) -> Renderer:
    return _find(Renderer, name)


def find_metric(name: str) -> Metric:
    return _find(Metric, name)


MethodName = Annotated[str, AfterValidator(lambda name: find_method(name) and name)]
RendererName = Annotated[str, AfterValidator(lambda name: find_renderer(name) and name)]
MetricName = Annotated[str, AfterValidator(lambda name: find_metric(name) and name)]
