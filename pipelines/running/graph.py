"""The stages in order, and the settings on which each one's result depends."""

from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, Literal

from scadapter.configs.documents import did_you_mean
from scadapter.configs.errors import UserError
from scadapter.configs.schema import Recipe

_FILTER = ("triplets.keep", "styles.*.min_structure")
_RENDERING = ("styles.*.denoise", "styles.*.lora_scale")
# These decide how the work is done or watched, and not what comes of it.
_OPERATIONAL = (
    *("curate.download", "curate.max_failure_rate", "triplets.keep.min_rate", "adapter.features"),
    *("adapter.*_every", "adapter.keep_checkpoints", "adapter.sample_images"),
)


@dataclass(frozen=True)
class Stage:
    name: str
    # "split": independent units, for an array of jobs. "together": all processes in step.
    kind: Literal["single", "split", "together"]
    keys: tuple[str, ...]  # Added to those of the stages before it.
    models: tuple[str, ...] = ()  # The frozen models that it loads.
    unaffected_by: tuple[str, ...] = ()
    revisable: tuple[str, ...] = ()  # A change to these keeps the stage's work, and goes on.

    def settings(self, recipe: Recipe) -> dict[str, Any]:
        keys = [key for stage in STAGES[: STAGES.index(self) + 1] for key in stage.keys]
        return {
            key: value
            for key, value in recipe.flat().items()
            if matches(key, keys) and not matches(key, (*_OPERATIONAL, *self.unaffected_by))
        }


_DIFFUSION = ("backbone", "vae", "clip")
_SAMPLING = (*_DIFFUSION, "canny", "tile")
_PICKING = ("seed", "max_aspect", "models.clip", "curate.picks", "curate.held_out")
STAGES = (
    Stage("curate", "split", ("resolution", "curate", *_PICKING), ("clip",), revisable=_PICKING),
    Stage(
        "loras",
        "split",
        ("models.backbone", "models.vae", "styles", "loras"),
        _DIFFUSION,
        unaffected_by=(*_FILTER, *_RENDERING),
    ),
    Stage("triplets", "split", ("models", "triplets"), _SAMPLING, revisable=_FILTER),
    Stage("encode", "split", ("encode",), _DIFFUSION, unaffected_by=_FILTER),
    Stage("extractor", "single", ("extractor",)),
    Stage("adapter", "together", ("adapter",), _SAMPLING, revisable=("adapter.steps",)),
    Stage("export", "single", ("sampling", "presets"), _SAMPLING),
    Stage("evaluate", "split", ("evaluate",), _SAMPLING),
)


def matches(key: str, patterns: Iterable[str]) -> bool:
    """Whether `key` is one of `patterns`, or lies under one."""
    return any(fnmatchcase(f"{key}.", f"{pattern}.*") for pattern in patterns)


def find_stage(name: str) -> Stage:
    names = [stage.name for stage in STAGES]
    if name not in names:
        raise UserError(
            f"There is no stage {name}. The stages are {', '.join(names)}."
            + did_you_mean(name, names)
        )
    return STAGES[names.index(name)]


def select_stages(only: str | None = None, until: str | None = None) -> tuple[Stage, ...]:
    if only:
        return (find_stage(only),)
    return STAGES[: STAGES.index(find_stage(until)) + 1] if until else STAGES
