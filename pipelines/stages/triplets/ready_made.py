"""`triplets.source`: store ready-made triplets as a teacher's renderings are stored.

Whole contents are held out, each with one of its triplets. Nothing is rendered or filtered.
"""

import itertools
import logging
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image, ImageOps

from scadapter.configs.errors import UserError
from scadapter.configs.triplets import ORIGINAL, READY_MADE
from scadapter.data.datasets.captions import subject
from scadapter.data.imaging.copies import perceptual_hash
from scadapter.data.imaging.images import BadSampleError, decode_image, to_jpeg
from scadapter.data.seeds import derive_seed
from scadapter.data.sources.entries import MAX_CAPTION, key_number, key_text
from scadapter.data.sources.triplets import TripletFiles, list_triplets
from scadapter.data.storage.files import write_csv
from scadapter.data.storage.shards import HELD_OUT, REFERENCES, RENDERINGS, Record, references_of
from scadapter.pipelines.runtime import stopping
from scadapter.pipelines.runtime.context import Context
from scadapter.pipelines.stages.triplets.references import describe_reference
from scadapter.pipelines.stages.triplets.screening import by_style, publish_verdicts

log = logging.getLogger(__name__)
_ASPECT_TOLERANCE = 0.05


class _Unit(NamedTuple):
    group: str
    number: int
    triplets: list[TripletFiles]

    @property
    def shards(self) -> tuple[str, str, str]:
        """Those of its contents, references and targets."""
        contents, targets = (f"{self.group}-{s}-{self.number:04d}" for s in (ORIGINAL, READY_MADE))
        return contents, references_of(targets), targets

    def signature(self, folder: Path) -> int:
        """It changes with the unit's triplets, and with the size or time of any of their files."""
        paths = [folder / name for name in sorted({*one[:3] for one in self.triplets})]
        stats = (path.stat() for path in paths if path.exists())
        return derive_seed(self.triplets, [(one.st_size, one.st_mtime_ns) for one in stats])


def work(context: Context) -> None:
    shards, (folder, units) = context.shards(), _plan(context)

    def convert(triplet: TripletFiles) -> tuple[Record, Record, Record] | str:
        try:
            return _records(context, folder, triplet)
        except BadSampleError as error:
            return str(error)

    def is_done(unit: _Unit) -> bool:
        if not all(map(shards.is_written, unit.shards)):
            return False
        return shards.read_index(unit.shards[2]).notes["files"] == unit.signature(folder)

    for unit in context.pending(units, is_done, "shards"):
        signature = unit.signature(folder)
        with ThreadPoolExecutor(context.dist.cores) as pool:
            results = list(stopping.checked(pool.map(convert, unit.triplets)))
        made = [one for one in results if not isinstance(one, str)]
        pairs = zip(unit.triplets, results, strict=True)
        skipped = [(triplet.target, one) for triplet, one in pairs if isinstance(one, str)]
        contents, references, targets = unit.shards
        shards.write(contents, {one[0].meta["key"]: one[0] for one in made}.values())
        shards.write(references, (one[1] for one in made))
        shards.write(targets, (one[2] for one in made), {"skipped": skipped, "files": signature})


def finish(context: Context) -> dict[str, Any]:
    shards, units = context.shards(), _plan(context)[1]
    names: dict[str, list[str]] = defaultdict(list)
    skipped: list[tuple[str, str]] = []
    for unit in units:
        contents, references, targets = unit.shards
        names[unit.group] += [contents, targets]
        names[REFERENCES].append(references)
        skipped += shards.read_index(targets).notes["skipped"]
    write_csv(context.folder / "skipped.csv", [("name", "reason"), *skipped])
    shards.write_catalogue(names, context.buckets)
    kept, held_out = (by_style(shards, group) for group in (RENDERINGS, HELD_OUT))
    total = sum(len(unit.triplets) for unit in units)
    is_enough = kept[READY_MADE] and len(held_out[READY_MADE]) > 1
    if not is_enough or len(skipped) > context.recipe.curate.max_failure_rate * total:
        for unit in units:  # The next run reads them again.
            if shards.read_index(unit.shards[2]).notes["skipped"]:
                shards.forget(unit.shards[2])
        raise UserError(
            f"{len(skipped)} of {total} triplets cannot be used, such as {': '.join(skipped[0])}. "
            f"{context.folder / 'skipped.csv'} lists them. Fix those, or raise "
            "curate.max_failure_rate."
        )
    publish_verdicts(context, kept, {})
    counts = {"ready_made": len(kept[READY_MADE]), "held_out": len(held_out[READY_MADE])}
    log.info("%d triplets to train on and %d held out; %d skipped.", *counts.values(), len(skipped))
    return counts | {"skipped": dict(Counter(reason for _, reason in skipped))}


def _plan(context: Context) -> tuple[Path, list[_Unit]]:
    """A content's triplets all lie in one unit, and the smallest keys are held out."""
    recipe, count = context.recipe, context.recipe.curate.held_out
    folder, triplets = list_triplets(str(recipe.triplets.source))
    ordered = sorted(triplets, key=lambda one: (_key(one.content), _key(*one[:3])))
    groups = [list(group) for _, group in itertools.groupby(ordered, lambda one: one.content)]
    if len(groups) < count + 2:
        raise UserError(
            f"triplets.source has {len(groups)} contents, and {count + 2} are needed: "
            "curate.held_out (at least 2), and 2 to train on."
        )
    units = [_Unit(HELD_OUT, 0, [group[0] for group in groups[:count]])]
    for group in groups[count:]:
        if len(units) == 1 or len(units[-1].triplets) >= recipe.triplets.shard_size:
            units.append(_Unit(RENDERINGS, len(units) - 1, []))
        units[-1].triplets.extend(group)
    return folder, units


def _key(*names: str) -> str:
    return key_text(key_number("\0".join(("triplets", *names))))


def _records(context: Context, folder: Path, files: TripletFiles) -> tuple[Record, Record, Record]:
    """A triplet's content, reference and target. Each lists the hashes that would withhold it."""
    side, decoded = context.recipe.resolution, []
    for name in files[:3]:
        try:
            decoded.append(decode_image(folder / name, side))
        except BadSampleError as error:
            raise BadSampleError(f"{name}: {error}") from None
    content, style, target = images = [one.image for one in decoded]
    if abs(content.width * target.height / (content.height * target.width) - 1) > _ASPECT_TOLERANCE:
        raise BadSampleError("the target has another shape than its content")
    size, hashes = context.buckets.nearest(*content.size), list(map(perceptual_hash, images))
    caption = subject(" ".join(files.caption.split())[:MAX_CAPTION])
    key, sizes = _key(files.content), ("width", "height", "full_width", "full_height")
    meta = dict(zip(sizes, (*size, *decoded[0][1]), strict=True)) | {
        "content": key,
        "strength": 1.0,
    }
    meta |= {"caption": caption.encode(errors="replace").decode()}
    plain = meta | {"key": f"{key}-{ORIGINAL}", "style": ORIGINAL, "hashes": hashes[:1]}
    styled = meta | {"key": f"{key}+{_key(*files[:3])}-{READY_MADE}", "style": READY_MADE}
    styled |= {"reference": _key(files.style), "hashes": hashes}

    def record(described: dict[str, Any], image: Image.Image) -> Record:
        fitted = ImageOps.fit(image, (described["width"], described["height"]))
        return Record(described, "jpg", to_jpeg(fitted))

    reference = describe_reference(styled, side)
    return record(plain, content), record(reference, style), record(styled, target)
