"""The end of `triplets`: reject renderings that lost their content or did not take their style.

Only the verdicts are written here, so other thresholds cost no rendering.
"""

import logging
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from scadapter.configs.errors import UserError
from scadapter.configs.schema import ORIGINAL
from scadapter.data.files import read_json, write_bytes, write_json
from scadapter.data.images import to_jpeg
from scadapter.data.pixels import to_tensor
from scadapter.data.renderings import Rendering, Renderings
from scadapter.data.shards import CONTROLS, PALETTE_ONLY, RENDERINGS, Meta, Place, Shards
from scadapter.data.sheets import contact_sheet, crossed_out, titled_sheet
from scadapter.models.metrics.plain import EDGE_SIDE
from scadapter.pipelines.running.context import Context
from scadapter.pipelines.running.split import read_withheld
from scadapter.pipelines.stages.calibration import (
    CALIBRATION_IMAGES,
    Shifts,
    judge_style,
    structure_threshold,
)
from scadapter.pipelines.stages.loras import read_style
from scadapter.pipelines.stages.picks import read_kinds

log = logging.getLogger(__name__)
_VERDICTS = {"kept": "kept", "lost_content": "lost their content", "no_style": "took no style"}

type Samples = list[tuple[Place, Meta]]


def shifts_path(folder: Path, shard: str) -> Path:
    """Its array has a row for each rendering of the shard: its embedding less its content's."""
    return folder / "shifts" / f"{shard}.npy"


def read_rejected(run: Path) -> set[str]:
    return set(read_json(run / "triplets" / "rejected.json")["rejected"])


def training_renderings(context: Context, shards: Shards) -> Renderings:
    """Those that passed, in the looks that the recipe trains on, of contents that it may see."""
    recipe, rejected = context.recipe, read_rejected(context.run)
    withheld, looks = read_withheld(context.folder).keys_in("curate"), set(recipe.trained_looks)
    kinds = read_kinds(context.run)
    filtered = {name for name, style in recipe.styles.items() if style.filter or style.imitate}

    def keep(meta: Meta) -> bool:
        return meta["style"] in looks and not (
            meta["key"] in rejected or meta["content"] in withheld
        )

    def medium(row: Rendering) -> str | None:
        """A filtered painting is still a painting, and so no reference for a filtered photo."""
        return kinds.get(row.content) if row.style in filtered else None

    renderings = Renderings(shards, RENDERINGS, keep, medium)
    if not renderings.targets:
        raise UserError("No style has two renderings to make a triplet of. Raise curate.picks.")
    return renderings


def screen(context: Context) -> dict[str, Any]:
    """Write the verdicts and their sheets, and return the counts and thresholds of each style."""
    recipe, shards = context.recipe, context.shards()
    groups = {group: _by_style(shards, group) for group in (RENDERINGS, CONTROLS, PALETTE_ONLY)}
    renderings = groups[RENDERINGS]
    outcomes: dict[str, dict[str, Samples]] = {}
    counts: dict[str, dict[str, Any]] = {}
    for style in recipe.looks:
        verdicts, measured = _judge(context, style, groups)
        outcomes[style] = {verdict: [] for verdict in _VERDICTS}
        for sample, verdict in zip(renderings[style], verdicts, strict=True):
            outcomes[style][verdict].append(sample)
        counts[style] = {name: len(found) for name, found in outcomes[style].items()} | measured
    rejected = {
        meta["key"]: verdict
        for by_verdict in outcomes.values()
        for verdict in ("lost_content", "no_style")
        for _, meta in by_verdict[verdict]
    }
    write_json(context.folder / "rejected.json", {"version": 1, "rejected": rejected}, None)
    _write_overview(context, renderings, set(rejected))
    _write_verdicts(context, outcomes, groups)
    rows = [(style, *figures.values()) for style, figures in counts.items()]
    context.tracker.table("filter", ("style", *counts[ORIGINAL]), rows)
    _check_enough(context, outcomes)
    return {"styles": counts}


def _by_style(shards: Shards, group: str) -> dict[str, Samples]:
    samples = defaultdict(list)
    for place, meta in shards.scan(shards.catalogue(group)):
        samples[meta["style"]].append((place, meta))
    return samples


def _judge(
    context: Context, name: str, groups: dict[str, dict[str, Samples]]
) -> tuple[list[str], dict[str, float | None]]:
    """The verdict on each rendering in the style `name`, and the figures that were measured."""
    renderings, keep = groups[RENDERINGS], context.recipe.triplets.keep
    samples, separation, wins = renderings[name], None, None
    if name == ORIGINAL:
        return ["kept"] * len(samples), dict.fromkeys(("min_structure", "separation", "wins"))
    style = context.recipe.styles[name]

    def column(key: str) -> np.ndarray:
        return np.array([meta[key] for _, meta in samples])

    least = keep.min_structure if style.min_structure is None else style.min_structure
    if least is None:
        least = structure_threshold(*_first_pairs(context, samples, renderings[ORIGINAL]))
    if style.filter:  # What a filter gives is its style, by definition.
        took_style = np.ones(len(samples), bool)
    elif keep.min_style is not None:
        took_style = column("style_score") >= keep.min_style * column("strength")
    else:
        (own, controls, palette_only), direction = _read_shifts(
            context, name, [group[name] for group in groups.values()]
        )
        took_style, separation, wins = judge_style(own, controls, palette_only, direction)
    faults = [column("structure_score") < least, ~took_style]
    verdicts = np.select(faults, ["lost_content", "no_style"], "kept").tolist()
    return verdicts, {"min_structure": least, "separation": separation, "wins": wins}


