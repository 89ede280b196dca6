"""The start of `loras`: the example images of a style, and its direction in CLIP's space."""

import itertools
import re
from pathlib import Path
from typing import NamedTuple

from PIL import Image
from torch import Tensor
from torch.nn.functional import normalize

from scadapter.configs.locations import local_path
from scadapter.configs.schema import Style
from scadapter.data.captions import word_pattern
from scadapter.data.filters import FILTERS
from scadapter.data.images import load_image
from scadapter.data.pixels import to_image, to_tensor
from scadapter.data.shards import Meta, Place
from scadapter.data.sources.entries import key_text
from scadapter.data.sources.folder import list_folder
from scadapter.pipelines.embedding import Embedder
from scadapter.pipelines.running.context import Context
from scadapter.pipelines.stages.picks import shuffled_shards


class Example(NamedTuple):
    image: Image.Image
    meta: Meta


def find_examples(context: Context, style: Style, embedder: Embedder) -> list[Example]:
    if style.examples:
        return _from_folder(local_path(style.examples) or Path(), context.recipe.resolution)
    if style.keywords:
        return _by_caption_and_score(context, style, embedder)
    if look := style.filter or style.imitate:
        plain = _plain_examples(context)
        return [Example(to_image(FILTERS[look](to_tensor(image))), meta) for image, meta in plain]
    return []


def style_direction(
    context: Context, style: Style, examples: list[Example], embedder: Embedder
) -> Tensor:
    """The unit vector along which an image's embedding moves when it takes the style."""
    if style.prompt and not style.filter:  # Words are free of what the examples happen to show.
        styled, plain = embedder.texts([style.prompt, "an image"])
    else:
        styled, plain = (
            embedder.images(group, lambda example: example.image).mean(0)
            for group in (examples, _plain_examples(context))
        )
    return normalize(styled - plain, dim=0)


def _from_source(context: Context, count: int, pattern: str = "") -> list[tuple[Place, Meta]]:
    shards = shuffled_shards(context.shards("curate"), context.recipe.seed, "examples")
    search = re.compile(pattern).search
    matching = (sample for samples in shards for sample in samples if search(sample[1]["caption"]))
    return list(itertools.islice(matching, count))


def _plain_examples(context: Context) -> list[Example]:
    shards, samples = context.shards("curate"), _from_source(context, context.recipe.loras.examples)
    return [Example(shards.read(place).image(), meta) for place, meta in samples]


def _by_caption_and_score(context: Context, style: Style, embedder: Embedder) -> list[Example]:
    settings, shards = context.recipe.loras, context.shards("curate")
    found = _from_source(context, settings.candidates, word_pattern(style.keywords))
    if not found:
        return []
    embeddings = embedder.images(found, lambda sample: shards.read(sample[0]).image())
    scores = embeddings @ embedder.texts([style.prompt])[0]
    best = scores.argsort(descending=True, stable=True)[: settings.examples].tolist()
    chosen = [found[number] for number in best if scores[number] >= settings.min_clip_score]
    return [Example(shards.read(place).image(), meta) for place, meta in chosen]


def _from_folder(folder: Path, resolution: int) -> list[Example]:
    examples = []
    for row in list_folder(folder):
        image, (full_width, full_height) = load_image(folder / row["name"], resolution)
        meta: Meta = {"key": key_text(row["key"]), "caption": str(row.get("caption") or "").strip()}
        meta |= {"width": image.width, "height": image.height}
        examples.append(
            Example(image, meta | {"full_width": full_width, "full_height": full_height})
        )
    return examples
