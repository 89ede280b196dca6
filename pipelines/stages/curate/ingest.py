"""How `curate` and `pairs` turn their sources into resized, shuffled shards and a held-out one."""

import contextlib
import csv
import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from scadapter.configs.errors import UserError
from scadapter.configs.sources import CurateConfig
from scadapter.data.sources.convert import Skipped, convert_all
from scadapter.data.sources.download import Downloader
from scadapter.data.sources.entries import Entry
from scadapter.data.sources.mirror import CUT, MISSING
from scadapter.data.sources.shard_plan import ShardPlan, make_plans, read_plans
from scadapter.data.sources.source import check_source
from scadapter.data.storage.files import write_csv
from scadapter.data.storage.locks import lock
from scadapter.data.storage.shards import HELD_OUT, TRAIN, Record, Shards, source_of
from scadapter.pipelines.evaluation.split import HASHES
from scadapter.pipelines.runtime import stopping
from scadapter.pipelines.runtime.context import Context
from scadapter.pipelines.runtime.run_files import read_additions
from scadapter.pipelines.stages.curate.deduplication import hold_out_and_deduplicate

log = logging.getLogger(__name__)
_ENOUGH_TO_JUDGE = 50  # Fewer images say little about a shard's failure rate.


def work(context: Context) -> None:
    settings, shards = context.recipe.sources[context.stage], context.shards()
    with lock(context.run, "plan", wait=True):
        plans = make_plans(context.folder, settings, read_additions(context.folder))
        _return_held_out(shards, plans)
    units = [(plan, number) for plan in plans for number in range(len(plan.names))]
    listed, checked = set(shards.listed(TRAIN)), set[int]()

    def is_done(unit: tuple[ShardPlan, int]) -> bool:
        return shards.is_written(unit[0].names[unit[1]])

    with contextlib.closing(Downloader(settings.download)) as downloader:
        for plan, number in context.pending(units, is_done, "shards"):
            name, skipped = plan.names[number], list[Skipped]()
            if name in listed and plan.number not in checked:  # Or it would come out hollow.
                check_source(plan.settings, context.stage)
                checked.add(plan.number)
            records = _records(
                context, plan, plan.entries(number, downloader, stopping.check), skipped
            )
            shards.write(name, records, {"skipped": skipped})


def finish(context: Context) -> dict[str, Any]:
    settings, shards = context.recipe.sources[context.stage], context.shards()
    plans = read_plans(context.folder, settings, read_additions(context.folder))
    names = [*plan.names for plan in plans]
    (context.folder / HASHES).unlink(missing_ok=True)
    skipped = _list_skipped(context, plans)
    skipped += hold_out_and_deduplicate(context, names, skipped)
    reasons = _write_skipped(context, skipped)
    shards.write_catalogue({TRAIN: names, HELD_OUT: [HELD_OUT]}, context.buckets)
    filled = {source_of(name) for name, counts in shards.catalogue(TRAIN).items() if counts}
    for plan in plans:
        if plan.number not in filled:
            raise UserError(
                f"{plan.settings.location} gave no image to train on. "
                f"{context.folder / 'skipped.csv'} says why. Take it out of the sources."
            )
    if damaged := reasons[CUT] + reasons[MISSING]:
        log.warning("%d of %d source shards are cut or missing.", damaged, len(names))
    if reasons:
        (reason, times), listing = reasons.most_common(1)[0], context.folder / "skipped.csv"
        log.info("Skipped %d images (%d: %s). See %s.", reasons.total(), times, reason, listing)
    captioned = _account_for_files(context, plans)
    return {
        "captioned": captioned,
        "images": shards.count(TRAIN),
        "held_out": settings.held_out,
        "shards": len(names),
        "table_rows": {
            key: sum(one.tally.get(key, 0) for one in plans) for plan in plans for key in plan.tally
        },
        "skipped": dict(reasons),
    }


