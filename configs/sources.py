"""The sections `curate` and `pairs`: where images come from, and which are held out."""

from typing import Annotated

from pydantic import Field

from scadapter.configs.dependence import NO_STAGE, SELECTION, Affects
from scadapter.configs.fields import (
    BaseConfig,
    Count,
    Location,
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
    max_megabytes: Positive = 128.0


class CurateConfig(BaseConfig):
    source: Annotated[Location, _CONTENTS]
    limit: Annotated[Count | None, _CONTENTS] = None
    held_out: Annotated[Several, SELECTION] = 64
    min_side: Whole = 256
    max_aspect: Ratio = 3.0
    exclude_words: tuple[str, ...] = ()
    shard_size: Count = 1000
    max_failure_rate: Annotated[Share, NO_STAGE] = 0.25
    picks: Annotated[PicksConfig, SELECTION] = PicksConfig()
    download: Annotated[DownloadConfig, NO_STAGE] = DownloadConfig()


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
