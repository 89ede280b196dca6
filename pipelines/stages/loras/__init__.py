"""One PEFT LoRA for each style: loaded, or trained on examples.

Each style gets a folder with `style.json`, and where it has them, its LoRA and its examples.
"""

import contextlib
import functools
import logging
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from PIL import Image

from scadapter.configs.sampling import SamplingConfig
from scadapter.data.datasets.captions import style_prompt
from scadapter.data.grouping import in_batches
from scadapter.data.imaging.images import to_jpeg
from scadapter.data.imaging.pixels import to_image, to_tensor
from scadapter.data.imaging.sheets import contact_sheet
from scadapter.data.seeds import derive_seed
from scadapter.data.storage.files import PARTIAL, atomic, write_json
from scadapter.models.diffusion.backbone import Backbone
from scadapter.models.diffusion.sampling import sample, seeded
from scadapter.models.layers.palette import mean_palette
from scadapter.models.loading import hub
from scadapter.models.loading.lora_files import copy_lora
from scadapter.pipelines.runtime import stopping
from scadapter.pipelines.runtime.context import Context
from scadapter.pipelines.runtime.embedding import Embedder
from scadapter.pipelines.runtime.run_files import LORA, STYLE, has_style
from scadapter.pipelines.runtime.stage_outputs import STYLE_VERSION, read_style_record
from scadapter.pipelines.stages.loras.examples import (
    find_examples,
    plain_examples,
    style_direction,
)
from scadapter.pipelines.stages.loras.training import train_lora

log = logging.getLogger(__name__)
# The prompt of a style that has none, or guidance would have nothing to add. Its rare token means
# nothing to the backbone, so all that it calls up is what the LoRA has learnt.
TRIGGER = "sks style"
_SAMPLES = 16  # Pictures that a style without examples draws, to show its palette.
_SAMPLING = SamplingConfig(steps=15, guidance=3, scheduler="dpm++", control="none")


def work(context: Context) -> None:
    embedder, backbone = Embedder(context), functools.cache(context.load_backbone)
    names = list(context.recipe.styles)
    for name in context.pending(names, lambda name: has_style(context.folder / name), "styles"):
        with TemporaryDirectory(prefix=PARTIAL, dir=context.folder) as scratch:
            _prepare_style(context, name, Path(scratch), embedder, backbone)
            # One by one, beside any file of the user's, and the record last.
            for file in sorted(Path(scratch).iterdir(), key=lambda file: file.name == STYLE):
                with atomic(context.folder / name / file.name) as partial:
                    file.rename(partial)


def finish(context: Context) -> dict[str, Any]:
    rows = []
    for name in context.recipe.styles:
        record = read_style_record(context.run, name)
        rows.append((name, record["origin"], record["examples"]))
    context.tracker.table("styles", ("style", "origin", "examples"), rows)
    return {"styles": {name: {"origin": origin, "examples": n} for name, origin, n in rows}}


def _prepare_style(
    context: Context, name: str, folder: Path, embedder: Embedder, backbone: Callable[[], Backbone]
) -> None:
    style, least = context.recipe.styles[name], context.recipe.loras.min_examples
    examples = find_examples(context, name, embedder)
    prompt = style.prompt or TRIGGER
    if not style.uses_lora:
        origin = style.renderer_name
    elif style.lora:
        origin = "loaded"
        copy_lora(hub.locate_file(style.lora), folder / LORA)
    elif not examples or (style.keywords and len(examples) < least):
        origin = "prompt"
        if style.keywords:
            message = "%s: %d examples found and %d needed, so its prompt alone will render it."
            log.warning(message, name, len(examples), least)
    else:
        origin = "trained"
        train_lora(context, name, prompt, examples, backbone(), folder)
    record: dict[str, Any] = {"version": STYLE_VERSION, "origin": origin, "examples": len(examples)}
    images = [example.image for example in examples]
    if origin == "trained":
        record["hashes"] = [example.meta["phash"] for example in examples]
    elif style.uses_lora:
        images = _draw_samples(context, name, backbone(), folder / LORA)
    if style.uses_lora:
        if remark := backbone().describe_cut(style.prompt):
            log.warning("%s: %s", name, remark)
        record["direction"] = style_direction(context, style, examples, embedder).tolist()
        record["palette"] = mean_palette(map(to_tensor, images)).tolist()
        record |= {} if style.prompt else {"trigger": prompt}
    (folder / "examples.jpg").write_bytes(to_jpeg(contact_sheet(in_batches(images[:64], 8))))
    write_json(folder / STYLE, record, indent=None)


def _draw_samples(context: Context, name: str, backbone: Backbone, lora: Path) -> list[Image.Image]:
    """Some subjects of the source in this style, from pure noise, so no photo lends its colours."""
    recipe, images = context.recipe, list[Image.Image]()
    style = recipe.styles[name]
    metas = [example.meta for example in plain_examples(context)[:_SAMPLES]]
    with contextlib.ExitStack() as stack:
        if lora.exists():
            stack.enter_context(backbone.lora(lora, str(style.lora)))
        for batch in in_batches(metas, recipe.trainer.batch_size):
            stopping.check()
            prompts = [style_prompt(style.prompt, m["caption"], style.keywords) for m in batch]
            seeds = seeded([derive_seed(recipe.seed, "palette", name, m["key"]) for m in batch])
            blank = torch.zeros(len(batch), 3, recipe.resolution, recipe.resolution)
            text = backbone.encode_text(prompts)
            images += map(to_image, sample(backbone, _SAMPLING, blank, text, seeds))
    return images
