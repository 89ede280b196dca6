"""The three records by which the package is extended: a method, a renderer and a metric.

A package offers one as an entry point in the group `scadapter.methods`, `scadapter.renderers` or
`scadapter.metrics`, and recipes call it by the entry point's name. Ours are offered the same way.
"""

import annotationlib
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import FunctionType
from typing import TYPE_CHECKING, Any, Literal

from scadapter.configs.fields import BaseConfig
from scadapter.configs.frozen_models import ModelsConfig

if TYPE_CHECKING:  # The records name types of every layer, and run none of their code.
    from torch import Tensor

    from scadapter.configs.export import ExportConfig
    from scadapter.configs.recipe import Recipe
    from scadapter.models.diffusion.adapters import ImageEncoder, ImageFeatures, StyleAdapter
    from scadapter.models.diffusion.costs import SampleCost, UnitCosts
    from scadapter.models.diffusion.renderers import RenderRequest
    from scadapter.models.loading.weight_files import WeightFile
    from scadapter.models.metrics.scorers import ImageScorer
    from scadapter.pipelines.runtime.context import Context
    from scadapter.pipelines.training.module import MethodModule

Data = Literal["triplets", "pairs"]
type Weights = dict[str, Tensor]
type Statistic = Callable[[Tensor, Tensor], float]  # Of some contents and styles, by their numbers.


@dataclass(frozen=True, kw_only=True)
class Method:
    """A way to train and apply an adapter.

    Args:
        title: Its name on the model card.
        data: What it trains on, which decides the stages before `adapter`.
        encoder: Builds its image encoder from an export's config.
        adapter: Builds its untrained adapter from that config, a pipeline and the encoder.
        module: Builds its Lightning module from the stage's context.
        cost: What one sample costs, for `doctor`.
        rehearsal: Builds its module before any stage has run, to take steps on `load_blank`. With
            it, memory is estimated, the batch fits the GPU, and the preflight takes a step.
        models: The keys of `models` that it needs beside the backbone, the image encoder first.
        settings: The recipe's section that is named after it. Every setting needs a default.
        check_models: Raises a `UserError` if the downloaded models do not suit the recipe.
        export: From the trained weights, an export's tensors and further keys of its config.
        has_extractors: Whether its encoder gives C(I) and S(I). `cs`, `ss` and clusters need those.
        warm_starts: Whether it reads `adapter.init`, and its exports may be named there.
        baselines: Further values of `evaluate.baseline`. Each changes a loaded pipeline.
    """

    title: str
    data: Data
    encoder: Callable[[ExportConfig], ImageEncoder]
    adapter: Callable[[ExportConfig, Any, Any], StyleAdapter]
    module: Callable[[Context], MethodModule]
    cost: Callable[[Recipe, UnitCosts], SampleCost]
    rehearsal: Callable[[Context], MethodModule] | None = None
    models: tuple[str, ...] = ()
    settings: type[BaseConfig] | None = None
    check_models: Callable[[Recipe], None] = lambda recipe: None
    export: Callable[[Context, Weights], tuple[Weights, dict[str, Any]]] | None = None
    has_extractors: bool = False
    warm_starts: bool = False
    baselines: Mapping[str, Callable[[Any], None]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name, count in {"encoder": 1, "adapter": 3, "module": 1, "cost": 2}.items():
            _check_hook(name, getattr(self, name), count)
        _check_hook("settings", self.settings or BaseConfig, 0)
        _check_choice("data", self.data, "triplets", "pairs")
        for role in self.models:
            _check_choice("models", role, *ModelsConfig.model_fields)


@dataclass(frozen=True, kw_only=True)
class Renderer:
    """A way to show a photo in a style, for the triplets.

    Args:
        title: What the model card calls it.
        render: From a request to its pixels in the style, (B, 3, H, W) in [0, 1].
        settings: What a style may set under `options`.
        uses_lora: Whether `loras` prepares its styles. Those may fail to take, so the filter also
            asks it for controls.
        uses_reference: Whether it is a teacher, which takes each image's style from a painting.
    """

    title: str
    render: Callable[[RenderRequest], Tensor]
    settings: type[BaseConfig] = BaseConfig
    uses_lora: bool = False
    uses_reference: bool = False

    def __post_init__(self) -> None:
        _check_hook("render", self.render, 1)


@dataclass(frozen=True, kw_only=True)
class Metric:
    """A score of a grid in which every content is shown in every style.

    Args:
        meaning: One sentence, which is stored with each score.
        better: Which way is better.
        scorers: Each builds a network from the files of `weights`. Metrics may share one.
        function: From the scorers' features of the results (contents, styles, ...) and of the
            styles, the statistic that the bootstrap resamples.
        weights: The files that the scorers need, under names of your choice.
        min_size: The least side, in pixels, that its networks take.
        min_styles: The fewest styles on which it is defined.
        chance: From the number of styles, what guessing would score.
        uses_extractors: Whether its scorers also need an export, which they get as `adapter`.
    """

    meaning: str
    better: Literal["higher", "lower"]
    scorers: tuple[Callable[[Mapping[str, Path]], ImageScorer], ...]
    function: Callable[[ImageFeatures, ImageFeatures], Statistic]
    weights: Mapping[str, WeightFile] = field(default_factory=dict)
    min_size: int = 0
    min_styles: int = 1
    chance: Callable[[int], float] | None = None
    uses_extractors: bool = False

    def __post_init__(self) -> None:
        _check_choice("better", self.better, "higher", "lower")
        _check_hook("function", self.function, 2)
        for scorer in self.scorers or (None,):
            _check_hook("scorers", scorer, 1)


def _check_hook(name: str, hook: Any, count: int) -> None:
    if missing := getattr(hook, "__abstractmethods__", None):
        raise TypeError(f"`{name}` lacks {', '.join(sorted(missing))}")
    if isinstance(hook, FunctionType):  # Reading its annotations would run its lazy imports.
        parts = hook.__defaults__, hook.__closure__, hook.__kwdefaults__
        hook = FunctionType(hook.__code__, {}, None, *parts)
    try:  # Annotations stay text, since they may name what is not imported.
        inspect.signature(hook, annotation_format=annotationlib.Format.STRING).bind(*range(count))
    except TypeError as error:
        raise TypeError(f"`{name}` cannot be called with {count} arguments: {error}") from None


def _check_choice(name: str, value: str, *choices: str) -> None:
    if value not in choices:
        raise TypeError(f"`{name}` has {value!r}, which is none of {', '.join(choices)}")
