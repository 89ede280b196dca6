"""Score a grid of stylized images, whichever method made them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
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
from scadapter.data.files import write_bytes
from scadapter.data.grouping import in_batches
from scadapter.data.images import load_image
from scadapter.data.pixels import to_tensor
from scadapter.data.results import Grid
from scadapter.data.seeds import derive_seed
from scadapter.models.methods import load_encoder
from scadapter.models.metrics import catalogue, judges
from scadapter.models.metrics.fid import frechet_distance
from scadapter.models.metrics.judges import Judge, Seen
from scadapter.models.weight_files import file_digest
from scadapter.pipelines.evaluation.scores import Score, bootstrap, grid_mean, not_computed, score
from scadapter.pipelines.running import stopping

_JUDGES: dict[str, Callable[[judges.Files], Judge]] = {
    "inception": judges.Inception,
    "alexnet": judges.Lpips,
    "aesthetic": judges.Aesthetic,
    "vgg": judges.Perceptual,
    "dino": judges.Dino,
}
_SMALLEST = {"inception": 75, "alexnet": 32}  # Pixels that a network needs along a side.
_BATCH_PIXELS = 2**20


@dataclass
class Scorer:
    """Holds the networks of those `metrics` whose weights can be had."""

    metrics: Sequence[str]
    size: int
    device: torch.device
    adapter: Path | None = None  # The export whose extractors give CS and SS.
    notes: Path | None = None  # A folder for what is seen of each content, so that it can resume.

    def __post_init__(self) -> None:
        self.files, failures = catalogue.locate_weights(self.metrics)
        for name in self.files.keys() & _SMALLEST.keys():
            if self.size < _SMALLEST[name]:
                failures[name] = f"It needs images of at least {_SMALLEST[name]} px."
        self.reasons = {
            metric: failures[name]
            for metric in self.metrics
            for name in reversed(catalogue.METRICS[metric].weights)
            if name in failures
        }
        self.judges: list[Judge] = [judges.Ssim()] if "ssim" in self.metrics else []
        if extracted := {"cs", "ss"} & set(self.metrics):
            if self.adapter and read_config(self.adapter).method == "scadapter":
                self.judges.append(judges.Extracted(load_encoder(self.adapter)))
            else:
                reason = "It needs the extractors of a SCAdapter export, which --adapter names."
                self.reasons |= dict.fromkeys(extracted, reason)
        self.possible = [metric for metric in self.metrics if metric not in self.reasons]
        needed = {name for metric in self.possible for name in catalogue.METRICS[metric].weights}
        self.judges += [make(self.files) for name, make in _JUDGES.items() if name in needed]
        for judge in self.judges:
            judge.eval().to(self.device).to(memory_format=torch.channels_last)

    def score(self, grid: Grid, name: str = "") -> dict[str, Score]:
        rows, columns = len(grid.contents), len(grid.styles)
        protocol = f"{name}{': ' * bool(name)}{rows} contents x {columns} styles at {self.size} px"
        reasons = dict(self.reasons)
        if columns < 2:
            reasons = (
                dict.fromkeys(("leak", "fid", "artfid"), "It needs 2 styles or more.") | reasons
            )
        # On recent GPUs, convolutions would otherwise keep only 10 bits.
        with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            results, styles = self._look(grid)
        scores = {}
        for metric in self.metrics:
            method = catalogue.METRICS[metric].method
            if metric in reasons:
                scores[metric] = not_computed(reasons[metric], protocol, method)
            else:
                figures = bootstrap(_statistic(metric, results, styles), rows, columns)
                scores[metric] = score(
                    *figures, rows * columns, protocol, method, self._hashes(metric)
                )
        return scores

    def _hashes(self, metric: str) -> dict[str, str]:
        if self.adapter and metric in ("cs", "ss"):
            return {WEIGHTS: file_digest(self.adapter / WEIGHTS)}
        names = catalogue.METRICS[metric].weights
        return {catalogue.WEIGHTS[name].name: file_digest(self.files[name]) for name in names}

    def _look(self, grid: Grid) -> tuple[Seen, Seen]:
        """What the judges make of the results (contents, styles, ...), and of the styles."""
        groups = in_batches(range(len(grid.styles)), max(1, min(64, _BATCH_PIXELS // self.size**2)))
        results: dict[str, list[Tensor]] = defaultdict(list)
        styles: dict[str, list[Tensor]] = defaultdict(list)
        total = len(grid.contents) * len(grid.styles)
        with tqdm(total=total, desc="scoring", unit=" images", disable=None, leave=False) as bar:
            seen_styles = [
                self._see("style", self._read(grid.styles[n] for n in g)) for g in groups
            ]
            for path, row in zip(grid.contents, grid.results, strict=True):
                stopping.check()
                _collect(
                    results, self._noted(path, [[row[n] for n in g] for g in groups], seen_styles)
                )
                bar.update(len(row))
        for seen in seen_styles:
            for style in seen:
                _collect(styles, {key: style[key] for key in style.keys() & results.keys()})
        shape = (len(grid.contents), len(grid.styles))
        return (
            {key: torch.cat(parts).unflatten(0, shape) for key, parts in results.items()},
            {key: torch.cat(parts) for key, parts in styles.items()},
        )

    def _noted(self, content: Path, groups: list[list[Path]], styles: list[list[Seen]]) -> Seen:
        if not self.notes:
            return self._look_at_row(content, groups, styles)
        times = [(str(path), path.stat().st_mtime_ns) for group in groups for path in group]
        note = self.notes / f"{derive_seed(self.possible, self.size, times):x}.safetensors"
        if not note.exists():
            write_bytes(note, save(self._look_at_row(content, groups, styles)))
        return load(note.read_bytes())

    def _look_at_row(self, path: Path, groups: list[list[Path]], styles: list[list[Seen]]) -> Seen:
        contents = self._see("content", self._read([path]))
        parts: dict[str, list[Tensor]] = defaultdict(list)
        for group, seen in zip(groups, styles, strict=True):
            pixels = self._read(group)
            for judge, content, style in zip(self.judges, contents, seen, strict=True):
                _collect(parts, judge.result(pixels, content, style))
        return {key: torch.cat(values) for key, values in parts.items()}

    def _see(self, role: str, pixels: Tensor) -> list[Seen]:
        return [getattr(judge, role)(pixels) for judge in self.judges]

    def _read(self, paths: Iterable[Path]) -> Tensor:
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            images = list(pool.map(lambda path: square(path, self.size), paths))
        pixels = torch.stack(list(map(to_tensor, images)))
        return pixels.to(self.device, memory_format=torch.channels_last)


def square(path: Path, side: int) -> Image.Image:
    """The centre square, resized as StyleID's evaluation script resizes."""
    return ImageOps.fit(load_image(path, 4 * side).image, (side, side), Image.Resampling.BILINEAR)


def _collect(lists: Mapping[str, list[Tensor]], seen: Seen) -> None:
    for key, value in seen.items():
        if not value.isfinite().all():
            raise UserError(f"The network behind {key} gave non-finite values.")
        lists[key].append(value.cpu())


def _statistic(metric: str, results: Seen, styles: Seen) -> Callable[[Tensor, Tensor], float]:
    """The metric on some contents and styles."""

    def fid(rows: Tensor, columns: Tensor) -> float:
        chosen = results["inception"][rows][:, columns].flatten(0, 1)
        return frechet_distance(chosen, styles["inception"][columns], len(rows))

    if metric == "artfid":
        lpips = grid_mean(results["lpips"])
        return lambda *chosen: (1 + lpips(*chosen)) * (1 + fid(*chosen))
    if metric == "gm_drop":
        ours, untouched = grid_mean(results["gm"]), grid_mean(results["untouched"])
        return lambda *chosen: 1 - ours(*chosen) / base if (base := untouched(*chosen)) else 0.0
    if metric == "leak":
        return grid_mean(judges.leak(results["dino"], styles["dino"]))
    return fid if metric == "fid" else grid_mean(results[metric])
