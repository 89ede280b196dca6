"""The stages in order: how each is run, and which of them a command selects."""

from dataclasses import dataclass
from typing import Any, Literal

from scadapter.configs.dependence import find_dependence
from scadapter.configs.documents import did_you_mean
from scadapter.configs.errors import UserError
from scadapter.configs.recipe import Recipe


@dataclass(frozen=True)
class Stage:
    name: str
    # "split": independent units, for an array of jobs. "together": all processes in step.
    kind: Literal["single", "split", "together"]
    models: tuple[str, ...] = ()  # The frozen models that it loads.
    trains: bool = False  # If so, it is first told which images it must not see.

    def settings(self, recipe: Recipe) -> dict[str, Any]:
        """The settings on which its result depends, by their dotted keys."""
        flat = recipe.flat()
        if isinstance(flat["curate.source"], list) and self not in (ADAPTER, EXPORT, EVALUATE):
            flat["curate.source"] = list(recipe.curate.weights)  # Only training reads the weights.
        return {k: v for k, v in flat.items() if self.depends_on(recipe, k)}

    def depends_on(self, recipe: Recipe, key: str) -> bool:
        """A ControlNet counts from the first stage that uses it, and an export names them all."""
        section, _, role = key.partition(".")
        if section == "models" and role in _CONTROLS and self not in (EXPORT, EVALUATE):
            renders = recipe.data == "triplets" and role == recipe.triplets.sampling.control
            return renders and find_dependence(recipe, key).reaches(self.name)
        return find_dependence(recipe, key).reaches(self.name)


_DIFFUSION = ("backbone", "backbone_configs", "vae", "clip")
_CONTROLS = ("canny", "tile", "grey")
_SAMPLING = (*_DIFFUSION, *_CONTROLS)
_STYLIZING = (*_SAMPLING, "encoder")
ADAPTER = Stage("adapter", "together", (*_STYLIZING, "vdvae"), trains=True)
EXPORT = Stage("export", "single", _STYLIZING)
EVALUATE = Stage("evaluate", "split", _STYLIZING)
_STAGES = (
    Stage("curate", "split", ("clip",)),
    Stage("pairs", "split"),
    Stage("loras", "split", _DIFFUSION, trains=True),
    Stage("triplets", "split", (*_SAMPLING, "teacher")),
    Stage("encode", "split", _DIFFUSION),
    Stage("extractor", "single", trains=True),
    *(ADAPTER, EXPORT, EVALUATE),
)


def stages_of(recipe: Recipe) -> tuple[Stage, ...]:
    return tuple(stage for stage in _STAGES if stage.name in recipe.stages)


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
