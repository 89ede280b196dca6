"""A recipe: every setting of a run, and the rules that hold between its sections."""

import functools
import re
from typing import Annotated, Any, Self

from pydantic import Field, create_model, model_validator

from scadapter.configs.dependence import NO_STAGE, SELECTION, Affects
from scadapter.configs.evaluation import MAX_PAIRS, WITHOUT_TRAINING, EvaluateConfig
from scadapter.configs.extensions import Data
from scadapter.configs.fields import BaseConfig, Count, Name, Ratio, RecipeName, Whole
from scadapter.configs.frozen_models import ModelsConfig
from scadapter.configs.keys import flatten, matches, without
from scadapter.configs.operations import StorageConfig, TrainerConfig, WandbConfig
from scadapter.configs.registry import MethodName, find_method
from scadapter.configs.sampling import PresetConfig, SamplingConfig
from scadapter.configs.sources import CurateConfig, PairsConfig
from scadapter.configs.training import AdapterConfig, EncodeConfig, ExtractorConfig
from scadapter.configs.triplets import (
    ORIGINAL,
    READY_MADE,
    LorasConfig,
    StyleConfig,
    TripletsConfig,
)

# The settings that only methods which train on this kind of data have.
_ONLY_FOR: dict[Data, tuple[str, ...]] = {
    "triplets": (
        *("max_aspect", "styles", "curate.picks", "loras", "triplets", "encode", "extractor"),
        *("adapter.network", "adapter.init", "adapter.consistency_*", "adapter.drop_*"),
        *("adapter.rendering_share", "adapter.controlnet", "adapter.crop_probability"),
        "adapter.teacher_share",
        *("adapter.features", "evaluate.contents", "evaluate.clusters"),
    ),
    "pairs": ("pairs",),
}


