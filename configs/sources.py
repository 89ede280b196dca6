"""The sections `curate` and `pairs`: where images come from, and which are held out."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, TypeAdapter

from scadapter.configs.dependence import NO_STAGE, SELECTION, Affects
from scadapter.configs.fields import (
    BaseConfig,
    Count,
    Location,
    NonNegative,
    Positive,
    Ratio,
    Several,
    Share,
    Whole,
)

_CONTENTS = Affects("curate", revises=("pairs",))  # The style images are kept.
_PAIRING = Affects("pairs", revises=("pairs",))
# These only divide the held-out images, which training never sees.
_TESTING = Affects("pairs", revises=("pairs",), skips=("adapter", "export"))


class PicksConfig(BaseConfig):
    photos: Whole = 5000
    paintings: Whole = 5000
    zero_shot: bool = True  # Off for an encoder that has no text tower.


class DownloadConfig(BaseConfig):
    threads: Count = 32
    timeout: Positive = 30.0  # Seconds for one attempt at one file.
    retries: Whole = 3
    outage_minutes: NonNegative = 15.0  # To wait for a server that has stopped answering at all.
    max_megabytes: Positive = 128.0


class WeightedSource(BaseConfig):
    source: Location
    weight: Positive = 1.0  # How often training draws from it, whatever its size.


def _read_sources(given: Any) -> str | tuple[WeightedSource, ...]:
    """Done by hand, since a union would report each mistake once for each of its members."""
    if not isinstance(given, list | tuple):
        return TypeAdapter(Location, config={"coerce_numbers_to_str": True}).validate_python(given)
    entries = [{"source": one} if isinstance(one, str) else one for one in given]
    sources = TypeAdapter(tuple[WeightedSource, ...]).validate_python(entries)
    if not sources or len({one.source for one in sources}) < len(sources):
        raise ValueError("should list at least one source, and each only once")
    return sources


class CurateConfig(BaseConfig):
    source: Annotated[str | tuple[WeightedSource, ...], BeforeValidator(_read_sources), _CONTENTS]
    limit: Annotated[Count | None, _CONTENTS] = None
    held_out: Annotated[Several, SELECTION] = 64
    min_side: Whole = 256
    max_aspect: Ratio = 3.0
    exclude_words: tuple[str, ...] = ()
    shard_size: Count = 1000
    max_failure_rate: Annotated[Share, NO_STAGE] = 0.25
    picks: Annotated[PicksConfig, SELECTION] = PicksConfig()
    download: Annotated[DownloadConfig, NO_STAGE] = DownloadConfig()

    @property
    def weights(self) -> dict[str, float]:
        """Each source's weight, by its location."""
        if isinstance(self.source, str):
            return {self.source: 1.0}
        return {one.source: one.weight for one in self.source}

    @property
    def location(self) -> str:
        """The first source, from which the held-out images come."""
        return next(iter(self.weights))

    @property
    def parts(self) -> list[Self]:
        """These settings for each source alone."""
        return [self.model_copy(update={"source": location}) for location in self.weights]


class PairsConfig(BaseConfig):
    """The style images, which are curated as the contents are, and the sizes of the splits."""

    source: Location | None = None
    limit: Count | None = None
    held_out: Annotated[Several, _PAIRING] = 400
    train: Annotated[Count, Field(le=10**9), _PAIRING] = 100_000
    validation: Annotated[Count, NO_STAGE] = 20_000  # At most; of held-out images.
    recolour: Annotated[bool, _PAIRING] = False  # Vary the colours of training styles.
    test_contents: Annotated[Count, _TESTING] = 400  # Each is shown in each style.
    test_styles: Annotated[Count, _TESTING] = 200
