"""The end of `curate`: pick the photos and paintings from which triplets are made."""

import logging
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from scadapter.configs.errors import UserError
from scadapter.data.captions import Kind, kind_by_caption
from scadapter.data.files import read_json, write_bytes, write_json
from scadapter.data.images import to_jpeg
from scadapter.data.seeds import derive_rng, derive_seed
from scadapter.data.shards import TRAIN, Meta, Place, Shards
from scadapter.data.sheets import contact_sheet
from scadapter.pipelines.running import stopping
from scadapter.pipelines.running.context import Context
from scadapter.pipelines.running.records import read_inputs
lazy from scadapter.pipelines.embedding import Embedder

log = logging.getLogger(__name__)
_CLASSES: dict[str, Kind] = {
    "a photo of a landscape": "photo",
    "a photo of a building or a street": "photo",
    "a photo of people": "photo",
    "a photo of an animal or a plant": "photo",
    "a photo of an everyday object": "photo",
    "an oil painting": "painting",
    "a watercolor painting": "painting",
    "a painted portrait": "painting",
    "a scanned page of text": "other",
    "a handwritten document": "other",
    "a map or a diagram": "other",
    "a museum specimen with a label and a ruler": "other",
    "a pressed plant on a herbarium sheet": "other",
}
_SHOWN = 40  # Of each kind, on the contact sheet.


def pick(context: Context) -> dict[str, Any]:
    """Caption and pixels must agree. An image without a caption is judged by its pixels alone."""
    settings, shards = context.recipe.curate.picks, context.shards()
    wanted: dict[Kind, int] = {"photo": settings.photos, "painting": settings.paintings}
    picked: dict[Kind, list[tuple[Place, Meta]]] = {kind: [] for kind in wanted}
    passed_over: Counter[str] = Counter()
    classify = _ZeroShot(context) if settings.zero_shot else None
    for samples in shuffled_shards(shards, context.recipe.seed, "picks"):
        stopping.check()
        lacking = {kind for kind in wanted if len(picked[kind]) < wanted[kind]}
        if not lacking:
            break
        said = {place: kind_by_caption(meta["caption"]) for place, meta in samples}
        passed_over["by caption"] += sum(kind == "other" for kind in said.values())
        samples = [
            (place, meta)
            for place, meta in samples
            if said[place] in lacking or (classify and not meta["caption"])
        ]
        seen = classify(samples) if classify and samples else said
        for place, meta in samples:
            kind = seen[place]
            if kind == "other" or (meta["caption"] and kind != said[place]):
                passed_over["by CLIP"] += 1
            elif len(picked[kind]) < wanted[kind]:
                picked[kind].append((place, meta))
    _report(context, picked, wanted)
    counts = {f"{kind}s": len(found) for kind, found in picked.items()}
    return counts | {"passed_over": dict(+passed_over)}


def shuffled_shards(shards: Shards, seed: int, purpose: str) -> Iterator[list[tuple[Place, Meta]]]:
    """The training samples a shard at a time, so that few shards need to be opened."""
    names = list(shards.catalogue(TRAIN))
    rng = derive_rng(seed, purpose)
    for number in rng.permutation(len(names)):
        samples = list(shards.scan([names[number]]))
        yield [samples[row] for row in rng.permutation(len(samples))]


def read_picks(context: Context) -> list[tuple[Place, Meta]]:
    """In the order of their shards."""
    picks = read_json(context.run / "curate" / "picks.json")["picks"]
    keys, names = {entry["key"] for entry in picks}, sorted({entry["shard"] for entry in picks})
    return [sample for sample in context.shards("curate").scan(names) if sample[1]["key"] in keys]


class _ZeroShot:
    """Its verdicts are saved shard by shard, as on a CPU they take hours."""

    def __init__(self, context: Context) -> None:
        self.embedder, self.shards = Embedder(context), context.shards()
        clip = (context.recipe.models.clip, read_inputs(context.folder).get("models.clip"))
        self.folder = context.folder / "zero-shot" / f"{derive_seed(*clip, *_CLASSES):x}"

    @cached_property
    def classes(self) -> Any:
        return self.embedder.texts(list(_CLASSES))

    def __call__(self, samples: list[tuple[Place, Meta]]) -> dict[Place, Kind]:
        """For samples of one shard."""
        path = self.folder / f"{samples[0][0].shard}.json"
        known = read_json(path) if path.exists() else {}
        if new := [(place, meta) for place, meta in samples if meta["key"] not in known]:
            embeddings = self.embedder.images(new, lambda one: self.shards.read(one[0]).image())
            kinds, best = list(_CLASSES.values()), (embeddings @ self.classes.T).argmax(1).tolist()
            known |= {meta["key"]: kinds[n] for (_, meta), n in zip(new, best, strict=True)}
            write_json(path, known, indent=None)
        return {place: known[meta["key"]] for place, meta in samples}


def _report(
    context: Context, picked: dict[Kind, list[tuple[Place, Meta]]], wanted: dict[Kind, int]
) -> None:
    if sum(map(len, picked.values())) < 2:
        raise UserError(
            "Fewer than 2 images of the source pass as the photos or paintings that curate.picks "
            "asks for. Add images, or set curate.picks.zero_shot=false to go by captions alone."
        )
    entries, rows, shards = [], [], context.shards()
    for kind, found in picked.items():
        if len(found) < wanted[kind]:
            log.warning("The source has only %d of the %d %ss.", len(found), wanted[kind], kind)
        entries += [{"key": m["key"], "shard": place.shard, "kind": kind} for place, m in found]
        images = [shards.read(place).image() for place, _ in found[:_SHOWN]]
        rows += [images[start : start + 10] for start in range(0, len(images), 10)]
    write_json(context.folder / "picks.json", {"version": 1, "picks": entries}, indent=None)
    write_bytes(context.folder / "picks.jpg", to_jpeg(contact_sheet(rows)))
    context.tracker.image("picks", context.folder / "picks.jpg")
