"""`scadapter stylize`: every content in every style, as files."""

import itertools
import json
import logging
import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import IO, Any, NamedTuple

from PIL import ExifTags, Image, PngImagePlugin
from tqdm import tqdm

from scadapter.configs.errors import UserError
from scadapter.configs.export import WEIGHTS, read_config
from scadapter.data.imaging.images import is_image_name, load_image
from scadapter.data.imaging.results import (
    SHEET,
    is_sheet,
    labelled_images,
    refuse_duplicate_names,
    result_name,
)
from scadapter.data.imaging.sheets import contact_sheet
from scadapter.data.seeds import derive_seed
from scadapter.data.storage.files import atomic
from scadapter.models.inference.options import TransferOptions, check_mask, check_size, normalised
from scadapter.models.loading.weight_files import file_digest
from scadapter.pipelines.runtime.distributed import DistributedContext
lazy from scadapter.models.inference.pipeline import SCAdapterPipeline, load_pipeline

log = logging.getLogger(__name__)
MAX_RESULTS = 1_000_000
_WRITABLE = (".png", ".jpg", ".jpeg", ".webp")
_SHOWN = 12  # Rows and columns of the sheet.
_KEY = "scadapter"  # Of a PNG's text.


class Reference(NamedTuple):
    """One `--style`: a file or a folder, and its weight in the blend."""

    path: Path
    weight: float = 1.0

    @classmethod
    def parse(cls, text: str) -> Reference:
        path, colon, weight = text.rpartition(":")
        if not colon or Path(text).exists():
            return cls(Path(text))
        try:
            return cls(Path(path), float(weight))
        except ValueError:
            raise UserError(f"There is no {text}, and {weight!r} is not a weight.") from None


@dataclass(frozen=True)
class StylizeJob:
    adapter: Path
    content: Path | None
    styles: Sequence[Reference]
    out: Path
    controls: TransferOptions = field(default_factory=TransferOptions)
    prompt: str = ""
    negative_prompt: str = ""
    mask: Path | None = None
    models: dict[str, Any] = field(default_factory=dict)
    precision: str = "auto"
    compile: bool = False

    @property
    def weights(self) -> list[float]:
        return [reference.weight for reference in self.styles]


class StylizeInputs(NamedTuple):
    content: Path | None
    blend: tuple[Path, ...]
    mask: Path | None


def stylize(request: StylizeJob) -> tuple[list[Path], int]:
    """The files that were written, and how many were finished before.

    All that can be checked is checked before the models load.
    """
    if not request.content and not request.prompt.strip():
        raise UserError("There is nothing to draw. Give --content, or a --prompt.")
    normalised(request.weights, len(request.styles))
    settings = _settings(request)
    targets = _plan(request)
    waiting = {
        pair: target
        for pair, target in targets.items()
        if not _holds(target, _note(settings, pair))
    }
    _check_images(list(waiting))
    if waiting:
        _generate(request, settings, waiting)
    if len(targets) > 1 and (waiting or not (request.out / SHEET).exists()):
        _write_sheet(request.out / SHEET, targets)
    return list(waiting.values()), len(targets) - len(waiting)


def _generate(
    request: StylizeJob, settings: dict[str, Any], targets: Mapping[StylizeInputs, Path]
) -> None:
    pipe = load_pipeline(
        request.adapter, request.precision, DistributedContext().device, **request.models
    )
    if len(targets) == 1:
        pipe.set_progress_bar_config(disable=None)
    if request.compile:
        pipe.compile()
    side = request.controls.resolution
    styles = {path: pipe.prepare(path, side) for pair in targets for path in pair.blend}
    with tqdm(total=len(targets), unit=" images", disable=len(targets) == 1) as progress:
        for path, pairs in itertools.groupby(targets, lambda pair: pair.content):
            content = path and pipe.prepare(path, side)
            # One at a time: batched arithmetic rounds otherwise, and a seed must give one picture.
            for pair in pairs:
                blend = [styles[style] for style in pair.blend]
                image = _draw(pipe, request, content, blend, pair.mask)
                for style in blend:
                    style.forget_pixels()
                with atomic(targets[pair]) as partial:
                    _save(image, _note(settings, pair), partial)
                progress.update()


def draw_one(
    pipe: SCAdapterPipeline, request: StylizeJob, pair: StylizeInputs, file: IO[bytes]
) -> None:
    """Write into `file` the very PNG that the command would."""
    image = _draw(pipe, request, pair.content, pair.blend, pair.mask)
    _save(image, _note(_settings(request), pair), file, "PNG")


def _draw(
    pipe: SCAdapterPipeline, request: StylizeJob, content: Any, blend: Any, mask: Path | None
) -> Image.Image:
    options: dict[str, Any] = asdict(request.controls) | {"weights": request.weights}
    options |= {"prompt": request.prompt, "negative_prompt": request.negative_prompt}
    return pipe(content, blend, mask=mask, **options).images[0]


def _save(image: Image.Image, note: str, file: Path | IO[bytes], kind: str | None = None) -> None:
    """A PNG holds its settings. Any format says who made it, so that only ours are replaced."""
    text, mark = PngImagePlugin.PngInfo(), Image.Exif()
    text.add_text(_KEY, note)
    mark[ExifTags.Base.Software] = _KEY
    # Run lengths alone pack a picture as well as zlib's search for matches, in under half the time.
    image.save(file, kind, pnginfo=text, quality=95, exif=mark, compress_type=zlib.Z_RLE)


