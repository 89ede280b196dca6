"""The paper's Table 3: how well S(I) groups images by their style."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from scadapter.data.grouping import in_batches
from scadapter.data.imaging.pixels import to_tensor
from scadapter.models.diffusion.adapters import ImageEncoder
from scadapter.models.metrics.plain import calinski_harabasz, silhouette
from scadapter.pipelines.evaluation.inputs import labelled
from scadapter.pipelines.evaluation.scores import Score, bootstrap, score
from scadapter.pipelines.evaluation.scoring import square
from scadapter.pipelines.runtime import stopping

_METRICS = {
    "silhouette": (silhouette, "Cosine silhouette"),
    "calinski_harabasz": (calinski_harabasz, "Calinski-Harabasz index, at unit length,"),
}


class Clusters(NamedTuple):
    classes: list[str]
    labels: Tensor
    style: Tensor  # S(I) of each image.
    embedding: Tensor  # CLIP(I).


@torch.no_grad()
def embed(folder: str, encoder: ImageEncoder, side: int, batch_size: int) -> Clusters:
    images, encoded = labelled(folder), []
    for paths in in_batches(list(images), batch_size):
        stopping.check()
        pixels = torch.stack([to_tensor(square(path, side)) for path in paths])
        encoded.append(encoder(pixels.to(encoder.device), False, True))
    classes = sorted(set(images.values()))
    parts = (torch.cat([one[key].cpu() for one in encoded]) for key in ("style", "embedding"))
    return Clusters(classes, torch.tensor([classes.index(c) for c in images.values()]), *parts)


def score_clusters(clusters: Clusters, weights: dict[str, str]) -> dict[str, Score]:
    count, scores = len(clusters.labels), {}
    protocol = f"clusters: {count} images in {len(clusters.classes)} classes"

    def statistic(metric: Callable[..., float], vectors: Tensor) -> Callable[[Tensor], float]:
        def of(rows: Tensor) -> float:
            if metric is silhouette:  # A repeat would be its own nearest neighbour.
                rows = rows.unique()
            labels = clusters.labels[rows]
            return (
                metric(vectors[rows], labels) if 1 < len(labels.unique()) < len(rows) else torch.nan
            )

        return of

    for name, (metric, words) in _METRICS.items():
        for suffix, vectors, what in (
            ("", clusters.style, "S(I)"),
            ("_clip", clusters.embedding, "CLIP(I)"),
        ):
            figures = bootstrap(statistic(metric, vectors), count)
            scores[name + suffix] = score(*figures, count, protocol, f"{words} of {what}.", weights)
    return scores
