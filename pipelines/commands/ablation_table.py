"""An ablation's one table: as text, CSV, a page with pictures, and in W&B."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

from scadapter.configs.locations import STANDIN
from scadapter.data.imaging.images import to_jpeg
from scadapter.data.imaging.sheets import contact_sheet, thumbnail_side
from scadapter.data.seeds import derive_seed
from scadapter.data.storage.files import read_json, write_bytes, write_csv
from scadapter.pipelines.commands.ablation import Ablation, Trial
from scadapter.pipelines.evaluation.protocols import protocols_of
from scadapter.pipelines.reporting.paper import paper_figures
from scadapter.pipelines.reporting.templates import figure, inline, render_template
from scadapter.pipelines.runtime.context import Context
from scadapter.pipelines.runtime.run_files import wandb_group
from scadapter.pipelines.runtime.tracking import WandbTracker

_SHOWN = 8  # Pairs on the sheet.
# These come from each variant's own extractors, or do not depend on the variant.
_LEFT_OUT = ("/cs", "/ss", "_clip", "silhouette_style", "retrieval_content")


class Cell(NamedTuple):
    variant: str
    score: str
    mean: float
    deviation: float | None  # Between seeds.
    seeds: int
    paper: float | None

    def __str__(self) -> str:
        deviation = f" ± {figure(self.deviation)}" if self.deviation is not None else ""
        return figure(self.mean) + deviation + (f" (paper: {self.paper})" if self.paper else "")


def write_table(ablation: Ablation) -> str:
    """Write the table in each form, and return it as Markdown."""
    variants: dict[str, list[Trial]] = {}
    for trial in ablation.trials:
        variants.setdefault(trial.variant, []).append(trial)
    cells, missing = _cells(variants)
    columns = list(dict.fromkeys(cell.score for cell in cells))
    text = {(cell.variant, cell.score): str(cell) for cell in cells}
    header = ["variant", "seeds", *columns]
    rows = [
        [name, str(len(trials)), *(text.get((name, column), "") for column in columns)]
        for name, trials in variants.items()
    ]
    folder, base = ablation.folder, ablation.base
    write_csv(folder / "table.csv", [Cell._fields, *cells])
    _draw_sheet(ablation, [trials[0] for trials in variants.values()])
    page = render_template(
        "ablation.html",
        name=base.run.name,
        stand_in=base.recipe.models.backbone.startswith(STANDIN),
        header=header,
        rows=rows,
        missing=missing,
        sheet=inline(folder / "sheet.jpg"),
    )
    write_bytes(folder / "report.html", page.encode(errors="replace"))
    group, tracker = wandb_group(base.run), WandbTracker()
    tracker.start(base.recipe, base.run, group, "ablation", f"{derive_seed(group):x}")
    tracker.table("ablation", Cell._fields, cells)
    tracker.image("variants", folder / "sheet.jpg")
    tracker.finish()
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _cells(variants: dict[str, list[Trial]]) -> tuple[list[Cell], dict[str, str]]:
    """The table's cells, and for each missing score the reason why it was not computed."""
    cells, missing = [], {}
    for variant, trials in variants.items():
        scores = [read_json(trial.run / "evaluate" / "metrics.json") for trial in trials]
        paper = paper_figures(trials[0].recipe, scores[0])
        for name in (name for name in scores[0] if not name.endswith(_LEFT_OUT)):
            if reasons := [
                one[name]["not_computed"] for one in scores if one[name]["value"] is None
            ]:
                missing[name] = reasons[0]
                continue
            values = [one[name]["value"] for one in scores]
            deviation = statistics.stdev(values) if len(values) > 1 else None
            mean = statistics.fmean(values)
            cells.append(Cell(variant, name, mean, deviation, len(values), paper.get(name)))
    return cells, missing


def _draw_sheet(ablation: Ablation, trials: Sequence[Trial]) -> None:
    """A column for each variant, on the first of the user's protocols if there is one."""
    every = [protocols_of(Context(trial.recipe, trial.run, "evaluate")) for trial in trials]
    shown = [protocols[min(1, len(protocols) - 1)] for protocols in every]
    rows = []
    for row in range(min(_SHOWN, len(shown[0].contents))):
        column = (row + 1) % min(len(protocol.styles) for protocol in shown)
        inputs = shown[0].content(row), shown[0].references(row)[column]
        results = [protocol.results(row, column + 1)[column] for protocol in shown]
        rows.append([*(picture.full() for picture in inputs), *results])
    side = thumbnail_side(ablation.base.recipe.resolution)
    sheet = contact_sheet(rows, ["content", "style", *(trial.variant for trial in trials)], side)
    write_bytes(ablation.folder / "sheet.jpg", to_jpeg(sheet, 90))
