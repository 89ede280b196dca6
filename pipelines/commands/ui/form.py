"""From the page's form to the command's own job, with each fault put down to its field."""

import base64
import contextlib
import io
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from scadapter.configs.errors import UserError
from scadapter.data.imaging.images import BadSampleError, Decoded, decode_image
from scadapter.data.imaging.results import result_name
from scadapter.models.diffusion.sampling import check_steps, make_scheduler
from scadapter.models.inference.options import TransferOptions, check_mask, check_size, normalised
from scadapter.models.inference.pipeline import SCAdapterPipeline
from scadapter.pipelines.commands.stylize import Reference, StylizeInputs, StylizeJob, draw_one

_OPTIONS: dict[str, Callable[[str], Any]] = {
    "preset": str,
    "control": str,
    **dict.fromkeys(("omega", "content_strength", "style_strength"), float),
    **dict.fromkeys(("guidance_scale", "control_scale"), float),
    **dict.fromkeys(("seed", "num_inference_steps", "resolution"), int),
}


class Form(NamedTuple):
    """Each by its field's name. A field that is empty is left out, or has empty text."""

    texts: dict[str, str]
    files: dict[str, Path]
    names: dict[str, str]  # The files' own.


class FieldError(UserError):
    def __init__(self, field: str, message: str) -> None:
        super().__init__(message)
        self.field = field


@contextlib.contextmanager
def _blaming(field: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise FieldError(field, str(error)) from None


def read_upload(form: Form, field: str, side: int) -> Decoded:
    with _blaming(field):
        if field not in form.files:
            raise UserError("Add an image.")
        try:
            decoded = decode_image(form.files[field], side)
        except BadSampleError as error:
            raise UserError(f"Cannot read {form.names[field]}: {error}.") from None
        check_size(decoded.full_size, form.names[field])
    return decoded


def draw_form(pipe: SCAdapterPipeline, job: StylizeJob, form: Form) -> dict[str, Any]:
    """The PNG that `stylize` would write, in base64, with its name and any remarks by field."""
    fields = [field for field in form.files if field.startswith("style-")]
    content, mask = map(form.files.get, ("content", "mask"))
    prompts = {name: form.texts.get(name, "") for name in ("prompt", "negative_prompt")}
    sizes = {field: read_upload(form, field, 8).full_size for field in form.files}
    if not fields:
        raise FieldError("style-1", "Add a style image.")
    if not content and (mask or not prompts["prompt"].strip()):
        raise FieldError(
            "content", "Add a content image" + (", for the mask." if mask else ", or a prompt.")
        )
    if mask:
        with _blaming("mask"):
            check_mask(sizes["mask"], sizes["content"], form.names["mask"])
    styles = [Reference(form.files[field], _weight(form, field)) for field in fields]
    with _blaming(fields[0].replace("style", "weight")):
        normalised([style.weight for style in styles], len(styles))
    job = replace(job, styles=styles, controls=_options(pipe, form))
    job = replace(job, prompt=prompts["prompt"], negative_prompt=prompts["negative_prompt"])
    picture = io.BytesIO()
    draw_one(pipe, job, StylizeInputs(content, tuple(one.path for one in styles), mask), picture)
    stems = [Path(form.names.get(field, "prompt")).stem for field in ("content", *fields)]
    return {
        "png": base64.b64encode(picture.getvalue()).decode(),
        "name": result_name(stems[0], "+".join(stems[1:])),
        "remarks": {name: pipe.backbone.describe_cut(text) for name, text in prompts.items()},
    }


def _weight(form: Form, style: str) -> float:
    field = style.replace("style", "weight")
    with contextlib.suppress(ValueError):
        if 0 <= (weight := float(form.texts.get(field, "1"))) < math.inf:
            return weight
    raise FieldError(field, "A weight is a number from 0 up, with a point and not a comma.")


def _options(pipe: SCAdapterPipeline, form: Form) -> TransferOptions:
    """They are added one by one, so that the one at fault is known."""
    options = TransferOptions()
    for field, kind in _OPTIONS.items():
        if (text := form.texts.get(field, "").strip()) in ("", "default"):
            continue
        try:
            value = kind(text)
        except ValueError:
            words = "a whole number" if kind is int else "a number, with a point and not a comma"
            raise FieldError(field, f"Write {words}.") from None
        with _blaming(field):
            options = replace(options, **{field: value})
            preset = options.applied_to(pipe.settings.preset(options.preset))
            check_steps(make_scheduler(preset.scheduler, pipe.scheduler.config), preset.steps)
    return options
