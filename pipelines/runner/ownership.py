"""The one place that decides what of a run may be deleted, and that deletes it.

Only files of the kinds that a stage writes are ever deleted, and never one that the recipe reads.
"""

import contextlib
import functools
import itertools
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from scadapter.configs.errors import UserError
from scadapter.configs.keys import leaves
from scadapter.configs.recipe import Recipe
from scadapter.data.storage.files import PARTIAL
from scadapter.pipelines.runtime.run_files import MANIFEST, REPORT, SETTINGS

_STYLE = r"[a-z0-9][a-z0-9_-]*"
_RENDERED = r"(references-)?(renderings|heldout|controls|palette)-{}-\d{{4,}}"
_SOURCE_SHARD = r"train-[\d_-]+|heldout"


def _shard_files(names: str) -> str:
    return rf"({names})\.tar|index/({names})\.json|shifts/({names})\.npy|review/({names})\.\w+\.jpg"


def style_files(stage: str, style: str = _STYLE) -> str:
    """The pattern of a stage's files for one style, or for all."""
    if stage == "loras":
        files = r"style\.json|examples\.jpg|metrics\.csv|pytorch_lora_weights\.safetensors"
        return rf"{style}/({files})"
    return _shard_files(_RENDERED.format(style))


# These tell of the work, and are none.
_RECORDS = (
    r"settings\.json|error\.txt|withheld\.json|trained-on\.txt|metrics\.csv|progress/[\w-]+\.json"
    rf"|(source-\d+/)?(added-\d+/)?(plan\.(json|parquet)|files\.csv)"
    rf"|(.*/)?{re.escape(PARTIAL)}.*"
)
_CURATED = _shard_files(_SOURCE_SHARD) + r"|shards\.json|skipped\.csv|copies\.(npy|jpg)|hashes\.npy"
_WORK = {
    "curate": _CURATED + r"|picks\.(json|jpg)",
    "pairs": _CURATED + r"|splits\.json|test/(content|style)/[0-9a-f]{16}\.jpg",
    "loras": style_files("loras"),
    "triplets": style_files("triplets")
    + r"|(shards|rejected|verdicts)\.json|(sheet|verdicts)\.jpg|skipped\.csv|review\.html",
    "encode": f"{style_files('encode')}|{_shard_files(_SOURCE_SHARD)}"
    + r"|shards\.json|projector\.safetensors",
    "extractor": r"projectors\.safetensors",
    "adapter": r"checkpoints/step-\d+\.(safetensors|damaged)|samples/step-\d+\.jpg"
    r"|weights\.safetensors",
    "export": r"adapter\.safetensors|config\.json|README\.md|samples\.jpg",
    "evaluate": r"(images|artistic|photo|test)/[^/]+_stylized_[^/]+\.png|scored/\w+\.safetensors"
    r"|(metrics|scaling)\.json|(sheet|omega|artistic|photo)\.jpg|(losses|clusters)\.png",
}


def _names(folder: Path) -> Iterator[str]:
    for root, _, files in os.walk(folder):
        prefix = os.path.relpath(root, folder) + "/"
        yield from (prefix.removeprefix("./") + name for name in files)


def has_work(folder: Path, stage: str) -> bool:
    return any(map(re.compile(rf"{_WORK[stage]}|manifest\.json").fullmatch, _names(folder)))


def own_files(folder: Path, stage: str, pattern: str | None = None) -> list[Path]:
    """The files that the stage made, or those that match `pattern`, in the order to delete them.

    The manifest is first and the settings last, so a kill leaves a stage that is merely unfinished.
    """
    wanted = re.compile(rf"{pattern or f'{_WORK[stage]}|{_RECORDS}'}|manifest\.json")
    names = sorted(
        filter(wanted.fullmatch, _names(folder)), key=lambda n: (n != MANIFEST, n == SETTINGS, n)
    )
    report = folder.with_name(REPORT)
    beside = [report] if stage == "evaluate" and not pattern and report.exists() else []
    return [*beside, *(folder / name for name in names)]


def refuse_inputs(recipe: Recipe, run: Path, paths: Iterable[Path]) -> None:
    """Raise if deleting or moving one of `paths` would take away what the recipe reads."""
    inside, root = dict[Path, str](), run.resolve()
    for key, value in recipe.flat().items():
        named = (Path(one).resolve() for one in leaves(value) if str(one).startswith("/"))
        inside |= {path: key for path in named if path.is_relative_to(root) and path != root}
    for path in paths if inside else ():
        real = path.parent.resolve() / path.name
        for given, key in inside.items():
            if real.is_relative_to(given) or given.is_relative_to(real):
                raise UserError(
                    f"{key} names {given}, which would be replaced. Copy it out of the run, or "
                    f"give another --out with --from {run}."
                )


def delete(run: Path, paths: Iterable[Path]) -> None:
    """The files, and then the folders of the run that this has emptied."""
    folders: set[Path] = set()
    for path in paths:
        path.unlink(missing_ok=True)
        folders.update(itertools.takewhile(run.__ne__, path.parents))
    for folder in sorted(folders, reverse=True):
        with contextlib.suppress(OSError):
            folder.rmdir()


def describe_deletion(run: Path, paths: Iterable[Path]) -> list[str]:
    """A line for each file, or for a folder of the run that goes whole."""
    doomed, lines = set(paths), dict[str, None]()

    @functools.cache
    def goes_whole(folder: Path) -> bool:
        return all(folder / name in doomed for name in _names(folder))

    for path in sorted(doomed):
        above = reversed(list(itertools.takewhile(run.__ne__, path.parents)))
        whole = next(filter(goes_whole, above), None)
        lines[f"{whole}/" if whole else str(path)] = None
    return list(lines)
