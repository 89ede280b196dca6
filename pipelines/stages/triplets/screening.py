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
from scadapter.configs.triplets import CALIBRATION_IMAGES, ORIGINAL
from scadapter.data.imaging.images import to_jpeg
from scadapter.data.imaging.pixels import to_tensor
from scadapter.data.imaging.sheets import contact_sheet, crossed_out, titled_sheet, with_inset
from scadapter.data.storage.files import write_bytes
from scadapter.data.storage.shards import (
    CONTROLS,
    PALETTE_ONLY,
    RENDERINGS,
    Meta,
    SampleId,
    Shards,
    references_of,
)
from scadapter.models.metrics.plain import EDGE_SIDE
from scadapter.pipelines.runtime.context import Context
from scadapter.pipelines.runtime.stage_outputs import read_style
from scadapter.pipelines.stages.triplets.calibration import (
    Shifts,
    filter_by_style,
    structure_threshold,
)
from scadapter.pipelines.stages.triplets.references import Samples
from scadapter.pipelines.stages.triplets.rejections import write_rejections
from scadapter.pipelines.stages.triplets.review import write_review

log = logging.getLogger(__name__)
_VERDICTS = {"kept": "kept", "lost_content": "lost their content", "no_style": "took no style"}


def shifts_path(folder: Path, shard: str) -> Path:
    """The file with a row for each rendering of the shard: its embedding less its content's."""
    return folder / "shifts" / f"{shard}.npy"


def screen(context: Context) -> dict[str, Any]:
    """Write the verdicts and their sheets, and return the counts and thresholds of each style."""
    recipe, shards = context.recipe, context.shards()
    groups = {group: by_style(shards, group) for group in (RENDERINGS, CONTROLS, PALETTE_ONLY)}
    renderings = groups[RENDERINGS]
    outcomes: dict[str, dict[str, Samples]] = {}
    counts: dict[str, dict[str, Any]] = {}
    for style in recipe.style_names:
        verdicts, measured = _verdicts(context, style, groups)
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
    publish_verdicts(context, renderings, rejected)
    _write_verdicts(context, outcomes, groups)
    rows = [(style, *figures.values()) for style, figures in counts.items()]
    context.tracker.table("filter", ("style", *counts[ORIGINAL]), rows)
    _check_enough(context, outcomes)
    return {"styles": counts}


def publish_verdicts(
    context: Context, renderings: dict[str, Samples], filtered: dict[str, str]
) -> None:
    """Write which renderings are left out, by the filter or by the user, and show them."""
    keys = {meta["key"] for name in context.recipe.style_names[1:] for _, meta in renderings[name]}
    rejected = write_rejections(context, filtered, keys)
    _write_overview(context, renderings, set(rejected))
    write_review(context, renderings, rejected)


def by_style(shards: Shards, group: str) -> dict[str, Samples]:
    samples = defaultdict(list)
    for sample_id, meta in shards.scan(shards.catalogue(group)):
        samples[meta["style"]].append((sample_id, meta))
    return samples


def _verdicts(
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
    if not style.uses_lora:  # What a filter or a teacher gives is its style, by definition.
        took_style = np.ones(len(samples), bool)
    elif keep.min_style is not None:
        took_style = column("style_score") >= keep.min_style * column("strength")
    else:
        (own, controls, palette_only), direction = _read_shifts(
            context, name, [groups[group][name] for group in (RENDERINGS, CONTROLS, PALETTE_ONLY)]
        )
        took_style, separation, wins = filter_by_style(own, controls, palette_only, direction)
    faults = [column("structure_score") < least, ~took_style]
    verdicts = np.select(faults, ["lost_content", "no_style"], "kept").tolist()
    return verdicts, {"min_structure": least, "separation": separation, "wins": wins}


def _first_pairs(context: Context, styled: Samples, originals: Samples) -> list[torch.Tensor]:
    """The pixels of the first renderings, and those of their contents, as small squares."""
    shards, size = context.shards(), (min(EDGE_SIDE, context.recipe.resolution),) * 2
    original_of = {meta["content"]: sample_id for sample_id, meta in originals}
    one_each = {meta["content"]: sample_id for sample_id, meta in styled}
    pairs = [(one_each[key], original_of[key]) for key in list(one_each)[:CALIBRATION_IMAGES]]

    def pixels(sample_id: SampleId) -> torch.Tensor:
        return to_tensor(shards.read(sample_id).image().resize(size, Image.Resampling.BOX))

    return [torch.stack(list(map(pixels, sample_ids))) for sample_ids in zip(*pairs, strict=True)]


def _read_shifts(
    context: Context, name: str, groups: list[Samples]
) -> tuple[list[Shifts], np.ndarray]:
    """The shifts of each group, and the style's direction in the same space."""
    names = {sample_id.shard for samples in groups for sample_id, _ in samples}
    paths = {shard: shifts_path(context.folder, shard) for shard in names}
    is_whole = all(path.exists() for path in paths.values())  # If not, style_score serves.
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
    """Draw a sheet with ten contents down, and every style across."""
    shards, styles = context.shards(), context.recipe.style_names
    by_content = [{one[1]["content"]: one for one in renderings[style]} for style in styles]
    shown = sorted(by_content[-1])[:10]

    def tile(sample_id: SampleId, meta: Meta) -> Image.Image:
        image = shards.read(sample_id).image()
        if "reference" in meta:
            reference = SampleId(references_of(sample_id.shard), sample_id.row)
            image = with_inset(image, shards.read(reference).image())
        return crossed_out(image) if meta["key"] in rejected else image

    rows = [[tile(*column[content]) for column in by_content] for content in shown]
    write_bytes(context.folder / "sheet.jpg", to_jpeg(contact_sheet(rows, styles)))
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
            images = [shards.read(sample_id).image() for sample_id, _ in samples[:10]]
            groups[f"{style}: {len(samples):,} {words}"] = images
    write_bytes(context.folder / "verdicts.jpg", to_jpeg(titled_sheet(groups)))
    context.tracker.image("verdicts", context.folder / "verdicts.jpg")
