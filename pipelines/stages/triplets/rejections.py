"""`rejected.json`: the filter's verdicts, with the user's own on top of them."""

import logging
from collections.abc import Collection
from pathlib import Path

from scadapter.configs.errors import UserError
from scadapter.data.sources.key_list import read_keys
from scadapter.data.storage.files import read_json, write_json
from scadapter.pipelines.runtime.context import Context
from scadapter.pipelines.runtime.run_files import REJECTED

log = logging.getLogger(__name__)
LISTED = "listed"  # The reason of a rendering that triplets.reject names.
_OWN_COPY = "verdicts.json"  # What was last written, by which an edit is told from a verdict.


def write_rejections(
    context: Context, filtered: dict[str, str], keys: Collection[str]
) -> dict[str, str]:
    """Of the renderings with these `keys`, returns those to leave out, each with its reason."""
    verdicts = filtered | dict.fromkeys(_listed(context, keys), LISTED)
    edits = _edits(context.folder)
    rejected = {key: why for key, why in (verdicts | edits).items() if why is not None}
    write_json(context.folder / _OWN_COPY, {"version": 1, "edits": edits, "written": None}, None)
    write_json(context.folder / REJECTED, {"version": 1, "rejected": rejected}, None)
    write_json(
        context.folder / _OWN_COPY, {"version": 1, "edits": edits, "written": rejected}, None
    )
    return rejected


def _listed(context: Context, keys: Collection[str]) -> list[str]:
    if not (path := context.recipe.triplets.reject):
        return []
    listed = read_keys(Path(path))
    unknown = sorted(listed.difference(keys))
    if unknown and len(unknown) == len(listed):
        raise UserError(
            f"No line of {path} is the key of a training rendering, such as {unknown[0][:80]}. "
            f"{context.folder / 'review.html'} makes such a list."
        )
    if unknown:
        log.warning(
            "%d lines of %s name no rendering, such as %s.", len(unknown), path, unknown[0][:80]
        )
    return sorted(listed.intersection(keys))


def _edits(folder: Path) -> dict[str, str | None]:
    """What the user has ever added to the file, and as None, taken out of it."""
    own = read_json(folder / _OWN_COPY) if (folder / _OWN_COPY).exists() else {}
    edits: dict[str, str | None] = own.get("edits", {})
    if not (folder / REJECTED).exists() or (own and own["written"] is None):  # A write was cut off.
        return edits
    found = read_json(folder / REJECTED)["rejected"]
    by_filter = {key: why for key, why in found.items() if why in ("lost_content", "no_style")}
    written = own["written"] if own else by_filter
    added = {key: why or "edited" for key, why in found.items() if key not in written}
    return edits | added | dict.fromkeys(written.keys() - found.keys())
