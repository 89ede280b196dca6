"""The stages in order, and the settings on which each one's result depends."""

from dataclasses import dataclass
from typing import Any, Literal

from scadapter.configs.documents import did_you_mean
from scadapter.configs.errors import UserError
from scadapter.configs.keys import matches
from scadapter.configs.methods import METHODS, Data
from scadapter.configs.recipe import Recipe
from scadapter.configs.schema import Evaluate, Preset, Sampling

_FILTER = ("triplets.keep", "styles.*.min_structure")
_RENDERING = ("styles.*.denoise", "styles.*.lora_scale")
_PRESET_KEYS = Preset.model_fields.keys() - Sampling.model_fields.keys()
# These decide how the work is done or watched, and not what comes of it.
_OPERATIONAL = (
    *("curate.download", "curate.max_failure_rate", "triplets.keep.min_rate", "adapter.features"),
    *("adapter.*_every", "adapter.keep_checkpoints", "adapter.sample_images"),
    "pairs.validation",
)
# Version 1 of a stage's record has no place for these, and their defaults are what it means. They
# are recorded only when they are set, so that every stored run still fits its recipe.
_RECORDED_IF_SET = (
    *("method", "models.encoder", "models.vdvae", "extractor.content", "extractor.looks"),
    *("adapter.init", "adapter.seed", "adapter.network.style_attention"),
    *(f"{preset}.{key}" for preset in ("sampling", "presets.*") for key in _PRESET_KEYS),
    *(f"evaluate.{key}" for key in Evaluate.model_fields.keys() - {"contents"}),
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
    trains: bool = False  # If so, it is first told which images it must not see.

    def settings(self, recipe: Recipe) -> dict[str, Any]:
        keys = [key for stage in select_stages(recipe, until=self.name) for key in stage.keys]
        changed = recipe.flat(defaults=False)
        return {
            key: value
            for key, value in recipe.flat().items()
            if matches(key, keys)
            and not matches(key, (*_OPERATIONAL, *self.unaffected_by))
            and (key in changed or not matches(key, _RECORDED_IF_SET))
        }


_DIFFUSION = ("backbone", "vae", "clip")
_SAMPLING = (*_DIFFUSION, "canny", "tile")
_STYLIZING = (*_SAMPLING, "encoder")
_SCORING = ("evaluate.metrics", "evaluate.clusters")
_PICKING = ("seed", "max_aspect", "models.clip", "curate.picks", "curate.held_out")
_TESTING = ("pairs.test_*",)  # They only divide the held-out images, which training never sees.
_SPLITTING = (
    "curate.source",
    "curate.limit",
    "pairs.held_out",
    "pairs.train",
    "pairs.recolour",
    *_TESTING,
)
_CURATE = Stage(
    "curate", "split", ("resolution", "curate", *_PICKING), ("clip",), revisable=_PICKING
)
_DATA: dict[Data, tuple[Stage, ...]] = {
    "triplets": (
        Stage(
            "loras",
            "split",
            ("models.backbone", "models.vae", "styles", "loras"),
            _DIFFUSION,
            unaffected_by=(*_FILTER, *_RENDERING),
            trains=True,
        ),
        Stage("triplets", "split", ("models", "triplets"), _SAMPLING, revisable=_FILTER),
        Stage("encode", "split", ("encode",), _DIFFUSION, unaffected_by=_FILTER),
        Stage("extractor", "single", ("extractor", "adapter.init"), trains=True),
    ),
    "pairs": (Stage("pairs", "split", ("pairs",), revisable=(*_PICKING, *_SPLITTING)),),
}
ADAPTER = Stage(
    "adapter",
    "together",
    ("method", "models", "adapter", *METHODS),
    (*_STYLIZING, "vdvae"),
    unaffected_by=_TESTING,
    revisable=("adapter.steps",),
    trains=True,
)
EXPORT = Stage("export", "single", ("sampling", "presets"), _STYLIZING, _TESTING)
EVALUATE = Stage("evaluate", "split", ("evaluate",), _STYLIZING, revisable=_SCORING)


def stages_of(recipe: Recipe) -> tuple[Stage, ...]:
    return (_CURATE, *_DATA[recipe.data], ADAPTER, EXPORT, EVALUATE)


def find_stage(recipe: Recipe, name: str) -> Stage:
    stages = {stage.name: stage for stage in stages_of(recipe)}
    if name not in stages:
        raise UserError(
            f"There is no stage {name}. The stages are {', '.join(stages)}."
            + did_you_mean(name, stages)
        )
    return stages[name]


def select_stages(
    recipe: Recipe, only: str | None = None, until: str | None = None
) -> tuple[Stage, ...]:
    if only:
        return (find_stage(recipe, only),)
    stages = stages_of(recipe)
    return stages[: stages.index(find_stage(recipe, until)) + 1] if until else stages
