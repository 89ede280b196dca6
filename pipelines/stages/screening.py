"""The end of `triplets`: reject renderings that lost their content or did not take their style.

Only the verdicts are written here, so other thresholds cost no rendering.
"""

from collections import Counter
from pathlib import Path
from typing import Any

from scadapter.configs.errors import UserError
from scadapter.configs.recipe import Recipe
from scadapter.configs.schema import ORIGINAL
from scadapter.data.files import read_json, write_bytes, write_json
from scadapter.data.images import to_jpeg
from scadapter.data.renderings import Renderings
from scadapter.data.shards import RENDERINGS, Meta, Shards
from scadapter.data.sheets import contact_sheet, crossed_out
from scadapter.pipelines.running.context import Context

_VERDICTS = ("kept", "lost_content", "no_style")


def verdict(meta: Meta, recipe: Recipe) -> str:
    if meta["style"] == ORIGINAL:
        return "kept"
    keep, own = recipe.triplets.keep, recipe.styles[meta["style"]].min_structure
    if meta["structure_score"] < (keep.min_structure if own is None else own):
        return "lost_content"
    return "no_style" if meta["style_score"] < keep.min_style * meta["strength"] else "kept"


def read_rejected(run: Path) -> set[str]:
    return set(read_json(run / "triplets" / "rejected.json")["rejected"])


def training_renderings(context: Context, shards: Shards) -> Renderings:
    """Those that passed, in the looks that the recipe trains on."""
    rejected = read_rejected(context.run)
    return Renderings(shards, RENDERINGS, rejected, context.recipe.trained_looks)


def screen(context: Context) -> dict[str, Any]:
    recipe, shards = context.recipe, context.shards()
    tallies: dict[str, Counter[str]] = {style: Counter() for style in recipe.looks}
    rejected = {}
    for _, meta in shards.scan(shards.catalogue(RENDERINGS)):
        outcome = verdict(meta, recipe)
        tallies[meta["style"]][outcome] += 1
        tallies[meta["style"]]["references"] += outcome == "kept" and meta["strength"] == 1
        if outcome != "kept":
            rejected[meta["key"]] = outcome
    write_json(context.folder / "rejected.json", {"version": 1, "rejected": rejected}, None)
    _write_sheet(context, set(rejected))
    counts = {style: {name: tally[name] for name in _VERDICTS} for style, tally in tallies.items()}
    rows = [(style, *tally.values()) for style, tally in counts.items()]
    context.tracker.table("filter", ("style", *_VERDICTS), rows)
    for style, tally in tallies.items():
        total = sum(counts[style].values())
        if tally["references"] < 2 or tally["kept"] < recipe.triplets.keep.min_rate * total:
            raise UserError(
                f"Too few renderings in the style {style} passed: {tally['kept']} of {total}, "
                f"{tally['references']} at full strength. {tally['lost_content']} lost their "
                f"content and {tally['no_style']} did not take the style; see "
                f"{context.folder / 'sheet.jpg'}. Lower triplets.keep.min_structure, min_style or "
                "min_rate, which renders nothing again, or change the style."
            )
    return {"styles": counts}


def _write_sheet(context: Context, rejected: set[str]) -> None:
    shards, looks = context.shards(), context.recipe.looks
    renderings = Renderings(shards, RENDERINGS)
    rows = []
    for content in renderings.contents[:10]:
        records = [shards.read(renderings.get(content, style).place) for style in looks]
        rows.append(
            [crossed_out(r.image()) if r.meta["key"] in rejected else r.image() for r in records]
        )
    write_bytes(context.folder / "sheet.jpg", to_jpeg(contact_sheet(rows, looks)))
    context.tracker.image("renderings", context.folder / "sheet.jpg")
