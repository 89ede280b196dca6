"""The stage records of runs of version 1, as today's recipes read them."""

from pathlib import Path
from typing import Any

from scadapter.configs.keys import matches
from scadapter.configs.recipe import Recipe
from scadapter.data.files import read_json

IDENTITY, RUN_VERSION = "run.json", 2
# The values that version 1's own recipes had for thresholds that are now measured in the run.
_GUESSES = {
    "loras.min_clip_score": (0.15,),
    "triplets.keep.min_structure": (0.3,),
    "triplets.keep.min_style": (0.02,),
    "styles.*.min_structure": (0.15, 0.2),
}


def migrate_settings(record: dict[str, Any], recipe: Recipe, run: Path) -> dict[str, Any]:
    """The settings in `record`, such that a default that has changed does not make work stale.

    A run's saved recipe still has the earlier value, and a built-in one has today's. Both fit.
    """
    stored = dict(record["settings"])
    # Stages that such a run begins today take the earlier values from its saved recipe.
    identity = read_json(run / IDENTITY) if (run / IDENTITY).exists() else record
    if min(record["version"], identity["version"]) > 1:
        return stored
    now = recipe.flat()
    for key, value in stored.items():
        is_guess = any(matches(key, [name]) and value in old for name, old in _GUESSES.items())
        if is_guess and now.get(key) is None:
            stored[key] = None
    if recipe.adapter.init and recipe.curate.picks.zero_shot:  # `finetune` had it off.
        stored["curate.picks.zero_shot"] = True
    return stored
