"""How each method is trained: a file named after it, with a class `Module`."""

import importlib

from scadapter.pipelines.training.module import MethodModule


def module_class(method: str) -> type[MethodModule]:
    return importlib.import_module(f"{__name__}.{method.replace('-', '_')}").Module
