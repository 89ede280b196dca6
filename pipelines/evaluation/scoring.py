"""Score a grid of stylized images, whichever method made them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch
from PIL import Image, ImageOps
from safetensors.torch import load, save
from torch import Tensor
from tqdm import tqdm

from scadapter.configs.errors import UserError
from scadapter.configs.export import WEIGHTS, read_config
from scadapter.configs.registry import find_method, find_metric
from scadapter.data.grouping import in_batches
from scadapter.data.imaging.images import load_image
from scadapter.data.imaging.pixels import to_tensor
from scadapter.data.imaging.results import ResultGrid
from scadapter.data.seeds import derive_seed
from scadapter.data.storage.files import write_bytes
from scadapter.models.baselines.colour_transfer import transfer_colours
from scadapter.models.diffusion.adapters import ImageFeatures
from scadapter.models.layers.palette import mean_palette
from scadapter.models.loading.weight_files import file_digest
from scadapter.models.metrics import catalogue
from scadapter.models.metrics.scorers import ImageScorer
from scadapter.pipelines.evaluation.scores import Score, bootstrap, not_computed, score
from scadapter.pipelines.runtime import stopping

_BATCH_PIXELS = 2**20
type Files = list[list[Path]]  # One content's results, in batches.
type Palettes = list[list[Tensor]]  # The styles', in the same batches. Empty if results are read.


@dataclass
class GridScorer:
    """Holds the networks of those `metrics` whose weights can be had."""

    metrics: Sequence[str]
    size: int
    device: torch.device
    adapter: Path | None = None  # The export whose extractors give CS and SS.
    notes: Path | None = None  # A folder for each content's features, so that scoring can resume.

    def __post_init__(self) -> None:
        paths, self.reasons = catalogue.locate_weights(self.metrics)
        method = self.adapter and find_method(read_config(self.adapter).method)
        self.hashes: dict[str, dict[str, str]] = {}  # Of the weights of each metric that is taken.
        built: dict[object, ImageScorer] = {}
        for name in self.metrics:
            metric = find_metric(name)
            if metric.uses_extractors and not (method and method.has_extractors):
                reason = "It needs the extractors of a SCAdapter export, which --adapter names."
                self.reasons[name] = reason
            elif self.size < metric.min_size:
                self.reasons.setdefault(name, f"It needs images of at least {metric.min_size} px.")
            if name in self.reasons:
                continue
            files = {key: paths[file] for key, file in metric.weights.items()}
            self.hashes[name] = {f.name: file_digest(paths[f]) for f in metric.weights.values()}
            if self.adapter and metric.uses_extractors:
                files["adapter"] = self.adapter
                self.hashes[name][WEIGHTS] = file_digest(self.adapter / WEIGHTS)
            built |= {build: build(files) for build in metric.scorers if build not in built}
        self.scorers = list(built.values())
        for scorer in self.scorers:
            scorer.eval().to(self.device).to(memory_format=torch.channels_last)

    def compare(self, grid: ResultGrid, name: str = "") -> dict[str, Score]:
        """The scores, each with that of plain colour transfer on the same pairs."""
        ours, plain = self.score(grid, name), self.score(grid, name, recolour=True)
        return {key: ours[key] | {"colour_transfer": plain[key]["value"]} for key in ours}

    def score(self, grid: ResultGrid, name: str = "", recolour: bool = False) -> dict[str, Score]:
        """With `recolour`, each content in each style's palette stands in for the results."""
        rows, columns = len(grid.contents), len(grid.styles)
        protocol = f"{name}{': ' * bool(name)}{rows} contents x {columns} styles at {self.size} px"
        # On recent GPUs, convolutions would otherwise keep only 10 bits.
        with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            results, styles = self._extract(grid, recolour)
        scores = {}
        for key in self.metrics:
            metric, reason = find_metric(key), self.reasons.get(key)
            if reason or columns < metric.min_styles:
                reason = reason or f"It needs {metric.min_styles} styles or more."
                scores[key] = not_computed(reason, protocol, metric.meaning)
            else:
                figures = bootstrap(metric.function(results, styles), rows, columns)
                taken = score(*figures, rows * columns, protocol, metric.meaning, self.hashes[key])
                scores[key] = taken | {"better": metric.better}
                scores[key] |= {"chance": metric.chance(columns)} if metric.chance else {}
        return scores

    def _extract(self, grid: ResultGrid, recolour: bool) -> tuple[ImageFeatures, ImageFeatures]:
        """The scorers' features of the results (contents, styles, ...), and of the styles."""
        groups = in_batches(range(len(grid.styles)), max(1, min(64, _BATCH_PIXELS // self.size**2)))
        results: dict[str, list[Tensor]] = defaultdict(list)
        styles: dict[str, list[Tensor]] = defaultdict(list)
        total = len(grid.contents) * len(grid.styles)
        with tqdm(total=total, desc="scoring", unit=" images", disable=None, leave=False) as bar:
            style_features, palettes = [], []
            for group in groups:
                pixels = self._read(grid.styles[n] for n in group)
                style_features.append(self._features("style", pixels))
                if recolour:
                    palettes.append([mean_palette([style]) for style in pixels.cpu()])
            for scorer, *features in zip(self.scorers, *style_features, strict=True):
                scorer.compare_with(features)
            for path, row in zip(grid.contents, grid.results, strict=True):
                stopping.check()
                files = [[row[n] for n in group] for group in groups]
                _collect(results, self._cached_row(path, files, style_features, palettes))
                bar.update(len(row))
        for features in style_features:
            for style in features:
                _collect(styles, {key: style[key] for key in style.keys() & results.keys()})
        shape = (len(grid.contents), len(grid.styles))
        return (
            {key: torch.cat(parts).unflatten(0, shape) for key, parts in results.items()},
            {key: torch.cat(parts) for key, parts in styles.items()},
        )

    def _cached_row(
        self, content: Path, groups: Files, styles: list[list[ImageFeatures]], palettes: Palettes
    ) -> ImageFeatures:
        if not self.notes:
            return self._extract_row(content, groups, styles, palettes)
        times = [(str(path), path.stat().st_mtime_ns) for group in groups for path in group]
        name = derive_seed(list(self.hashes), self.size, times, bool(palettes))
        note = self.notes / f"{name:x}.safetensors"
        if not note.exists():
            write_bytes(note, save(self._extract_row(content, groups, styles, palettes)))
        return load(note.read_bytes())

    def _extract_row(
        self, path: Path, groups: Files, styles: list[list[ImageFeatures]], palettes: Palettes
    ) -> ImageFeatures:
        original = self._read([path])
        contents = self._features("content", original)
        parts: dict[str, list[Tensor]] = defaultdict(list)
        for number, (group, features) in enumerate(zip(groups, styles, strict=True)):
            if palettes:
                pixels = torch.stack([transfer_colours(original[0], p) for p in palettes[number]])
            else:
                pixels = self._read(group)
            for scorer, content, style in zip(self.scorers, contents, features, strict=True):
                _collect(parts, scorer.result(pixels, content, style))
        return {key: torch.cat(values) for key, values in parts.items()}

    def _features(self, role: str, pixels: Tensor) -> list[ImageFeatures]:
        return [getattr(scorer, role)(pixels) for scorer in self.scorers]

    def _read(self, paths: Iterable[Path]) -> Tensor:
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            images = list(pool.map(lambda path: square(path, self.size), paths))
        pixels = torch.stack(list(map(to_tensor, images)))
        return pixels.to(self.device, memory_format=torch.channels_last)


def square(path: Path, side: int) -> Image.Image:
    """The centre square, resized as StyleID's evaluation script resizes."""
    return ImageOps.fit(load_image(path, 4 * side).image, (side, side), Image.Resampling.BILINEAR)


def _collect(lists: Mapping[str, list[Tensor]], features: ImageFeatures) -> None:
    for key, value in features.items():
        if not value.isfinite().all():
            raise UserError(f"The network behind {key} gave non-finite values.")
        lists[key].append(value.cpu())
