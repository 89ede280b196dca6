"""Short signatures of the files that stages read, by which a change in them is noticed."""

import contextlib
import hashlib
import os
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from pathlib import Path

from scadapter.configs.errors import UserError
from scadapter.configs.export import WEIGHTS
from scadapter.configs.locations import cache_folder, local_path
from scadapter.configs.recipe import Recipe
from scadapter.configs.sources import CurateConfig
from scadapter.data.imaging.images import walk_files
from scadapter.data.seeds import derive_seed
from scadapter.data.sources.folder import other_caption_files, source_files
from scadapter.data.sources.key_list import read_keys
from scadapter.data.storage.files import write_bytes
from scadapter.data.storage.remote import file_sha256
from scadapter.models.loading.weight_files import locate_model
from scadapter.pipelines.runner.inputs import WARM, needed_models
from scadapter.pipelines.runner.planning import Stage
lazy from scadapter.data.sources.source import find_source
lazy from scadapter.data.sources.triplets import list_triplets

_SAMPLE = 4096  # Bytes.
_WEIGHTS = (".safetensors", ".bin", ".th", ".pt", ".pth", ".ckpt")
_known_sources: ContextVar[dict[str, str | None]] = ContextVar("known_sources")


def signatures(recipe: Recipe, stage: Stage) -> dict[str, str]:
    """What the stage's inputs, other than its sources, hold now, under the keys that name them.

    Inputs that are not at hand are left out: a finished stage does not need them any more.
    """
    found: dict[str, str | None] = {}
    weights: dict[str, str | None] = {}
    for role, location in needed_models(recipe, [stage]).items():
        if stage.depends_on(recipe, f"models.{role}"):
            found[f"models.{role}"] = _model_signature(role, location)
            weights[f"models.{role}"] = location
    if stage.name == "loras":
        for name, style in recipe.styles.items():
            weights[f"styles.{name}.lora"] = style.lora
            for key, given in (("lora", style.lora), ("examples", style.examples)):
                if given and (path := local_path(given)):
                    found[f"styles.{name}.{key}"] = _digest(
                        [path], source_files if key == "examples" else walk_files
                    )
    if stage.name == "triplets" and recipe.triplets.source:
        found["triplets.source"] = _triplets_signature(recipe.triplets.source)
    if stage.name == "triplets" and recipe.triplets.reject:
        with contextlib.suppress(UserError):
            keys = read_keys(Path(recipe.triplets.reject))
            found["triplets.reject"] = f"{len(keys)} keys, {derive_seed(sorted(keys)):x}"
    if stage.name in WARM and (path := local_path(recipe.adapter.init or "")):
        found["adapter.init"] = _digest([path / WEIGHTS if path.is_dir() else path])
        weights["adapter.init"] = recipe.adapter.init
    if stage.name == "evaluate":
        if path := local_path(recipe.evaluate.clusters or ""):
            found["evaluate.clusters"] = _digest([path], source_files)
        for name, folders in recipe.evaluate.protocols.items():
            for key, given in folders:
                found[f"evaluate.{name}.{key}"] = _digest(
                    [local_path(given) or Path(given)], source_files
                )
    for key, named in weights.items():  # A stand-in and a hub commit never change.
        if named and named.startswith("/"):
            found[f"{key} weights"] = _weights_signature(Path(named))
    return {key: value for key, value in found.items() if value}


def _weights_signature(path: Path) -> str | None:
    """Every byte counts, since a fine-tune may leave any part of a file as it was."""
    files = [path / name for name in walk_files(path)] if path.is_dir() else [path]
    digests = [_remembered_sha256(one) for one in files if one.suffix in _WEIGHTS and one.is_file()]
    return f"{derive_seed(digests):x}" if digests else None


def _remembered_sha256(path: Path) -> str:
    """A file of gigabytes is read once, and again only when it has been written."""
    status = path.stat()
    state = derive_seed(str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    note = cache_folder() / "digests" / f"{state:x}"
    if note.exists():
        return note.read_text()
    digest = file_sha256(path)
    with contextlib.suppress(OSError):  # The cache may be read-only.
        write_bytes(note, digest.encode())
    return digest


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
    token = _known_sources.set(_known_sources.get({}))
    try:
        yield
    finally:
        _known_sources.reset(token)


def joined_signature(settings: CurateConfig) -> str | None:
    """That of all the local sources."""
    found = [source_signature(part) for part in settings.parts if local_path(part.location)]
    return "; ".join(map(str, found)) if all(found) else None


def source_signature(part: CurateConfig) -> str | None:
    known = _known_sources.get({})
    if part.location not in known:
        known[part.location] = _read_source(part)
    return known[part.location]


def _read_source(settings: CurateConfig) -> str | None:
    if not local_path(settings.location):
        return None
    try:
        paths = list(map(Path, find_source(settings).files))
    except UserError:
        return None
    more = _digest(filter(Path.is_dir, paths), other_caption_files)
    return " + ".join(filter(None, [_digest(paths, source_files), more])) or None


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
