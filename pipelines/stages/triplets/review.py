"""`review.html`: every training rendering with its verdict, to choose those to leave out."""

import io
import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from PIL import Image, ImageOps

from scadapter.configs.triplets import ORIGINAL
from scadapter.data.imaging.images import to_jpeg
from scadapter.data.storage.files import write_bytes
from scadapter.data.storage.shards import SampleId, Shards, references_of
from scadapter.pipelines.reporting.templates import render_template
from scadapter.pipelines.runtime import stopping
from scadapter.pipelines.runtime.context import Context
from scadapter.pipelines.stages.triplets.references import Samples
from scadapter.pipelines.stages.triplets.rejections import LISTED

_SIDE = 160
_MAX_JPEG_SIDE = 65_000


def write_review(
    context: Context, renderings: dict[str, Samples], rejected: dict[str, str]
) -> None:
    """A shard's thumbnails are one picture, so that a cluster's disk gets few files."""
    shards, samples = context.shards(), [*one for one in renderings.values()]
    names = {one.shard for one, _ in samples}
    names |= {references_of(one.shard) for one, meta in samples if "reference" in meta}
    numbers = {name: number for number, name in enumerate(sorted(names))}
    with ThreadPoolExecutor(context.dist.cores) as pool:
        sheets = list(stopping.checked(pool.map(lambda name: _thumbnails(shards, name), numbers)))
    originals = {meta["content"]: one for one, meta in renderings[ORIGINAL]}

    def row(sample_id: SampleId, meta: dict[str, Any]) -> list[Any]:
        shown = [originals[meta["content"]], sample_id]
        if "reference" in meta:
            shown.insert(1, sample_id._replace(shard=references_of(sample_id.shard)))
        scores = [meta.get(name) for name in ("structure_score", "style_score", "strength")]
        places = [[numbers[one.shard], one.row] for one in shown]
        return [meta["key"], rejected.get(meta["key"]), *scores, places]

    styles = [
        [name, [row(*one) for one in renderings[name]]] for name in context.recipe.style_names[1:]
    ]
    data = {"sheets": sheets, "styles": styles, "listed": LISTED, "side": _SIDE}
    page = render_template("review.html", name=context.run.name, stand_in=False, data=data)
    write_bytes(context.folder / "review.html", page.encode(errors="replace"))


def _thumbnails(shards: Shards, name: str) -> tuple[str, int]:
    """The path of the shard's sheet from the page, and its columns. It is drawn once."""
    index = shards.read_index(name)
    count, path = len(index.samples), f"review/{name}.{index.sha256[:8]}.jpg"
    columns = max(1, math.ceil(math.sqrt(count)))
    if not (shards.folder / path).exists():
        side = min(_SIDE, _MAX_JPEG_SIDE // columns)
        sheet = Image.new("RGB", (columns * side,) * 2, "white")
        for row in range(count):
            with Image.open(io.BytesIO(shards.read(SampleId(name, row)).payload)) as image:
                image.draft("RGB", (side, side))
                tile = ImageOps.pad(image, (side, side), color="white")
            sheet.paste(tile, (row % columns * side, row // columns * side))
        write_bytes(shards.folder / path, to_jpeg(sheet, 80))
    return path, columns
