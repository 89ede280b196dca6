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
PROJECTOR = "projector.safetensors"  # In `encode`: CLIP's own, so that later stages need no CLIP.
TRAINED = "weights.safetensors"  # In `adapter`.
LORA = "pytorch_lora_weights.safetensors"  # In a style's folder: the name that diffusers seeks.
STYLE = "style.json"
PICKS = "picks.json"
REJECTED = "rejected.json"
PROJECTORS = "projectors.safetensors"  # In `extractor`.
SCALING = "scaling.json"  # In a pilot's `evaluate`.
METRICS = "metrics.csv"  # In `adapter`.
TOTAL = "val_total"  # Its column for the held-out terms, weighted as in training.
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


def has_style(folder: Path) -> bool:
    """Whether a style's folder has its record, and the LoRA that the record tells of."""
    if not (folder / STYLE).exists():
        return False
    return (
        read_json(folder / STYLE)["origin"] not in ("loaded", "trained") or (folder / LORA).exists()
    )


def additions_key(stage: str) -> str:
    """The input that counts the times that a source's stage has taken in more images."""
    return f"{stage}.source additions"


def read_additions(folder: Path) -> int:
    return int(read_inputs(folder).get(additions_key(folder.name), 0))


def list_checkpoints(folder: Path) -> dict[int, Path]:
    """A stage's checkpoints by step, the oldest first."""
    paths = sorted((folder / "checkpoints").glob("step-*.safetensors"))
    return {int(path.stem.removeprefix("step-")): path for path in paths}


def best_step(folder: Path) -> int | None:
    """Of the steps that have a checkpoint, the one with the lowest held-out loss."""
    saved = list_checkpoints(folder)
    rows = [row for row in read_metrics(folder / METRICS) if TOTAL in row and row["step"] in saved]
    return int(min(rows, key=lambda row: row[TOTAL])["step"]) if rows else None


def wandb_group(run: Path) -> str:
    return read_json(run / IDENTITY)["group"]


def read_metrics(path: Path) -> list[dict[str, float]]:
    """The filled cells of each row of `metrics.csv`, without a last line that a kill cut short."""
    whole_lines = path.read_text().rpartition("\n")[0].splitlines() if path.exists() else []
    rows = csv.DictReader(whole_lines)
    return [{name: float(cell) for name, cell in row.items() if cell} for row in rows]


def sample_sheet_path(folder: Path, step: int) -> Path:
    return folder / "samples" / f"step-{step:09d}.jpg"
