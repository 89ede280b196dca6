"""The end of `curate`: pick the photos and paintings from which triplets are made."""

import logging
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from typing import Any

from scadapter.configs.errors import UserError
from scadapter.data.datasets.captions import Medium, medium_by_caption
from scadapter.data.imaging.images import to_jpeg
from scadapter.data.imaging.sheets import titled_sheet
from scadapter.data.seeds import derive_rng
from scadapter.data.storage.files import read_json, write_bytes, write_json
from scadapter.data.storage.shards import TRAIN, Meta, SampleId, Shards, addition_of
from scadapter.pipelines.evaluation.split import find_withheld
from scadapter.pipelines.runtime import stopping
from scadapter.pipelines.runtime.context import Context
from scadapter.pipelines.runtime.run_files import PICKS, is_source_in_use, read_additions
lazy from scadapter.pipelines.stages.curate.zero_shot import ZeroShot

log = logging.getLogger(__name__)
RESERVED = "a copy of a held-out or protocol image"
NAMED_OTHER = "its caption names a drawing or a document"
SEEN_OTHER = "CLIP sees a drawing or a document"
DISAGREED = "its caption and CLIP disagree"
_SHOWN_PICKS, _SHOWN_OTHERS = 40, 20

type Outcomes = dict[
    str, list[tuple[SampleId, Meta]]
]  # By kind, or by the reason for passing over.


def pick(context: Context) -> dict[str, Any]:
    """Write the picks and their sheet, and return the counts.

    CLIP decides, unless the caption names another medium. A caption that names none, such as a
    title, is no verdict. Picks that later stages have begun to use stay as they are, and
    images that come later only make up what they lack.
    """
    path, latest = context.folder / PICKS, read_additions(context.folder)
    is_kept = path.exists() and is_source_in_use(context.recipe, context.run)
    stored: Any = read_json(path) if is_kept else {"picks": [], "passed_over": {}, "addition": -1}
    if (seen := stored.get("addition", 0)) < latest:
        outcomes: Outcomes = defaultdict(list, photo=[], painting=[])
        media = {entry["key"]: entry["kind"] for entry in stored["picks"]}
        earlier = {meta["key"]: (one, meta) for one, meta in read_picks(context)} if media else {}
        for key in filter(earlier.__contains__, media):
            outcomes[media[key]].append(earlier[key])
        for addition in range(seen + 1, latest + 1):
            _sort_out(context, outcomes, addition)
        _report(context, outcomes, Counter(stored["passed_over"]), latest)
    stored = read_json(path)
    kinds = Counter(entry["kind"] for entry in stored["picks"])
    counts = {"photos": kinds["photo"], "paintings": kinds["painting"]}
    return counts | {"passed_over": stored["passed_over"]}


def _sort_out(context: Context, outcomes: Outcomes, addition: int) -> None:
    settings, shards = context.recipe.curate.picks, context.shards()
    wanted: dict[Medium, int] = {"photo": settings.photos, "painting": settings.paintings}
    classify = ZeroShot(context) if settings.zero_shot else None
    withheld, judged = find_withheld(context).keys_in("curate"), set[str]()
    # Most captions that name no medium are of photos. Once there are enough of those, CLIP is
    # spared such images until the ones that are called paintings have run out.
    for is_last_pass in (False, True):
        for samples in shuffled_shards(shards, context.recipe.seed, "picks", judged, addition):
            stopping.check()
            lacking = {kind for kind in wanted if len(outcomes[kind]) < wanted[kind]}
            if not lacking:
                return
            takes_silent = "photo" in lacking or (is_last_pass and classify)
            said = {sample_id: medium_by_caption(meta["caption"]) for sample_id, meta in samples}
            asked = []
            for sample_id, meta in samples:
                if meta["key"] in withheld or said[sample_id] == "other":
                    reason = RESERVED if meta["key"] in withheld else NAMED_OTHER
                    outcomes[reason].append((sample_id, {}))
                elif said[sample_id] in lacking or (said[sample_id] is None and takes_silent):
                    asked.append((sample_id, meta))
                else:
                    continue
                judged.add(meta["key"])
            seen = classify(asked) if classify and asked else said
            for sample_id, meta in asked:
                kind = seen[sample_id] or "photo"
                if kind == "other" or said[sample_id] not in (None, kind):
                    outcomes[SEEN_OTHER if kind == "other" else DISAGREED].append((sample_id, {}))
                elif len(outcomes[kind]) < wanted[kind]:
                    outcomes[kind].append((sample_id, meta))


def shuffled_shards(
    shards: Shards, seed: int, purpose: str, without: Collection[str], only: int | None = None
) -> Iterator[list[tuple[SampleId, Meta]]]:
    """The training samples `without` some keys, a shard at a time, so that few are opened.

    An addition comes after all earlier ones, whose order it does not change. `only` selects one.
    """
    every, rng = list(shards.catalogue(TRAIN)), derive_rng(seed, purpose)
    for addition in sorted(set(map(addition_of, every))) if only is None else [only]:
        names = [name for name in every if addition_of(name) == addition]
        for number in rng.permutation(len(names)):
            samples = list(shards.scan([names[number]]))
            shuffled = (samples[row] for row in rng.permutation(len(samples)))
            yield [sample for sample in shuffled if sample[1]["key"] not in without]


def read_picks(context: Context) -> list[tuple[SampleId, Meta]]:
    """The picked samples, in the order of their shards, with later additions last."""
    picks = read_json(context.run / "curate" / PICKS)["picks"]
    keys, names = {entry["key"] for entry in picks}, sorted({entry["shard"] for entry in picks})
    names.sort(key=addition_of)
    return [sample for sample in context.shards("curate").scan(names) if sample[1]["key"] in keys]


def _report(context: Context, outcomes: Outcomes, passed_over: Counter[str], addition: int) -> None:
    settings, shards = context.recipe.curate.picks, context.shards()
    wanted = {"photo": settings.photos, "painting": settings.paintings}
    passed_over.update({why: len(found) for why, found in outcomes.items() if why not in wanted})
    groups = {}
    for outcome, found in outcomes.items():
        title = f"Picked as {outcome}s" if outcome in wanted else f"Passed over, {outcome}"
        shown = found[: _SHOWN_PICKS if outcome in wanted else _SHOWN_OTHERS]
        groups[f"{title}: {len(found):,}"] = [
            shards.read(sample_id).image() for sample_id, _ in shown
        ]
    sheet = context.folder / "picks.jpg"
    write_bytes(sheet, to_jpeg(titled_sheet(groups)))
    context.tracker.image("picks", sheet)
    rows = [(outcome, len(found)) for outcome, found in outcomes.items()]
    context.tracker.table("outcomes", ("outcome", "images"), rows)
    log.info("%s. See %s.", ". ".join(groups), sheet)
    entries = [
        {"key": meta["key"], "shard": sample_id.shard, "kind": kind}
        for kind in wanted
        for sample_id, meta in outcomes[kind]
    ]
    if len(entries) < 2:
        raise UserError(
            "Fewer than 2 images of the source pass as the photos or paintings that curate.picks "
            f"asks for; {sheet} shows why. Add images, or set curate.picks.zero_shot=false to go "
            "by captions alone."
        )
    for kind, count in wanted.items():
        if len(outcomes[kind]) < count:
            log.warning("The source has only %d of the %d %ss.", len(outcomes[kind]), count, kind)
    document = {"version": 1, "picks": entries, "passed_over": passed_over, "addition": addition}
    write_json(context.folder / PICKS, document, indent=None)
