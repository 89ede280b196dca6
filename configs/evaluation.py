"""The section `evaluate`: protocols, metrics and baselines."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from scadapter.configs.dependence import Affects
from scadapter.configs.fields import BaseConfig, Location, Name, Several
from scadapter.configs.registry import MetricName

MAX_PAIRS = 100_000  # That one protocol may score.
# Baselines for any method. They draw no noise.
WITHOUT_TRAINING = ("copy", "colour-transfer", "adain", "styleid")
DEFAULT_METRICS = (
    "artfid", "fid", "lpips", "aesthetic", "cs", "ss", "ssim", "gm", "gm_drop", "pd", "leak",
    "resnet_gm", "resnet_gm_drop", "found", "edges",
)  # fmt: skip
MetricNames = Annotated[tuple[MetricName, ...], Field(min_length=1, validate_default=False)]
_SCORING = Affects("evaluate", revises=("evaluate",))  # The pictures are kept.


class FoldersConfig(BaseConfig):
    """A protocol's images: every content is shown in every style."""

    content: Location | None = None
    style: Location | None = None

    @model_validator(mode="after")
    def _has_both(self) -> Self:
        if bool(self.content) != bool(self.style):
            raise ValueError("needs both folders, content and style")
        return self


class EvaluateConfig(BaseConfig):
    contents: Several = 20  # Held-out images, each shown in every style.
    artistic: FoldersConfig = FoldersConfig()
    photo: FoldersConfig = FoldersConfig()
    clusters: Annotated[Location | None, _SCORING] = None  # It has a folder for each style.
    metrics: Annotated[MetricNames, _SCORING] = DEFAULT_METRICS
    preset: Name | None = None
    baseline: Name | None = None  # Score this in the adapter's place.

    @property
    def protocols(self) -> dict[str, FoldersConfig]:
        both = {"artistic": self.artistic, "photo": self.photo}
        return {name: folders for name, folders in both.items() if folders.content}