def _settings(request: StylizeJob) -> dict[str, Any]:
    """All that decides a picture, but for its images. No path is in it: pictures get shared."""
    config = read_config(request.adapter).with_models(request.models)
    preset = request.controls.applied_to(config.preset(request.controls.preset))
    controls = {key: value for key, value in asdict(request.controls).items() if value is not None}
    return (
        controls
        | preset.model_dump(exclude={"lora"})
        | {"weights": request.weights, "prompt": request.prompt}
        | {"negative_prompt": request.negative_prompt, "precision": request.precision}
        | {"adapter": file_digest(request.adapter / WEIGHTS)[:16]}
        | {"models": f"{derive_seed(config.models, config.resolution, preset.lora):x}"}
    )


def _note(settings: dict[str, Any], pair: StylizeInputs) -> str:
    paths = filter(None, (pair.content, *pair.blend, pair.mask))
    return json.dumps(settings | {"images": [_digest(path) for path in paths]})


def _digest(path: Path) -> str:
    try:
        return file_digest(path)[:16]
    except OSError as error:
        raise UserError(f"Cannot read {path}: {str(error.strerror).lower()}.") from None


def _holds(target: Path, note: str) -> bool:
    """Whether `target` was made from the same images and settings."""
    try:
        with Image.open(target, formats=["PNG"]) as image:
            image.verify()
            return image.info.get(_KEY) == note
    except OSError, SyntaxError:  # Pillow reports a wrong checksum as the latter.
        return False


def _check_images(pairs: Sequence[StylizeInputs]) -> None:
    sizes = {}
    for path in {path for pair in pairs for path in (pair.content, *pair.blend, pair.mask) if path}:
        sizes[path] = load_image(path, 8).full_size
        check_size(sizes[path], path)
    for content, _, mask in pairs:
        if content and mask:
            check_mask(sizes[mask], sizes[content], mask)


def _plan(request: StylizeJob) -> dict[StylizeInputs, Path]:
    out = request.out
    contents: Mapping[Any, str] = {None: "prompt"}
    if request.content:
        contents = labelled_images(request.content, out)
    choices = [labelled_images(reference.path, out) for reference in request.styles]
    if len(contents) * math.prod(map(len, choices)) > MAX_RESULTS:
        raise UserError(f"That would be over {MAX_RESULTS:,} pictures. Give fewer at a time.")
    masks, targets = _masks(request, contents), {}
    for content, blend in itertools.product(contents, itertools.product(*choices)):
        styles = "+".join(labels[path] for labels, path in zip(choices, blend, strict=True))
        targets[StylizeInputs(content, blend, masks.get(content))] = out / result_name(
            contents[content], styles
        )
    if out.is_dir() or not is_image_name(out.name):
        if out.is_file():
            raise UserError(f"{out} is a file. Give a folder, or a name that ends in .png.")
    elif out.suffix.lower() not in _WRITABLE:
        raise UserError(f"Cannot write {out.suffix} files. Use one of {' '.join(_WRITABLE)}.")
    elif len(targets) > 1:
        raise UserError(f"There will be {len(targets)} pictures, so --out must be a folder.")
    else:
        targets = dict.fromkeys(targets, out)
    refuse_duplicate_names(targets.values())
    inputs = {
        path.resolve() for path in itertools.chain(contents, *choices, masks.values()) if path
    }
    for target in targets.values():
        if target.resolve() in inputs:
            raise UserError(f"{target} is an input, and would be overwritten. Change --out.")
        if target.exists() and not _is_ours(target):
            raise UserError(
                f"{target} exists, and scadapter did not make it. Delete it, or change --out."
            )
    return targets


def _is_ours(path: Path) -> bool:
    """Whether it is a result of ours, or an empty file, such as `mktemp` leaves."""
    try:
        with Image.open(path) as image:
            return _KEY in image.info or image.getexif().get(ExifTags.Base.Software) == _KEY
    except OSError:
        return path.is_file() and not path.stat().st_size


def _masks(request: StylizeJob, contents: Mapping[Any, str]) -> dict[Any, Path]:
    """One file serves every content. In a folder, each has the mask of its own name."""
    if not request.mask:
        return {}
    if not request.content:
        raise UserError("--mask needs --content.")
    if request.mask.is_file():
        return dict.fromkeys(contents, request.mask)
    named = {label: path for path, label in labelled_images(request.mask, request.out).items()}
    for content, label in contents.items():
        if label not in named:
            raise UserError(f"{request.mask} has no mask for {content}. Add one named {label}.png.")
    return {content: named[label] for content, label in contents.items()}


def _write_sheet(path: Path, targets: Mapping[StylizeInputs, Path]) -> None:
    """The first contents down the left, and the first styles along the top."""
    if path.exists() and not is_sheet(path):
        log.warning("%s is not ours, so no sheet was written.", path)
        return

    def small(file: Path | None) -> Image.Image | None:
        return load_image(file, 192).image if file else None

    blends = list(dict.fromkeys(pair.blend for pair in targets))[:_SHOWN]
    contents = list(dict.fromkeys((pair.content, pair.mask) for pair in targets))[:_SHOWN]
    rows = [[None, *map(small, references)] for references in zip(*blends, strict=True)]
    for content, mask in contents:
        rows.append(
            [small(content), *(small(targets[StylizeInputs(content, b, mask)]) for b in blends)]
        )
    with atomic(path) as partial:
        contact_sheet(rows, side=192).save(partial, quality=90, comment=_KEY)
