"""The names of a run's own files, and the records in them that any stage may read."""

import csv
from pathlib import Path
from typing import Any

from scadapter.configs.recipe import Recipe
from scadapter.data.storage.files import read_json

RUN_CONFIG, IDENTITY, REPORT = "config.yaml", "run.json", "report.html"
PREFLIGHT, PASSED = "preflight", "passed.txt"  # A folder, and the findings in it.
COMPILED = "compile-cache"
SETTINGS, MANIFEST, ERROR = "settings.json", "manifest.json", "error.txt"  # In each stage's folder.
WITHHELD, TRAINED_ON = "withheld.json", "trained-on.txt"  # In that of a stage that trains.
PROJECTORS = "projectors.safetensors"  # In `extractor`.
SCALING = "scaling.json"  # In a pilot's `evaluate`.
METRICS = "metrics.csv"  # In `adapter`.
# Its columns for the learning score: the loss under shuffled references, the share by which the
# right ones lower it, and that share's standard error.
SHUFFLED, GAIN, GAIN_ERROR = "val_shuffled", "reference_gain", "reference_gain_error"


def is_source_in_use(recipe: Recipe, run: Path) -> bool:
    """Whether the first stage after those that curate the sources has begun."""
    return (run / recipe.stages[len(recipe.sources)] / SETTINGS).exists()


def read_counts(run: Path, stage: str) -> dict[str, Any]:
    return read_json(run / stage / MANIFEST)["counts"]


def read_inputs(folder: Path) -> dict[str, str]:
    return read_json(folder / SETTINGS)["inputs"]


def list_checkpoints(folder: Path) -> dict[int, Path]:
    """A stage's checkpoints by step, the oldest first."""
    paths = sorted((folder / "checkpoints").glob("step-*.safetensors"))
    return {int(path.stem.removeprefix("step-")): path for path in paths}


def wandb_group(run: Path) -> str:
    return read_json(run / IDENTITY)["group"]


def read_metrics(path: Path) -> list[dict[str, float]]:
    """The filled cells of each row of `metrics.csv`, without a last line that a kill cut short."""
    whole_lines = path.read_text().rpartition("\n")[0].splitlines() if path.exists() else []
    rows = csv.DictReader(whole_lines)
    return [{name: float(cell) for name, cell in row.items() if cell} for row in rows]


def sample_sheet_path(folder: Path, step: int) -> Path:
    return folder / "samples" / f"step-{step:09d}.jpg"