class Recipe(BaseConfig):
    method: Annotated[MethodName, Affects("adapter")] = "scadapter"
    seed: Annotated[Whole, SELECTION] = 0
    resolution: Annotated[Count, Field(multiple_of=8, ge=16, le=4096), Affects("curate")] = 512
    max_aspect: Annotated[Ratio, Field(le=4), SELECTION] = 1.0  # Above 1 turns buckets on.
    models: Annotated[ModelsConfig, Affects("loras")]
    styles: Annotated[dict[Name, StyleConfig], Affects("loras")] = {}
    curate: Annotated[CurateConfig, Affects("curate")]
    pairs: Annotated[PairsConfig, Affects("pairs")] = PairsConfig()
    loras: Annotated[LorasConfig, Affects("loras")] = LorasConfig()
    triplets: Annotated[TripletsConfig, Affects("triplets")] = TripletsConfig()
    encode: Annotated[EncodeConfig, Affects("encode")] = EncodeConfig()
    extractor: Annotated[ExtractorConfig, Affects("extractor")] = ExtractorConfig()
    adapter: Annotated[AdapterConfig, Affects("adapter")] = AdapterConfig()
    sampling: Annotated[PresetConfig, Affects("export")] = PresetConfig()
    presets: Annotated[dict[Name, PresetConfig], Affects("export")] = {}
    evaluate: Annotated[EvaluateConfig, Affects("evaluate")] = EvaluateConfig()
    # For a pilot: the recipe to which its time, memory and disk are scaled.
    scale_to: Annotated[RecipeName | None, Affects("evaluate", revises=("evaluate",))] = None
    trainer: Annotated[TrainerConfig, NO_STAGE] = TrainerConfig()
    wandb: Annotated[WandbConfig, NO_STAGE] = WandbConfig()
    storage: Annotated[StorageConfig, NO_STAGE] = StorageConfig()

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        for key in flatten(self.model_dump(mode="json", exclude_defaults=True)):
            if matches(key, self._unused):
                raise ValueError(f"{key} does not apply to method={self.method}; leave it out")
        if self.method in Recipe.model_fields or hasattr(Recipe, self.method):
            raise ValueError(f"a method cannot be named {self.method}, which recipes use already")
        method = find_method(self.method)
        for role in method.models:
            if not getattr(self.models, role):
                raise ValueError(f"method={self.method} needs models.{role}")
        self._check_triplets() if self.data == "triplets" else self._check_pairs()
        if self.evaluate.preset not in (None, "default", "photo", *self.presets):
            raise ValueError(f"evaluate.preset is {self.evaluate.preset}, which `presets` lacks")
        if self.adapter.init and not method.warm_starts:
            raise ValueError(f"adapter.init does not apply to method={self.method}")
        if self.evaluate.baseline not in (None, *WITHOUT_TRAINING, *method.baselines):
            choices = ", ".join((*WITHOUT_TRAINING, *method.baselines))
            raise ValueError(f"with method={self.method}, evaluate.baseline is one of {choices}")
        for preset in (self.sampling, *self.presets.values()):
            self._check_control(preset)
        return self

    def _check_triplets(self) -> None:
        if not self.styles and not self.triplets.source:
            raise ValueError("styles is missing or empty. Set it")
        if ORIGINAL in self.styles:
            raise ValueError(f"styles.{ORIGINAL} is reserved for the untouched image; rename it")
        reads_cache = self.adapter.features == "cached" and self.adapter.rendering_share < 1
        if reads_cache and not self.encode.training_set:
            raise ValueError(
                "encode.training_set=false needs adapter.features=live, or rendering_share=1. "
                "To train on the source's images from the cache, set encode.training_set=true"
            )
        if self.curate.picks.photos + self.curate.picks.paintings < 2:
            raise ValueError("curate.picks needs at least 2 images, photos and paintings together")
        if self.adapter.controlnet and self.triplets.sampling.control == "none":
            raise ValueError("adapter.controlnet needs a triplets.sampling.control")
        self._check_control(self.triplets.sampling)

    def _check_pairs(self) -> None:
        if not isinstance(self.curate.source, str):
            raise ValueError(f"method={self.method} takes one curate.source, and no list")
        if not self.pairs.source:
            raise ValueError("pairs.source is missing. Set it to the style images")
        for (stage, source), key in zip(self.sources.items(), ("contents", "styles"), strict=True):
            if source.held_out <= getattr(self.pairs, f"test_{key}"):
                raise ValueError(
                    f"{stage}.held_out must be above pairs.test_{key}: the rest are for validation"
                )
        if self.pairs.test_contents * self.pairs.test_styles > MAX_PAIRS:
            raise ValueError(f"pairs.test_contents x pairs.test_styles is over {MAX_PAIRS:,}")

    def _check_control(self, sampling: SamplingConfig) -> None:
        if sampling.control != "none" and not getattr(self.models, sampling.control):
            raise ValueError(f"control: {sampling.control} needs models.{sampling.control}")

    @property
    def _unused(self) -> list[str]:
        """The keys that only other methods have: their own sections, and their kind of data's."""
        others = [key for data, keys in _ONLY_FOR.items() if data != self.data for key in keys]
        return [
            *others,
            *(type(self).model_fields.keys() - Recipe.model_fields.keys() - {self.method}),
        ]

    @property
    def data(self) -> Data:
        return find_method(self.method).data

    @property
    def options(self) -> Any:
        """The method's own section, if it has one."""
        return getattr(self, self.method, None)

    @property
    def stages(self) -> tuple[str, ...]:
        data = ("pairs",) if self.data == "pairs" else ("loras", "triplets", "encode", "extractor")
        return ("curate", *data, "adapter", "export", "evaluate")

    @property
    def sources(self) -> dict[str, CurateConfig]:
        """The settings of each source of images, by the stage that turns it into shards."""
        if self.data != "pairs":
            return {"curate": self.curate}
        own = self.pairs.model_dump(include={"source", "limit", "held_out"})
        return {"curate": self.curate, "pairs": self.curate.model_copy(update=own)}

    @property
    def takes_metrics(self) -> bool:
        """Whether its evaluation has a protocol for `evaluate.metrics`."""
        return self.data == "pairs" or bool(self.evaluate.protocols)

    @property
    def style_names(self) -> list[str]:
        """The names of the styles, with that of the untouched image first."""
        return [ORIGINAL, *([READY_MADE] if self.triplets.source else self.styles)]

    @property
    def style_words(self) -> tuple[str, ...]:
        """The styles' names and keywords, which no caption in training may hold."""
        names = [re.sub(r"[-_]", " ", name) for name in self.styles]
        return (*names, *[*style.keywords for style in self.styles.values()])

    @property
    def trained_styles(self) -> list[str]:
        """The styles to train on: all, or `extractor.looks` of them, evenly spaced."""
        names = self.style_names
        count = min(self.extractor.looks or len(names), len(names))
        return [names[number * len(names) // count] for number in range(count)]

    @property
    def evaluation_preset(self) -> PresetConfig:
        """The preset that `evaluate` samples with. `photo` samples as `default` does."""
        return self.presets.get(self.evaluate.preset or "", self.sampling)

    @property
    def training_controls(self) -> set[str]:
        """The ControlNets that `adapter` holds: that of its loss, and that of its samples."""
        used = [self.triplets.sampling] * self.adapter.controlnet
        used += [self.sampling] * bool(self.adapter.sample_images)
        return {sampling.control for sampling in used if sampling.control != "none"}

    @property
    def training_seed(self) -> int:
        return self.seed if self.adapter.seed is None else self.adapter.seed

    def document(self, defaults: bool = True) -> dict[str, Any]:
        """The settings that its method has, or those of them that differ from their `defaults`."""
        return without(self.model_dump(mode="json", exclude_defaults=not defaults), self._unused)

    def flat(self, defaults: bool = True) -> dict[str, Any]:
        """`document`, under dotted keys."""
        return flatten(self.document(defaults))

    def __reduce__(self) -> tuple[Any, ...]:
        """Its class is made at run time, so another process must make that first."""
        methods = frozenset(type(self).model_fields.keys() - Recipe.model_fields.keys())
        return _rebuilt, (methods, self.document())


def _rebuilt(methods: frozenset[str], document: dict[str, Any]) -> Recipe:
    return recipe_schema(methods).model_validate(document)


def recipe_schema(methods: frozenset[str]) -> type[Recipe]:
    """`Recipe`, with a section for each of these methods that has settings of its own."""
    return _with_sections(frozenset(name for name in methods if find_method(name).settings))


@functools.cache
def _with_sections(methods: frozenset[str]) -> type[Recipe]:
    sections: dict[str, Any] = {}
    for name in sorted(methods):
        settings: Any = find_method(name).settings
        sections[name] = Annotated[settings, Affects("adapter")], settings()
    return create_model("Recipe", __base__=Recipe, **sections)
