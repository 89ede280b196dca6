"""The scores that a run can take on its own held-out renderings."""

import torch

from scadapter.data.imaging.pixels import to_tensor
from scadapter.models.metrics.catalogue import grid_mean
from scadapter.models.metrics.plain import nearest_style, structure_similarity
from scadapter.pipelines.evaluation.protocols import HeldOutStyles
from scadapter.pipelines.evaluation.scores import Score, bootstrap, score
from scadapter.pipelines.runtime.context import Context
from scadapter.pipelines.runtime.run_files import read_counts

EXTRACTORS = "held-out renderings"  # The protocol of scores that do not depend on the adapter.
_EXTRACTOR_SCORES = {
    "silhouette_style": "Cosine silhouette of S(I) by style, on held-out renderings.",
    "silhouette_clip": "The same for the raw embedding.",
    "retrieval_content": "Share of restyled held-out images whose original C(I) finds among {:,}.",
    "retrieval_clip": "The same for the raw embedding.",
}


def score_held_out(context: Context, protocol: HeldOutStyles) -> dict[str, Score]:
    hits, structures, styles = [], [], protocol.styles
    for row, content in enumerate(protocol.contents):
        truths = torch.stack([to_tensor(protocol.rendering(content, style)) for style in styles])
        results = torch.stack(list(map(to_tensor, protocol.results(row))))
        hits.append(
            [nearest_style(result, truths) == style for style, result in enumerate(results)]
        )
        structures.append(structure_similarity(truths[:1].expand_as(results), results).tolist())
    name = f"held-out: {len(hits)} contents x {len(styles)} looks at {protocol.side} px"

    def mean(values: list[list[float]] | list[list[bool]], method: str) -> Score:
        grid = torch.tensor(values)
        return score(*bootstrap(grid_mean(grid), *grid.shape), grid.numel(), name, method)

    scores = {
        "right_look": mean(
            hits,
            "Share of held-out transfers that lie nearest, in RGB distance, to the content's own "
            f"rendering in the reference's look. Chance is {1 / len(styles):.3f}.",
        ),
        "structure": mean(
            structures, "Correlation of the edge maps of result and content. Noise scores 0."
        ),
    }
    counts, renderings = read_counts(context.run, "extractor"), protocol.renderings
    for key, method in _EXTRACTOR_SCORES.items():
        count = len(renderings.rows) - len(renderings.contents) * key.startswith("retrieval")
        scores[key] = score(
            counts["held_out"][key],
            None,
            count,
            EXTRACTORS,
            method.format(counts["gallery"]),
        )
    scores["right_look"]["chance"] = 1 / len(styles)
    for key in ("retrieval_content", "retrieval_clip"):
        scores[key]["chance"] = 1 / counts["gallery"]
    return {key: one | {"better": "higher"} for key, one in scores.items()}
