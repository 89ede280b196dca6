"""`scadapter evaluate`: score a folder of results that any method has made."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from scadapter.configs.errors import UserError
from scadapter.configs.evaluation import DEFAULT_METRICS, MAX_PAIRS
from scadapter.configs.export import read_config
from scadapter.configs.registry import find_metric
from scadapter.data.imaging.results import ResultGrid
from scadapter.data.storage.files import write_json
from scadapter.models.loading.export import locate_export
from scadapter.pipelines.reporting.templates import figure, interval
from scadapter.pipelines.runtime.distributed import DistributedContext
from scadapter.pipelines.standins import ensure_standins
lazy from scadapter.pipelines.evaluation.scoring import GridScorer


def score_folder(
    content: Path,
    style: Path,
    stylized: Path,
    out: Path,
    metrics: Sequence[str] | None,
    size: int,
    adapter: str | None,
) -> dict[str, Any]:
    for name in metrics or ():
        find_metric(name)
    if out.suffix.lower() != ".json" or out.is_dir():
        raise UserError(f"--out is {out}. Give a file whose name ends in .json.")
    if not 16 <= size <= 2048:
        raise UserError(f"--size is {size}. It must be from 16 to 2048.")
    grid = ResultGrid.planned(content, style, stylized, MAX_PAIRS).found()
    export = locate_export(adapter) if adapter else None
    if export:
        ensure_standins([read_config(export).models.clip])
    out.parent.mkdir(parents=True, exist_ok=True)

    scores = GridScorer(
        metrics or DEFAULT_METRICS, size, DistributedContext().device, export
    ).compare(grid)
    write_json(out, scores)
    return scores


def describe_scores(scores: dict[str, Any]) -> str:
    lines = [next(iter(scores.values()))["protocol"]]
    for name, one in scores.items():
        shown = f"{figure(one['value']):>8}   {interval(one['interval'])}".rstrip()
        shown += f"   (colour transfer: {figure(one['colour_transfer'])})"
        lines.append(
            f"{name:<10}" + (shown if one["n"] else f"not computed. {one['not_computed']}")
        )
    return "\n".join(lines)
