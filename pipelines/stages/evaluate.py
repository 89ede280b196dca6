"""Make each protocol's pictures with the export, score them, and report."""

import functools
import logging
from typing import Any

from scadapter.configs.export import WEIGHTS, read_config
from scadapter.configs.registry import find_method
from scadapter.data.seeds import derive_seed
from scadapter.data.storage.files import atomic, remove, write_bytes, write_json
from scadapter.models.inference.pipeline import SCAdapterPipeline
from scadapter.models.loading import export
from scadapter.models.loading.weight_files import file_digest
from scadapter.models.metrics.catalogue import SIZE
from scadapter.pipelines.estimates.scaling import scale_factors
from scadapter.pipelines.evaluation import clusters
from scadapter.pipelines.evaluation.held_out import score_held_out
from scadapter.pipelines.evaluation.inputs import unused_metrics
from scadapter.pipelines.evaluation.protocols import (
    EvaluationProtocol,
    FolderPairs,
    HeldOutStyles,
    protocols_of,
)
from scadapter.pipelines.evaluation.scores import Score
from scadapter.pipelines.evaluation.scoring import GridScorer
from scadapter.pipelines.evaluation.split import refuse_trained_protocols
from scadapter.pipelines.evaluation.stylers import make_styler, run_pipeline
from scadapter.pipelines.evaluation.timing import time_styler
from scadapter.pipelines.reporting.charts import plot_clusters
from scadapter.pipelines.reporting.model_card import model_card
from scadapter.pipelines.reporting.report import draw_sheets, write_report
from scadapter.pipelines.runtime.context import Context
from scadapter.pipelines.runtime.run_files import MANIFEST, SCALING, read_counts

log = logging.getLogger(__name__)
_NOTES = "scored"


def work(context: Context) -> None:
    if context.dist.is_main_process:
        refuse_trained_protocols(context)
    context.dist.barrier()
    styler = functools.cache(lambda: make_styler(context, run_pipeline(context)))
    units = [(one, row) for one in protocols_of(context) for row in range(len(one.contents))]

    def is_done(unit: tuple[EvaluationProtocol, int]) -> bool:
        return all(path.exists() for path in unit[0].paths(unit[1]))

    for protocol, row in context.pending(units, is_done, "contents"):
        seed = derive_seed(context.recipe.training_seed, "evaluate", protocol.seed_name(row))
        results = styler()(protocol.content(row), protocol.references(row), seed)
        for path, image in zip(protocol.paths(row), results, strict=True):
            with atomic(path) as partial:
                image.save(partial)


def finish(context: Context) -> dict[str, Any]:
    protocols, pipe = protocols_of(context), run_pipeline(context)
    scores: dict[str, Score] = {}
    for protocol in protocols:
        if isinstance(protocol, HeldOutStyles):
            scores |= score_held_out(context, protocol)
    scores |= _score_folders(context, [p for p in protocols if isinstance(p, FolderPairs)], pipe)
    scores |= _score_clusters(context, pipe)
    write_json(context.folder / "metrics.json", scores)
    if context.recipe.scale_to:
        write_json(context.folder / SCALING, scale_factors(context.recipe, context.run))
    if remark := unused_metrics(context.recipe):
        log.warning("%s", remark)
    draw_sheets(context, protocols, pipe)
    write_report(context, scores)
    _complete_card(context, scores)
    remove(context.folder / _NOTES)
    if missing := [name for name, one in scores.items() if one["value"] is None]:
        log.warning(
            "Not computed: %s. The report says why. To score the same pictures again, delete %s.",
            *(", ".join(missing), context.folder / MANIFEST),
        )
    return {name: one["value"] for name, one in scores.items()}


def _score_folders(
    context: Context, protocols: list[FolderPairs], pipe: SCAdapterPipeline
) -> dict[str, Score]:
    if not protocols:
        return {}
    recipe, device = context.recipe, context.dist.device
    scores = {"timing/seconds": time_styler(make_styler(context, pipe), protocols[0], device)}
    size = min(SIZE, recipe.resolution)
    scorer = GridScorer(
        recipe.evaluate.metrics, size, device, context.run / "export", context.folder / _NOTES
    )
    for protocol in protocols:
        taken = scorer.compare(protocol.grid, protocol.name)
        scores |= {f"{protocol.name}/{metric}": one for metric, one in taken.items()}
    return scores


def _score_clusters(context: Context, pipe: SCAdapterPipeline) -> dict[str, Score]:
    recipe, plot = context.recipe, context.folder / "clusters.png"
    plot.unlink(missing_ok=True)
    has_extractors = find_method(recipe.method).has_extractors
    if not recipe.evaluate.clusters or recipe.evaluate.baseline or not has_extractors:
        return {}
    folder = recipe.evaluate.clusters
    found = clusters.embed(folder, pipe.image_encoder, recipe.resolution, recipe.trainer.batch_size)
    plot_clusters(found, plot)
    weights = {WEIGHTS: file_digest(context.run / "export" / WEIGHTS)}
    return {f"clusters/{k}": one for k, one in clusters.score_clusters(found, weights).items()}


def _complete_card(context: Context, scores: dict[str, Score]) -> None:
    folder = context.run / "export"
    if not context.recipe.evaluate.baseline and not folder.is_symlink():
        write_bytes(folder / export.SAMPLES, (context.folder / "sheet.jpg").read_bytes())
        card = model_card(context, read_config(folder), read_counts(context.run, "adapter"), scores)
        write_bytes(folder / export.CARD, card.encode())
