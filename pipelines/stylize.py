"""`scadapter stylize`: every content in every style, as files."""

import itertools
import json
import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from PIL import Image, PngImagePlugin
from tqdm import tqdm

from scadapter.configs.errors import UserError
from scadapter.data.files import atomic
from scadapter.data.images import find_images, is_image_name, load_image
from scadapter.models.controls import Controls, check_controls, check_size
from scadapter.models.export import read_config
from scadapter.pipelines.running.team import Team

MAX_RESULTS = 1_000_000
_WRITABLE = (".png", ".jpg", ".jpeg", ".webp")


class Reference(NamedTuple):
    """One `--style`: a file or a folder, and its weight in the blend."""

    path: Path
    weight: float = 1.0

    @classmethod
    def parse(cls, text: str) -> "Reference":
        path, colon, weight = text.rpartition(":")
        if not colon or Path(text).exists():
            return cls(Path(text))
        try:
            return cls(Path(path), float(weight))
        except ValueError:
            raise UserError(f"There is no {text}, and {weight!r} is not a weight.") from None


@dataclass(frozen=True)
class Request:
    adapter: Path
    content: Path
    styles: Sequence[Reference]
    out: Path
    omega: float = 1.0
    preset: str | None = None
    controls: Controls = field(default_factory=Controls)
    models: dict[str, str] = field(default_factory=dict)
    precision: str = "auto"


def stylize(request: Request) -> list[Path]:
    """All that can be checked is checked before the models load."""
    weights = [reference.weight for reference in request.styles]
    check_controls(weights, len(weights), request.omega, request.controls)
    sampling = read_config(request.adapter).preset(request.preset)
    contents = _images(request.content, request.out)
    choices = [_images(reference.path, request.out) for reference in request.styles]
    targets = _name_results(request, contents, choices)
    for path in {*contents, *itertools.chain(*choices)}:
        check_size(load_image(path, 8).full_size, path)

    import torch  # Only now, so that a mistake is reported at once.

    from scadapter.data.pixels import to_image
    from scadapter.models.pipeline import SCAdapterPipeline
    from scadapter.models.precision import choose_dtype

    device = Team().device
    dtype = choose_dtype(request.precision, device)
    pipe = SCAdapterPipeline.from_pretrained(request.adapter, device, dtype, **request.models)
    styles = {path: pipe.style_of(path) for path in set(itertools.chain(*choices))}
    settings = {"omega": request.omega, "weights": weights, **request.controls._asdict()}
    note = PngImagePlugin.PngInfo()
    note.add_text("scadapter", json.dumps(settings | sampling.model_dump()))
    alone = len(targets) == 1
    with tqdm(total=len(targets), unit=" images", disable=alone) as progress:
        for content in contents:
            pixels, size = pipe.prepare(content)
            # One at a time: batched arithmetic rounds otherwise, and a seed must give one picture.
            for blend in itertools.product(*choices):
                references = torch.stack([styles[path] for path in blend])[None]
                (result,) = pipe.transfer(
                    pixels, references, weights, request.omega, sampling, request.controls, alone
                )
                image = to_image(result).resize(size, Image.Resampling.LANCZOS)
                with atomic(targets[content, blend]) as partial:
                    image.save(partial, pnginfo=note, quality=95)
                progress.update()
    return list(targets.values())


def _images(path: Path, out: Path) -> list[Path]:
    """Earlier results, in an output folder inside this one, are not inputs."""
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise UserError(f"There is no file or folder {path}.")
    images = find_images(path)
    if out.resolve().is_relative_to(path.resolve()):
        images = [image for image in images if "_stylized_" not in image.name]
    if not images:
        raise UserError(f"{path} holds no images.")
    return images


def _labels(root: Path, images: list[Path]) -> dict[Path, str]:
    """Each image's stem. Those that share one get their folders and suffix too."""
    stems = Counter(image.stem for image in images)
    return {
        image: re.sub(r"[/.]", "_", str(image.relative_to(root)))
        if stems[image.stem] > 1
        else image.stem
        for image in images
    }


def _name_results(
    request: Request, contents: list[Path], choices: list[list[Path]]
) -> dict[tuple[Path, tuple[Path, ...]], Path]:
    out, pairs = request.out, itertools.product(contents, itertools.product(*choices))
    if len(contents) * math.prod(map(len, choices)) > MAX_RESULTS:
        raise UserError(f"That would be over {MAX_RESULTS:,} pictures. Give fewer at a time.")
    if out.is_dir() or not is_image_name(out.name):
        if out.is_file():
            raise UserError(f"{out} is a file. Give a folder, or a name that ends in .png.")
        roots = [request.content, *(reference.path for reference in request.styles)]
        own, *others = map(_labels, roots, [contents, *choices])
        targets = {}
        for content, blend in pairs:
            styles = "+".join(labels[path] for labels, path in zip(others, blend, strict=True))
            targets[content, blend] = out / f"{own[content]}_stylized_{styles}.png"
    elif out.suffix.lower() not in _WRITABLE:
        raise UserError(f"Cannot write {out.suffix} files. Use one of {' '.join(_WRITABLE)}.")
    else:
        targets = dict.fromkeys(pairs, out)
        if len(targets) > 1:
            raise UserError(f"There will be {len(targets)} pictures, so --out must be a folder.")
    name, times = Counter(targets.values()).most_common(1)[0]
    if times > 1:
        raise UserError(f"Inputs that share a name would all be written to {name}. Rename one.")
    inputs = {path.resolve() for path in itertools.chain(contents, *choices)}
    for target in targets.values():
        if target.resolve() in inputs:
            raise UserError(f"{target} is an input, and would be overwritten. Change --out.")
    return targets
