"""How a run that an earlier release stored is brought up to date. No other code knows of those.

`migrate_settings` only reads, so `status` and a dry run change nothing. `migrate_files` adds what
today's stages expect, before any of them works. It changes no shard and no checkpoint.
"""

import logging
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from scadapter.configs.errors import UserError
from scadapter.configs.keys import matches
from scadapter.configs.locations import local_path
from scadapter.configs.recipe import Recipe
from scadapter.data.storage.files import check_version, read_json, write_json
from scadapter.data.storage.locks import lock
from scadapter.data.storage.shards import SampleId, Shards
from scadapter.pipelines.runtime import stopping
from scadapter.pipelines.runtime.context import Context
from scadapter.pipelines.runtime.run_files import IDENTITY, MANIFEST, PICKS, SETTINGS
lazy from scadapter.data.imaging.copies import perceptual_hash
lazy from scadapter.data.imaging.images import decode_image, find_images
lazy from scadapter.pipelines.evaluation.split import find_withheld, hash_file

log = logging.getLogger(__name__)
RUN_VERSION = RECORD_VERSION = 2
_HASHED_SIDE = 128  # A hash needs no more, and a JPEG is decoded faster at a fraction of its size.
_METRICS = [
    "artfid",
    "fid",
    "lpips",
    "aesthetic",
    "cs",
    "ss",
    "ssim",
    "gm",
    "gm_drop",
    "pd",
    "leak",
]
# The values that version 1's own recipes had for thresholds that are now measured in the run.
_GUESSES = {
    "loras.min_clip_score": (0.15,),
    "triplets.keep.min_structure": (0.3,),
    "triplets.keep.min_style": (0.02,),
    "styles.*.min_structure": (0.15, 0.2),
}


def read_record(path: Path) -> dict[str, Any]:
    """A `run.json` or `settings.json`, which is empty if absent, and refused if too new."""
    if not path.exists():
        return {}
    record = read_json(path)
    expected = {"version", "group" if path.name == IDENTITY else "settings"}
    if not isinstance(record, dict) or not expected <= record.keys():
        raise UserError(f"{path} was not written by scadapter. Give another --out.")
    check_version(record, RUN_VERSION if path.name == IDENTITY else RECORD_VERSION, path)
    return record


def migrate_settings(folder: Path, recipe: Recipe, wanted: dict[str, Any]) -> dict[str, Any]:
    """The settings that a stage's `folder` records, as they compare with the `wanted` ones."""
    record, now, changed = read_record(folder / SETTINGS), recipe.flat(), recipe.flat(False)
    stored = {k: v for k, v in record["settings"].items() if k in wanted or k not in now}
    if "evaluate.metrics" in wanted:  # Version 1 left it out while it had its default.
        stored.setdefault("evaluate.metrics", _METRICS)
    # A setting that did not exist yet had its default. A new style or preset is still a change.
    entries = {tuple(key.split(".")[:2]) for key in stored}
    for key in wanted.keys() - stored.keys() - changed.keys():
        if not matches(key, ("styles", "presets")) or tuple(key.split(".")[:2]) in entries:
            stored[key] = wanted[key]
    # A version 1 run's saved recipe has the guesses, and a built-in one has none. Both fit.
    if (read_record(folder.resolve().parent / IDENTITY) or record)["version"] == 1:
        for key, value in stored.items():
            is_guess = any(matches(key, [name]) and value in old for name, old in _GUESSES.items())
            if is_guess and now.get(key) is None:
                stored[key] = None
        if stored.get("evaluate.metrics") == _METRICS and "evaluate.metrics" not in changed:
            stored["evaluate.metrics"] = now["evaluate.metrics"]  # Those were the default.
        if recipe.adapter.init and recipe.curate.picks.zero_shot:  # `finetune` had it off.
            stored["curate.picks.zero_shot"] = True
    return stored


def migrate_files(context: Context) -> None:
    """Bring each stage of version 1 to version 2. If it is stopped, it goes on where it was."""
    for stage in context.recipe.stages:
        folder = context.run / stage
        if read_record(folder / SETTINGS).get("version") != 1:
            continue
        with lock(folder.resolve().parent, "migration", wait=True):  # Runs may share a stage.
            if stage in context.recipe.sources:
                _hash_images(context.shards(stage))
            if (path := folder / PICKS).exists():
                write_json(path, {"passed_over": {}} | read_json(path), indent=None)
            if stage == "loras":
                _hash_examples(context)
            if stage == "extractor" and (folder / MANIFEST).exists():
                manifest = read_json(folder / MANIFEST)
                manifest["counts"].setdefault("gallery", context.recipe.curate.held_out)
                write_json(folder / MANIFEST, manifest)
            write_json(folder / SETTINGS, read_json(folder / SETTINGS) | {"version": 2})


def _hash_images(shards: Shards) -> None:
    def hashed(sample_id: SampleId) -> str:
        return perceptual_hash(decode_image(shards.read(sample_id).payload, _HASHED_SIDE).image)

    log.info("Reading the images of %s once, for their perceptual hashes.", shards.folder)
    for path in stopping.checked(sorted(shards.folder.glob("index/[!.]*.json"))):
        index = shards.read_index(path.stem)
        if shards.is_written(path.stem) and not all("phash" in meta for meta in index.samples):
            sample_ids = [SampleId(path.stem, row) for row in range(len(index.samples))]
            with ThreadPoolExecutor(os.process_cpu_count()) as pool:
                for meta, phash in zip(index.samples, pool.map(hashed, sample_ids), strict=True):
                    meta["phash"] = phash
            shards.write_index(path.stem, index)


def _hash_examples(context: Context) -> None:
    """A LoRA of version 1 took all of its folder, or source images that included copies."""
    for name, style in context.recipe.styles.items():
        path, folder = context.run / "loras" / name / "style.json", local_path(style.examples or "")
        if folder and path.exists():
            hashes = [hash_file(image, context.recipe.resolution) for image in find_images(folder)]
            write_json(path, {"hashes": hashes} | read_json(path), indent=None)
    if copies := find_withheld(context).keys_in("curate"):
        log.warning(
            "loras: %d images of curate.source are copies of held-out or protocol images. This run "
            "may have trained on them before.",
            len(copies),
        )
