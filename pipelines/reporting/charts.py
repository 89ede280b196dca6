"""The report's plots, as PNG files."""

from pathlib import Path

from matplotlib import colormaps
from matplotlib.figure import Figure
from torch.nn.functional import normalize
lazy from sklearn.manifold import TSNE

from scadapter.data.storage.files import atomic
from scadapter.pipelines.evaluation.clusters import Clusters


def plot_losses(rows: list[dict[str, float]], path: Path) -> None:
    names = sorted({name for row in rows for name in row if name.startswith("loss_")})
    figure = Figure((4.4 * len(names), 3), layout="constrained")
    for axes, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
        term = name.removeprefix("loss_")
        for column, label, style in ((name, "training", "-"), (f"val_{term}", "held out", "o-")):
            known = [row for row in rows if column in row]
            axes.plot([r["step"] for r in known], [r[column] for r in known], style, label=label)
        axes.set(title=term, xlabel="step")
        axes.legend(frameon=False)
    _save(figure, path)


def plot_clusters(clusters: Clusters, path: Path) -> None:
    figure = Figure((11, 4.4), layout="constrained")
    sides = {"CLIP(I)": clusters.embedding, "S(I)": clusters.style}
    for axes, (title, vectors) in zip(figure.subplots(1, 2), sides.items(), strict=True):
        layout = TSNE(perplexity=min(30, (len(vectors) - 1) / 3), random_state=0)
        points = layout.fit_transform(normalize(vectors, dim=-1).numpy())
        for number in range(len(clusters.classes)):
            own = points[clusters.labels.numpy() == number]
            axes.scatter(*own.T, s=12, color=colormaps["tab20"](number % 20))
        axes.set(title=f"t-SNE of {title}", xticks=[], yticks=[])
    legend = figure.legend(
        axes.collections, clusters.classes, loc="outside right upper", frameon=False
    )
    for text in legend.get_texts():
        text.set_parse_math(False)  # A folder's name may hold dollar signs.
    _save(figure, path)


def _save(figure: Figure, path: Path) -> None:
    with atomic(path) as partial:
        figure.savefig(partial, dpi=100)
