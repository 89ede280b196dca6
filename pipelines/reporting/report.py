"""`report.html`, one page that needs no other file, and the same in W&B."""

from collections.abc import Sequence

from PIL import Image

from scadapter.configs.loading import dump_recipe
from scadapter.configs.locations import STANDIN
from scadapter.data.imaging.images import to_jpeg
from scadapter.data.imaging.sheets import contact_sheet, thumbnail_side, with_inset
from scadapter.data.storage.files import write_bytes
from scadapter.models.inference.pipeline import SCAdapterPipeline
from scadapter.pipelines.evaluation.held_out import EXTRACTORS
from scadapter.pipelines.evaluation.inputs import unused_metrics
from scadapter.pipelines.evaluation.protocols import EvaluationProtocol, FolderPairs
from scadapter.pipelines.evaluation.scores import Score
from scadapter.pipelines.reporting.charts import plot_losses
from scadapter.pipelines.reporting.paper import paper_figures
from scadapter.pipelines.reporting.pilot import scaled_usage
from scadapter.pipelines.reporting.templates import inline, render_template
from scadapter.pipelines.reporting.verdict import judge_adapter
from scadapter.pipelines.runtime.context import Context
from scadapter.pipelines.runtime.run_files import METRICS, REPORT, read_metrics

_CONTENTS, _STYLES = 6, 8  # Shown of each protocol.
_OMEGAS = (0.0, 0.25, 0.5, 0.75, 1.0)
# Each picture's file in the run, its name in W&B, and its heading and caption in the report.
_PICTURES = [
    ("evaluate/artistic.jpg", "artistic", "Artistic transfer", "Contents down, styles across."),
    ("evaluate/photo.jpg", "photo", "Photo-realistic transfer", "Contents down, styles across."),
    ("evaluate/sheet.jpg", "transfers", "Held-out transfers", "Training saw none of these images."),
    ("evaluate/omega.jpg", "omega", "Omega", "From the content's own style to the reference's."),
    ("evaluate/clusters.png", "clusters", "Style clusters", "Each point is an image."),
    ("evaluate/losses.png", "losses", "Losses", "Held-out losses are under fixed noise."),
    ("triplets/sheet.jpg", "renderings", "Training triplets", "A red line marks a rejected one."),
]


def draw_sheets(
    context: Context, protocols: Sequence[EvaluationProtocol], pipe: SCAdapterPipeline
) -> None:
    side = thumbnail_side(context.recipe.resolution)
    for protocol in protocols:
        name = "sheet" if protocol is protocols[0] else protocol.name
        write_bytes(context.folder / f"{name}.jpg", to_jpeg(_grid(protocol, side), 90))
    if not context.recipe.evaluate.baseline:
        shown = protocols[min(1, len(protocols) - 1)]
        write_bytes(context.folder / "omega.jpg", to_jpeg(_sweep(context, shown, pipe, side), 90))
    plot_losses(read_metrics(context.run / "adapter" / METRICS), context.folder / "losses.png")


def write_report(context: Context, scores: dict[str, Score]) -> None:
    paper = paper_figures(context.recipe, scores)
    verdict = judge_adapter(context.recipe, context.run)
    context.tracker.summarise({"verdict": verdict.level, "verdict_reason": verdict.reason})
    pictures = [(context.run / one[0], *one[1:]) for one in _PICTURES]
    pictures = [picture for picture in pictures if picture[0].exists()]
    page = render_template(
        REPORT,
        name=context.run.name,
        stand_in=context.recipe.models.backbone.startswith(STANDIN),
        baseline=context.recipe.evaluate.baseline,
        verdict=verdict,
        usage=scaled_usage(context.recipe, context.run),
        remark=unused_metrics(context.recipe),
        extractors=EXTRACTORS,
        scores=scores,
        paper=paper,
        pictures=[(heading, caption, inline(path)) for path, _, heading, caption in pictures],
        recipe=dump_recipe(context.recipe),
    )
    write_bytes(context.run / REPORT, page.encode(errors="replace"))
    columns = (
        "score",
        "value",
        "n",
        "method",
        "low",
        "high",
        "paper",
        "protocol",
        "colour_transfer",
    )
    rows = [
        (
            *(name, one["value"], one["n"], one.get("not_computed", one["method"])),
            *(one["interval"] or (None, None)),
            *(paper.get(name), one["protocol"], one.get("colour_transfer")),
        )
        for name, one in scores.items()
    ]
    context.tracker.table("scores", columns, rows)
    for path, name, *_ in pictures:
        context.tracker.image(name, path)


def _grid(protocol: EvaluationProtocol, side: int) -> Image.Image:
    rows: list[list[Image.Image | None]] = []
    shared = isinstance(protocol, FolderPairs)  # Whether all contents have the same references.
    count = _STYLES if shared else None
    for row in range(min(_CONTENTS, len(protocol.contents))):
        references = [picture.full() for picture in protocol.references(row)[:count]]
        results = protocol.results(row, count)
        if not shared:
            results = list(map(with_inset, results, references, strict=True))
        elif not rows:
            rows.append([None, *references])
        rows.append([protocol.content(row).full(), *results])
    return contact_sheet(rows, () if shared else ["content", *protocol.styles], side)


def _sweep(
    context: Context, protocol: EvaluationProtocol, pipe: SCAdapterPipeline, side: int
) -> Image.Image:
    rows, preset = [], context.recipe.evaluate.preset
    for row in range(min(3, len(protocol.contents))):
        content, references = protocol.content(row), protocol.references(row)
        style = references[(row + 1) % len(references)]
        results = [pipe(content, style, omega=omega, preset=preset).images[0] for omega in _OMEGAS]
        rows.append([content.full(), *results, style.full()])
    return contact_sheet(rows, ["content", *map(str, _OMEGAS), "reference"], side)
