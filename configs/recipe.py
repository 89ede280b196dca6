"""A recipe: every setting of a run, and the rules that hold between its sections."""

import re
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from scadapter.configs import schema
from scadapter.configs.fields import Count, Name, Ratio, Section, Whole
from scadapter.configs.keys import flatten, matches, without
from scadapter.configs.methods import METHODS, Data, MethodName
from scadapter.configs.schema import MAX_PAIRS, ORIGINAL, Curate, Preset, Sampling

# The settings that only methods which train on this kind of data have.
_ONLY_FOR: dict[Data, tuple[str, ...]] = {
    "triplets": (
        *("max_aspect", "styles", "curate.picks", "loras", "triplets", "encode", "extractor"),
        *("adapter.network", "adapter.init", "adapter.consistency_*", "adapter.drop_*"),
        *("adapter.rendering_share", "adapter.features", "evaluate.contents", "evaluate.clusters"),
    ),
    "pairs": ("pairs",),
}


class Recipe(Section):
    method: MethodName = "scadapter"
    seed: Whole = 0
    resolution: Annotated[Count, Field(multiple_of=8, ge=16, le=4096)] = 512
    max_aspect: Annotated[Ratio, Field(le=4)] = 1.0  # Above 1 turns aspect-ratio buckets on.
    models: schema.Models
    styles: dict[Name, schema.Style] = {}
    curate: Curate
    pairs: schema.Pairs = schema.Pairs()
    loras: schema.Loras = schema.Loras()
    triplets: schema.Triplets = schema.Triplets()
    encode: schema.Encode = schema.Encode()
    extractor: schema.Extractor = schema.Extractor()
    adapter: schema.Adapter = schema.Adapter()
    stydiff: schema.StyDiff = schema.StyDiff()
    sampling: Preset = Preset()
    presets: dict[Name, Preset] = {}
    evaluate: schema.Evaluate = schema.Evaluate()
    trainer: schema.Trainer = schema.Trainer()
    wandb: schema.Wandb = schema.Wandb()
    storage: schema.Storage = schema.Storage()

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        for key in flatten(self.model_dump(mode="json", exclude_defaults=True)):
            if matches(key, self._unused):
                raise ValueError(f"{key} does not apply to method={self.method}; leave it out")
        for role in METHODS[self.method].needs:
            if not getattr(self.models, role):
                raise ValueError(f"method={self.method} needs models.{role}")
        self._check_triplets() if self.data == "triplets" else self._check_pairs()
        if self.evaluate.preset not in (None, "default", "photo", *self.presets):
            raise ValueError(f"evaluate.preset is {self.evaluate.preset}, which `presets` lacks")
        if self.adapter.init and self.method != "scadapter":
            raise ValueError("adapter.init is for method=scadapter alone")
        if self.evaluate.baseline == "instantstyle" and self.method != "ip-adapter":
            raise ValueError("evaluate.baseline=instantstyle needs method=ip-adapter")
        for preset in (self.sampling, *self.presets.values()):
            self._check_control(preset)
        return self

    def _check_triplets(self) -> None:
        if not self.styles:
            raise ValueError("styles is missing or empty. Set it")
        if ORIGINAL in self.styles:
            raise ValueError(f"styles.{ORIGINAL} is reserved for the untouched image; rename it")
        if self.adapter.features == "cached" and not self.encode.training_set:
            raise ValueError("encode.training_set=false needs adapter.features=live")
        if self.curate.picks.photos + self.curate.picks.paintings < 2:
            raise ValueError("curate.picks needs at least 2 images, photos and paintings together")
        self._check_control(self.triplets.sampling)

    def _check_pairs(self) -> None:
        if not self.pairs.source:
            raise ValueError("pairs.source is missing. Set it to the style images")
        for (stage, source), key in zip(self.sources.items(), ("contents", "styles"), strict=True):
            if source.held_out <= getattr(self.pairs, f"test_{key}"):
                raise ValueError(
                    f"{stage}.held_out must be above pairs.test_{key}: the rest are for validation"
                )
        if self.pairs.test_contents * self.pairs.test_styles > MAX_PAIRS:
            raise ValueError(f"pairs.test_contents x pairs.test_styles is over {MAX_PAIRS:,}")

    def _check_control(self, sampling: Sampling) -> None:
        if sampling.control != "none" and not getattr(self.models, sampling.control):
            raise ValueError(f"control: {sampling.control} needs models.{sampling.control}")

    @property
    def _unused(self) -> list[str]:
        """A section that is named after a method is that method's alone."""
        others = [key for data, keys in _ONLY_FOR.items() if data != self.data for key in keys]
        return [*others, *(METHODS.keys() - {self.method})]

    @property
    def data(self) -> Data:
        return METHODS[self.method].data

    @property
    def sources(self) -> dict[str, Curate]:
        """By the stage that turns each into shards."""
        if self.data != "pairs":
            return {"curate": self.curate}
        own = self.pairs.model_dump(include={"source", "limit", "held_out"})
        return {"curate": self.curate, "pairs": schema.StyleSource(**dict(self.curate) | own)}

    @property
    def takes_metrics(self) -> bool:
        """Whether its evaluation has a protocol for `evaluate.metrics`."""
        return self.data == "pairs" or bool(self.evaluate.protocols)

    @property
    def looks(self) -> list[str]:
        """The styles, with the untouched image first."""
        return [ORIGINAL, *self.styles]

    @property
    def style_words(self) -> tuple[str, ...]:
        """The styles' names and keywords, which no caption in training may hold."""
        names = [re.sub(r"[-_]", " ", name) for name in self.styles]
        return (*names, *[*style.keywords for style in self.styles.values()])

    @property
    def trained_looks(self) -> list[str]:
        """With `extractor.looks`, an even spread of them that starts with the untouched image."""
        looks = self.looks
        count = min(self.extractor.looks or len(looks), len(looks))
        return [looks[number * len(looks) // count] for number in range(count)]

    @property
    def evaluation_preset(self) -> Preset:
        """`photo` samples as `default` does."""
        return self.presets.get(self.evaluate.preset or "", self.sampling)

    @property
    def training_seed(self) -> int:
        return self.seed if self.adapter.seed is None else self.adapter.seed

    def document(self, defaults: bool = True) -> dict[str, Any]:
        """The settings that its method has, or those of them that differ from their `defaults`."""
        return without(self.model_dump(mode="json", exclude_defaults=not defaults), self._unused)

    def flat(self, defaults: bool = True) -> dict[str, Any]:
        """The same under dotted keys."""
        return flatten(self.document(defaults))