def _account_for_files(context: Context, plans: list[ShardPlan]) -> int:
    """Say how many images have a caption, which it returns, and how many files were left."""
    shards, counts = context.shards(), Counter[bool]()
    counts.update(
        bool(meta["caption"]) for _, meta in shards.scan([HELD_OUT, *shards.listed(TRAIN)])
    )
    log.info("%d images, of which %d have a caption.", counts.total(), counts[True])
    for listing in {plan.number: plan.files for plan in plans if plan.files.exists()}.values():
        with listing.open(newline="") as file:
            left = [name for name, role in csv.reader(file) if role.startswith("left")]
        if left:
            log.info("Left %d other files, such as %s. %s says why.", len(left), left[0], listing)
    return counts[True]


def _return_held_out(shards: Shards, plans: list[ShardPlan]) -> None:
    """If the held-out shard is lost or has another size, remake the shards that gave to it."""
    if shards.is_written(HELD_OUT):
        if len(shards.read_index(HELD_OUT).samples) == plans[0].settings.held_out:
            return
    elif not shards.listed(HELD_OUT):
        return
    check_source(plans[0].settings, shards.folder.name)
    for name in [*plan.names for plan in plans]:
        if shards.is_written(name) and shards.read_index(name).notes.get("held_out"):
            shards.forget(name)
    shards.forget(HELD_OUT)


def _records(
    context: Context, plan: ShardPlan, entries: Iterable[Entry], skipped: list[Skipped]
) -> Iterator[Record]:
    settings, cores, side = plan.settings, context.dist.cores, context.recipe.resolution
    threads = settings.download.threads if plan.source.kind == "table" else cores
    keys: set[str] = set()
    for result in convert_all(entries, settings, side, threads, cores, stopping.check):
        if isinstance(result, Skipped):
            skipped.append(result)
        elif result.meta["key"] in keys:
            skipped.append(Skipped(result.meta["name"], "its name occurs twice", True))
        else:
            keys.add(result.meta["key"])
            yield result
        if len(keys) == plan.quota:
            break
    # Checked before the shard exists, or an outage would leave hollow shards that count as done.
    # An addition may hold nothing but earlier failures.
    if len(keys) + len(skipped) >= _ENOUGH_TO_JUDGE and not plan.addition:
        _check_failures(skipped, len(keys) + len(skipped), settings)


def _check_failures(
    skipped: Iterable[Skipped], attempted: int, settings: CurateConfig, what: str = "images"
) -> None:
    broken = [entry for entry in skipped if entry.broken]
    if len(broken) > settings.max_failure_rate * attempted:
        reason, times = Counter(entry.reason for entry in broken).most_common(1)[0]
        example = next(entry.name for entry in broken if entry.reason == reason)
        raise UserError(
            f"{len(broken)} of {attempted} {what} failed. The commonest cause ({times} times): "
            f"{reason}, as with {example}. Fix that, or raise curate.max_failure_rate."
        )


def _write_skipped(context: Context, skipped: list[Skipped]) -> Counter[str]:
    write_csv(context.folder / "skipped.csv", [("name", "reason"), *(row[:2] for row in skipped)])
    return Counter(entry.reason for entry in skipped)


def _list_skipped(context: Context, plans: list[ShardPlan]) -> list[Skipped]:
    """The samples that these shards left out. It is an error if too many of them were broken."""
    skipped, failing, attempted, shards = [], [], 0, context.shards()
    limit = context.recipe.curate.max_failure_rate
    names = {name: plan for plan in plans for name in plan.names}
    for name, plan in names.items():
        index = shards.read_index(name)
        own = [Skipped(*entry) for entry in index.notes["skipped"]]
        if plan.addition < plans[-1].addition:
            own = [entry for entry in own if not plan.is_tried_again(entry)]
        count = len(index.samples) + index.notes.get("held_out", 0) + len(own)
        skipped += own
        attempted += count
        is_partial = any(entry.reason in (CUT, MISSING) for entry in own)
        if is_partial or sum(entry.broken for entry in own) > limit * count:
            failing.append(name)
    _write_skipped(context, skipped)  # For the user, should the run stop below.
    try:
        _check_failures(skipped, attempted, context.recipe.curate)
        # How many images a cut or missing tar held is unknown, so those are judged as tars.
        tars = [entry for entry in skipped if entry.reason in (CUT, MISSING)]
        _check_failures(tars, len(names), context.recipe.curate, "source shards")
    except UserError:
        for name in failing:  # Shards too small to be judged alone. The next run tries them again.
            shards.forget(name)
        raise
    return skipped
