"""`scadapter evaluate`: score a folder of results that any method has made."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from scadapter.configs.documents import did_you_mean
from scadapter.configs.errors import UserError
from scadapter.configs.export import read_config
from scadapter.configs.schema import MAX_PAIRS
from scadapter.data.files import write_json
from scadapter.data.results import Grid
from scadapter.models.export import locate_export
from scadapter.models.metrics.catalogue import METRICS
from scadapter.pipelines.running.team import Team
from scadapter.pipelines.standins import provide
from scadapter.pipelines.templates import figure, interval
lazy from scadapter.pipelines.evaluation.scoring import Scorer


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
        if name not in METRICS:
            known = ", ".join(METRICS)
            raise UserError(
                f"There is no metric {name}. There are: {known}." + did_you_mean(name, METRICS)
            )
    if out.suffix.lower() != ".json" or out.is_dir():
        raise UserError(f"--out is {out}. Give a file whose name ends in .json.")
    if not 16 <= size <= 2048:
        raise UserError(f"--size is {size}. It must be from 16 to 2048.")
    grid = Grid.planned(content, style, stylized, MAX_PAIRS).found()
    export = locate_export(adapter) if adapter else None
    if export:
        provide([read_config(export).models.clip])
    out.parent.mkdir(parents=True, exist_ok=True)

    scores = Scorer(metrics or list(METRICS), size, Team().device, export).score(grid)
    write_json(out, scores)
    return scores


def describe_scores(scores: dict[str, Any]) -> str:
    lines = [next(iter(scores.values()))["protocol"]]
    for name, one in scores.items():
        shown = f"{figure(one['value']):>8}   {interval(one['interval'])}".rstrip()
        lines.append(
            f"{name:<10}" + (shown if one["n"] else f"not computed. {one['not_computed']}")
        )
    return "\n".join(lines)
