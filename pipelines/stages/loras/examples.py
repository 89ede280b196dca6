"""The start of `loras`: the example images of a style, and its direction in CLIP's space."""

import itertools
import logging
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from PIL import Image
from torch import Tensor
from torch.nn.functional import normalize

from scadapter.configs.errors import UserError
from scadapter.configs.locations import local_path
from scadapter.configs.triplets import StyleConfig
from scadapter.data.datasets.captions import word_pattern
from scadapter.data.imaging.copies import as_array, find_matches, perceptual_hash
from scadapter.data.imaging.filters import FILTERS
from scadapter.data.imaging.images import load_image
from scadapter.data.imaging.pixels import to_image, to_tensor
from scadapter.data.sources.entries import key_text
from scadapter.data.sources.folder import list_folder
from scadapter.data.storage.shards import Meta, SampleId
from scadapter.pipelines.runtime.context import Context
from scadapter.pipelines.runtime.embedding import Embedder
from scadapter.pipelines.runtime.stage_outputs import read_withheld
from scadapter.pipelines.stages.curate.picks import shuffled_shards

log = logging.getLogger(__name__)
# An example must fit its style's prompt better than this share of some images without its keywords.
_UNRELATED, _UNRELATED_QUANTILE = 100, 0.9


class Example(NamedTuple):
    image: Image.Image
    meta: Meta


def find_examples(context: Context, name: str, embedder: Embedder) -> list[Example]:
    """The examples of the style `name`. None is a copy of an image that the run is scored on."""
    style = context.recipe.styles[name]
    if style.examples:
        examples = _from_folder(local_path(style.examples) or Path(), context.recipe.resolution)
        return _without_reserved(context, name, examples)
    if style.keywords:
        return _by_caption_and_score(context, style, embedder)
    if filter_name := style.filter or style.imitate:
        plain = plain_examples(context)
        return [
            Example(to_image(FILTERS[filter_name](to_tensor(image))), meta) for image, meta in plain
        ]
    return []


def style_direction(
    context: Context, style: StyleConfig, examples: list[Example], embedder: Embedder
) -> Tensor:
    """The unit vector along which an image's embedding moves when it takes the style."""
    if style.prompt:  # Words are free of what the examples happen to show.
        styled, plain = embedder.texts([style.prompt, "an image"])
    else:
        styled, plain = (
            embedder.images(group, lambda example: example.image).mean(0)
            for group in (examples, plain_examples(context))
        )
    return normalize(styled - plain, dim=0)


def plain_examples(context: Context) -> list[Example]:
    """Source images as they are."""
    shards, samples = context.shards("curate"), _from_source(context, context.recipe.loras.examples)
    return [Example(shards.read(sample_id).image(), meta) for sample_id, meta in samples]


def _from_source(
    context: Context, count: int, takes: Callable[[str], object] = lambda _: True
) -> list[tuple[SampleId, Meta]]:
    """The first `count` images, in a seeded order, whose caption it `takes`."""
    withheld = read_withheld(context.folder).keys_in("curate")
    shards = shuffled_shards(context.shards("curate"), context.recipe.seed, "examples", withheld)
    matching = (sample for samples in shards for sample in samples if takes(sample[1]["caption"]))
    return list(itertools.islice(matching, count))


def _by_caption_and_score(
    context: Context, style: StyleConfig, embedder: Embedder
) -> list[Example]:
    settings, shards = context.recipe.loras, context.shards("curate")
    has_keyword = re.compile(word_pattern(style.keywords)).search

    def scores_of(samples: list[tuple[SampleId, Meta]]) -> Tensor:
        embeddings = embedder.images(samples, lambda sample: shards.read(sample[0]).image())
        return embeddings @ embedder.texts([style.prompt])[0]

    found = _from_source(context, settings.candidates, has_keyword)
    if not found:
        return []
    scores, least = scores_of(found), settings.min_clip_score
    if least is None:
        unrelated = _from_source(context, _UNRELATED, lambda caption: not has_keyword(caption))
        least = scores_of(unrelated).quantile(_UNRELATED_QUANTILE).item() if unrelated else -1
    best = scores.argsort(descending=True, stable=True)[: settings.examples].tolist()
    chosen = [found[number] for number in best if scores[number] >= least]
    return [Example(shards.read(sample_id).image(), meta) for sample_id, meta in chosen]


def _without_reserved(context: Context, name: str, examples: list[Example]) -> list[Example]:
    hashes = as_array(example.meta["phash"] for example in examples)
    copies = set(find_matches(hashes, as_array(read_withheld(context.folder).reserved))[:, 0])
    if len(copies) == len(examples):
        raise UserError(
            f"Every image in styles.{name}.examples is also held out or in a protocol. Add others."
        )
    if copies:
        log.info("%s: left out %d examples that are held out or in a protocol.", name, len(copies))
    return [example for number, example in enumerate(examples) if number not in copies]


def _from_folder(folder: Path, resolution: int) -> list[Example]:
    examples = []
    for row in list_folder(folder):
        image, (full_width, full_height) = load_image(folder / row["name"], resolution)
        meta: Meta = {"key": key_text(row["key"]), "caption": str(row.get("caption") or "").strip()}
        meta |= {"width": image.width, "height": image.height, "phash": perceptual_hash(image)}
        examples.append(
            Example(image, meta | {"full_width": full_width, "full_height": full_height})
        )
    return examples
