"""What has changed since a stage was recorded, and which of its files that outdates."""

import json
import re
from typing import Any

from scadapter.configs.dependence import find_dependence
from scadapter.configs.keys import matches
from scadapter.configs.recipe import Recipe
from scadapter.pipelines.runner.migration import migrate_settings, read_record
from scadapter.pipelines.runner.ownership import has_work, own_files, style_files
from scadapter.pipelines.runner.results import find_lost
from scadapter.pipelines.runner.stage_status import StageStatus
from scadapter.pipelines.runtime.run_files import (
    MANIFEST,
    SETTINGS,
    additions_key,
    list_checkpoints,
)

OF_FILES = "its files have changed"
_SOURCES = ("curate.source", "pairs.source")
_ADDING = ("curate", "pairs", "loras", "triplets", "encode")  # They keep their work if images come.
# Settings after `curate` that the cache of the source's own images depends on.
_ENCODING = ("models.backbone*", "models.vae", "encode", "extractor.patch_statistics")


def compare_record(
    status: StageStatus, record: dict[str, Any], inputs: dict[str, str], recipe: Recipe
) -> None:
    stage, folder = status.stage, status.folder
    old = migrate_settings(folder, recipe, status.settings)
    status.changes |= _find_changes(status, old, record["inputs"], inputs, recipe)
    if not status.changes:
        is_finished = (folder / MANIFEST).exists()
        status.lost = find_lost(recipe, folder) if is_finished else []
        status.state = "finished" if is_finished and not status.lost else "unfinished"
    elif folder.is_symlink():  # Another run's work, which is not ours to revise.
        status.state = "stale"
    elif not has_work(folder, stage.name):
        status.state = "new"
    elif "adapter.steps" in status.changes and (obstacle := _why_not_other_steps(status, recipe)):
        status.changes["adapter.steps"] += f", and {obstacle}"
        status.state = "stale"
    else:
        patterns = [_outdated_by(key, status, old, recipe) for key in status.changes]
        if None in patterns:
            status.state = "outgrown" if list(status.changes) == ["adapter.steps"] else "stale"
        else:
            status.outdated = "|".join(dict.fromkeys(filter(None, patterns))) or None
            is_hit = status.outdated and set(own_files(folder, stage.name, status.outdated)) - {
                folder / MANIFEST
            }
            status.state = "stale" if is_hit else "unfinished"


def _find_changes(
    status: StageStatus,
    old: dict[str, Any],
    old_inputs: dict[str, str],
    inputs: dict[str, str],
    recipe: Recipe,
) -> dict[str, str]:
    new, changes = status.settings, {}
    for key in new | old:
        has_moved = (
            key in inputs and inputs[key] == old_inputs.get(key) and key in new.keys() & old.keys()
        )
        is_path = all(str(one.get(key)).startswith("/") for one in (old, new))
        if old.get(key) != new.get(key) and not (has_moved and is_path and key not in _SOURCES):
            changes[key] = f"{_shown(old, key)} then, {_shown(new, key)} now"
    for key in sorted(inputs.keys() & old_inputs.keys()):
        setting = key.split()[0]
        if (
            inputs[key] != old_inputs[key]
            and setting in new
            and key not in map(additions_key, recipe.sources)
        ):
            changes.setdefault(setting, f"{OF_FILES} ({old_inputs[key]}; now {inputs[key]})")
    for key in map(additions_key, recipe.sources):
        if key.split()[0] in new and inputs.get(key) != old_inputs.get(key):
            changes[key] = f"{old_inputs.get(key, 0)} then, {inputs.get(key, 0)} now"
    return changes


def _outdated_by(key: str, status: StageStatus, old: dict[str, Any], recipe: Recipe) -> str | None:
    """The pattern of the files that a change outdates. It is empty for none, and None for all."""
    stage = status.stage.name
    if key in map(additions_key, recipe.sources):
        before = read_record(status.folder / SETTINGS)["inputs"].get(key, 0)
        has_grown = int(status.inputs.get(key, 0)) > int(before)
        return "" if stage == "pairs" or (has_grown and stage in _ADDING) else None
    dependence = find_dependence(recipe, key)
    if key in status.settings and stage in dependence.revises:
        return ""
    if key == "extractor.patch_statistics" and stage == "encode" and old.get(key):
        return ""  # The cache holds the statistics whole, whatever number of components is taken.
    if key.startswith("styles.") and stage in ("loras", "triplets", "encode"):
        return style_files(stage, re.escape(key.split(".")[1]))
    is_of_renderings = dependence.first != "curate" or matches(
        key, ("curate.picks", "curate.held_out")
    )
    if stage == "encode" and is_of_renderings and not matches(key, _ENCODING):
        return style_files(stage)
    return None


def _why_not_other_steps(status: StageStatus, recipe: Recipe) -> str | None:
    """Why training cannot simply end at another step, if it cannot."""
    adapter = status.folder.with_name("adapter")
    saved, steps = list_checkpoints(adapter), recipe.adapter.steps
    if recipe.adapter.rate_depends_on_steps:
        return f"the rates of adapter.lr_schedule={recipe.adapter.lr_schedule} depend on it"
    if not saved and (adapter / MANIFEST).exists():
        return (
            "the checkpoints are gone, so it would train from step 0. adapter.init takes an export"
        )
    if steps < max(saved, default=0) and steps not in saved:
        return f"only these steps have a checkpoint: {', '.join(map(str, saved))}"
    return None


def _shown(settings: dict[str, Any], key: str) -> str:
    return json.dumps(settings[key], ensure_ascii=False) if key in settings else "not set"
