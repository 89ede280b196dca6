"""A pilot's measured time, memory and disk, beside what they come to in its full recipe."""

from pathlib import Path
from typing import Any

from scadapter.configs.recipe import Recipe
from scadapter.data.storage.files import read_json
from scadapter.pipelines.runtime.run_files import SCALING
from scadapter.pipelines.runtime.usage import read_usage


def scaled_usage(recipe: Recipe, run: Path) -> list[tuple[str, ...]]:
    """The rows of a table, its heading first. There are none until `evaluate` has the factors."""
    path = run / "evaluate" / SCALING
    if not recipe.scale_to or not path.exists():
        return []
    full, rows = Path(recipe.scale_to).stem, list[tuple[Any, ...]]()
    for stage, (time, disk) in read_json(path).items():
        if usage := read_usage(run / stage):
            hours, on_gpus = usage.seconds / 3600, usage.gpu_seconds / 3600
            size = sum(file.stat().st_size for file in (run / stage).rglob("*")) / 1e9
            scaled = time * on_gpus, time * (hours - on_gpus), disk * size
            rows.append((stage, 60 * hours, usage.memory / 1e9, size, *scaled))
    if not rows:
        return []
    _, minutes, memory, *others = zip(*rows, strict=True)
    rows.append(("all", sum(minutes), max(memory), *map(sum, others)))
    heading = ("stage", "minutes", "peak memory GB", "disk GB")
    heading_full = f"{full}: GPU-hours", "hours without a GPU", "disk GB"
    cells = [(stage, *(f"{value:,.2f}" for value in values)) for stage, *values in rows]
    return [(*heading, *heading_full), *cells]