def _first_pairs(context: Context, styled: Samples, originals: Samples) -> list[torch.Tensor]:
    """The pixels of the first renderings, and those of their contents, as small squares."""
    shards, size = context.shards(), (min(EDGE_SIDE, context.recipe.resolution),) * 2
    original_of = {meta["content"]: place for place, meta in originals}
    pairs = [(place, original_of[meta["content"]]) for place, meta in styled[:CALIBRATION_IMAGES]]

    def pixels(place: Place) -> torch.Tensor:
        return to_tensor(shards.read(place).image().resize(size, Image.Resampling.BOX))

    return [torch.stack(list(map(pixels, places))) for places in zip(*pairs, strict=True)]


def _read_shifts(
    context: Context, name: str, groups: list[Samples]
) -> tuple[list[Shifts], np.ndarray]:
    """Those of each group, and the style's direction in the same space."""
    names = {place.shard for samples in groups for place, _ in samples}
    paths = {shard: shifts_path(context.folder, shard) for shard in names}
    is_whole = all(path.exists() for path in paths.values())  # Version 1 kept only style_score.
    stored = {shard: np.load(path) for shard, path in paths.items() if is_whole}

    def gather(samples: Samples) -> Shifts:
        vectors = [stored[p.shard][p.row] if is_whole else [m["style_score"]] for p, m in samples]
        contents = np.array([int(meta["content"], 16) for _, meta in samples], np.uint64)
        strengths = np.array([meta["strength"] for _, meta in samples])
        return Shifts(np.array(vectors, float), contents, strengths)

    direction = read_style(context, name).direction.double().numpy() if is_whole else np.ones(1)
    return list(map(gather, groups)), direction


def _check_enough(context: Context, outcomes: dict[str, dict[str, Samples]]) -> None:
    """Say how each style fared, and stop if one has too little to train on."""
    failures = []
    for style in context.recipe.styles:
        kept, lost, plain = map(len, outcomes[style].values())
        total, references = kept + lost + plain, [m["strength"] for _, m in outcomes[style]["kept"]]
        summary = f"{kept} of {total} passed; {lost} lost their content and {plain} took no style"
        log.info("%s: %s.", style, summary)
        if references.count(1) < 2 or kept < context.recipe.triplets.keep.min_rate * total:
            failures.append(f"{style}: {summary}")
    if failures:
        more = f" {len(failures) - 1} more styles failed too." * (len(failures) > 1)
        raise UserError(
            f"Too few renderings in the style {failures[0]}.{more} A style needs 2 at full "
            f"strength, and a share of triplets.keep.min_rate. See "
            f"{context.folder / 'verdicts.jpg'}. Change the style or its LoRA. Or set "
            "triplets.keep.min_structure, min_style or min_rate, which renders nothing again."
        )


def _write_overview(context: Context, renderings: dict[str, Samples], rejected: set[str]) -> None:
    """Ten contents down, and every look across."""
    shards, looks = context.shards(), context.recipe.looks
    columns = [sorted(renderings[look], key=lambda one: one[1]["content"])[:10] for look in looks]

    def tile(place: Place, meta: Meta) -> Image.Image:
        image = shards.read(place).image()
        return crossed_out(image) if meta["key"] in rejected else image

    rows = [[tile(*sample) for sample in row] for row in zip(*columns, strict=True)]
    write_bytes(context.folder / "sheet.jpg", to_jpeg(contact_sheet(rows, looks)))
    context.tracker.image("renderings", context.folder / "sheet.jpg")


def _write_verdicts(
    context: Context, outcomes: dict[str, dict[str, Samples]], made: dict[str, dict[str, Samples]]
) -> None:
    """For each style, two rows of controls and a row for each verdict."""
    shards, groups = context.shards(), {}
    for style in context.recipe.styles:
        rows = {"controls, rendered without the style": made[CONTROLS][style]}
        rows["rendered with its palette alone"] = made[PALETTE_ONLY][style]
        rows |= {_VERDICTS[verdict]: samples for verdict, samples in outcomes[style].items()}
        for words, samples in rows.items():
            images = [shards.read(place).image() for place, _ in samples[:10]]
            groups[f"{style}: {len(samples):,} {words}"] = images
    write_bytes(context.folder / "verdicts.jpg", to_jpeg(titled_sheet(groups)))
    context.tracker.image("verdicts", context.folder / "verdicts.jpg")
