"""The sections `styles`, `loras` and `triplets`: how the training triplets are made."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from scadapter.configs.dependence import NO_STAGE, Affects
from scadapter.configs.fields import (
    BaseConfig,
    Count,
    Location,
    ModelLocation,
    Positive,
    Real,
    Share,
)
from scadapter.configs.registry import RendererName, find_renderer
from scadapter.configs.sampling import SamplingConfig

ORIGINAL = "original"  # The fifteenth style: the untouched image.
READY_MADE = "ready-made"  # The one style of all that triplets.source gives.
CALIBRATION_IMAGES = 100  # Contents, for each threshold of each style.
PALETTE_ONLY_IMAGES = 40
Filter = Literal[
    "warm", "cold", "dark", "sketch", "violet", "moss", "faded",
    "mono", "sepia", "paint", "varnish", "comic", "haze", "vivid",
]  # fmt: skip

# Renderings and their cache are kept, and only the filter's verdicts change.
_VERDICTS = Affects("triplets", revises=("triplets",), skips=("encode",))


class StyleConfig(BaseConfig):
    """How one style is rendered. With a prompt alone, no LoRA is used."""

    prompt: str = ""
    filter: Filter | None = None  # Render with this image filter, not with diffusion.
    lora: ModelLocation | None = None  # Load this LoRA.
    examples: Location | None = None  # Train a LoRA on this folder,
    keywords: tuple[str, ...] = ()  # or on source images whose captions hold one of these,
    imitate: Filter | None = None  # or on source images put through this filter.
    renderer: RendererName | None = None  # Default: `filter` if that is set, or else `diffusion`.
    options: Annotated[dict[str, Any], Affects("triplets")] = {}  # The renderer's own settings.
    lora_scale: Annotated[Real, Affects("triplets")] = 1.0
    denoise: Annotated[Share | None, Affects("triplets")] = None  # Overrides triplets.denoise.
    # For a teacher: renderings of each image, and the share of references that are first varied.
    renderings: Annotated[Count, Field(le=1000), Affects("triplets")] = 1
    vary_references: Annotated[Share, Affects("triplets")] = 0.0
    min_structure: Annotated[Real | None, _VERDICTS] = None  # Overrides the one in `keep`.

    @property
    def renderer_name(self) -> str:
        return self.renderer or ("filter" if self.filter else "diffusion")

    @property
    def uses_lora(self) -> bool:
        return find_renderer(self.renderer_name).uses_lora

    @property
    def uses_reference(self) -> bool:
        return find_renderer(self.renderer_name).uses_reference

    @field_validator("options")
    @classmethod
    def _fit_the_renderer(cls, options: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
        settings = find_renderer(info.data.get("renderer") or "diffusion").settings
        return settings.model_validate(options).model_dump(mode="json")

    @model_validator(mode="after")
    def _has_one_origin(self) -> Self:
        origins = ["filter", "lora", "examples", "keywords", "imitate"]
        given = [origin for origin in origins if getattr(self, origin)]
        if len(given) > 1:
            raise ValueError(f"has both {given[0]} and {given[1]}; set one of them to null")
        if bool(self.filter) != (self.renderer_name == "filter"):
            raise ValueError("needs renderer=filter and a filter together, or neither")
        if not self.uses_lora and given not in ([], ["filter"]):
            raise ValueError(f"has {given[0]}, of which renderer={self.renderer} makes no use")
        if not self.uses_reference and (self.renderings > 1 or self.vary_references):
            raise ValueError("has renderings or vary_references, which are for renderer=teacher")
        if self.uses_lora and not self.prompt and given not in (["examples"], ["imitate"]):
            raise ValueError("needs a prompt, by which CLIP can tell the style")
        return self


class LorasConfig(BaseConfig):
    rank: Count = 16
    steps: Count = 1000
    batch_size: Count = 4
    learning_rate: Positive = 1e-4
    noise_shift: Positive = 1.0
    examples: Count = 64
    min_examples: Count = 16
    candidates: Count = 1024  # Caption matches that CLIP ranks.
    min_clip_score: Real | None = None  # Default: what images without the keywords seldom reach.


class KeepConfig(BaseConfig):
    """The two-sided filter. A threshold that is not set is measured in the run, for each style."""

    min_structure: Real | None = None  # Default: what unrelated pairs seldom reach.
    min_style: Real | None = None  # Default: what best tells renderings from controls.
    min_rate: Annotated[Share, NO_STAGE] = 0.1  # A style that passes less often stops the run.


class TripletsConfig(BaseConfig):
    # Ready-made triplets, in place of `styles`. Only the shards whose files change are made again.
    source: Annotated[Location | None, Affects("triplets", revises=("triplets",))] = None
    sampling: SamplingConfig = SamplingConfig(
        steps=25, guidance=6.0, scheduler="dpm++", control_scale=0.7
    )
    denoise: Share = 0.75
    partial_share: Share = 0.2
    partial_strengths: tuple[Annotated[float, Field(gt=0, lt=1)], ...] = Field(
        default=(0.4, 0.7), min_length=1
    )
    shard_size: Count = 250
    # A text file with the key of a rendering to leave out on each line.
    reject: Annotated[Location | None, _VERDICTS] = None
    keep: Annotated[KeepConfig, _VERDICTS] = KeepConfig()
