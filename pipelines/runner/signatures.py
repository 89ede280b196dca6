"""Short signatures of the files that stages read, by which a change in them is noticed."""

import contextlib
import hashlib
import os
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from pathlib import Path

from scadapter.configs.errors import UserError
from scadapter.configs.export import WEIGHTS
from scadapter.configs.locations import local_path
from scadapter.configs.recipe import Recipe
from scadapter.configs.sources import CurateConfig
from scadapter.data.imaging.images import walk_files
from scadapter.data.seeds import derive_seed
from scadapter.data.sources.folder import source_files
from scadapter.models.loading.weight_files import locate_model
from scadapter.pipelines.runner.inputs import WARM, needed_models
from scadapter.pipelines.runner.planning import Stage
lazy from scadapter.data.sources.source import find_source
lazy from scadapter.data.sources.triplets import list_triplets

_SAMPLE = 4096  # Bytes.
_known_sources: ContextVar[dict[str, str | None]] = ContextVar("known_sources")


def signatures(recipe: Recipe, stage: Stage) -> dict[str, str]:
    """What the stage's inputs hold now, under the keys that name them.

    Inputs that are not at hand are left out: a finished stage does not need its source any more.
    """
    found: dict[str, str | None] = {}
    for role, location in needed_models(recipe, [stage]).items():
        found[f"models.{role}"] = _model_signature(role, location)
    if stage.name in recipe.sources:
        found[f"{stage.name}.source"] = _source_signature(recipe.sources[stage.name])
    if stage.name == "loras":
        for name, style in recipe.styles.items():
            for key, given in (("lora", style.lora), ("examples", style.examples)):
                if given and (path := local_path(given)):
                    found[f"styles.{name}.{key}"] = _digest(
                        [path], source_files if key == "examples" else walk_files
                    )
    if stage.name == "triplets" and recipe.triplets.source:
        found["triplets.source"] = _triplets_signature(recipe.triplets.source)
    if stage.name in WARM and (path := local_path(recipe.adapter.init or "")):
        found["adapter.init"] = _digest([path / WEIGHTS if path.is_dir() else path])
    if stage.name == "evaluate":
        if path := local_path(recipe.evaluate.clusters or ""):
            found["evaluate.clusters"] = _digest([path], source_files)
        for name, folders in recipe.evaluate.protocols.items():
            for key, given in folders:
                found[f"evaluate.{name}.{key}"] = _digest(
                    [local_path(given) or Path(given)], source_files
                )
    return {key: value for key, value in found.items() if value}


def _model_signature(role: str, location: str) -> str | None:
    if path := local_path(location):
        return _digest([path])
    try:
        path = locate_model(role, location, download=False)
    except UserError:
        return None
    return path.name if path.is_dir() else _digest([path])  # A folder is named after its commit.


@contextlib.contextmanager
def sources_read_once() -> Iterator[None]:
    """Keep each source's signature, or every run of an ablation would open all of its images."""
    token = _known_sources.set({})
    try:
        yield
    finally:
        _known_sources.reset(token)


def _source_signature(settings: CurateConfig) -> str | None:
    known, parts = _known_sources.get({}), settings.parts
    for part in parts:
        if part.location not in known:
            known[part.location] = _read_source(part)
    found = [known[part.location] for part in parts if local_path(part.location)]
    return "; ".join(map(str, found)) if all(found) else None


def _read_source(settings: CurateConfig) -> str | None:
    if not local_path(settings.location):
        return None
    try:
        return _digest(map(Path, find_source(settings).files), source_files)
    except UserError:
        return None


def _triplets_signature(location: str) -> str | None:
    try:
        folder, triplets = list_triplets(location)
    except UserError:
        return None
    names = sorted({*triplet[:3] for triplet in triplets})
    return f"{_digest([folder], lambda _: names)}, {derive_seed(sorted(triplets)):x}"


def _digest(
    paths: Iterable[Path], listing: Callable[[Path], Iterable[str]] = walk_files
) -> str | None:
    """Hash the names, sizes and middles of files. Not their times, which copying changes."""
    digest, count = hashlib.sha256(), 0
    for path in paths:
        for name in listing(path) if path.is_dir() else [""]:
            try:
                with (path / name).open("rb") as file:
                    size = file.seek(0, os.SEEK_END)
                    # Caption tables are read whole: one word may be all that changed.
                    whole = name.lower().endswith((".csv", ".jsonl"))
                    file.seek(0 if whole else max(0, size - _SAMPLE) // 2)
                    digest.update(os.fsencode(f"{name}\0{size}\0"))
                    digest.update(file.read(-1 if whole else _SAMPLE))
                    count += 1
            except OSError:
                continue
    return f"{count} files, {digest.hexdigest()[:16]}" if count else None
