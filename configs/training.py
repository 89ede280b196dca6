"""The sections `encode`, `extractor` and `adapter`. Defaults are the paper's where it has any."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from scadapter.configs.dependence import NO_STAGE, Affects
from scadapter.configs.fields import (
    BaseConfig,
    Count,
    ModelLocation,
    NonNegative,
    Positive,
    Ratio,
    Several,
    Share,
    Whole,
)

Block = Literal["down", "mid", "up"]
RateSchedule = Literal[
    "constant", "constant_with_warmup", "linear", "cosine", "cosine_with_restarts", "polynomial"
]
ContentSource = Literal["grey", "colour", "none"]


class EncodeConfig(BaseConfig):
    views: Count = 1  # The first is the centre crop; the others are flipped and cropped at random.
    zoom: Ratio = 1.0
    training_set: bool = True  # Off is for adapter.features=live, or a rendering_share of 1.


class ExtractorConfig(BaseConfig):
    content: ContentSource = "grey"  # What C(I) reads. With `none`, C and S are both CLIP(I).
    # Principal components of the statistics of CLIP's patch tokens, to add to S(I).
    patch_statistics: Annotated[Whole, Field(le=1024), Affects("encode")] = 0
    looks: Several | None = None  # Fit it, and train the adapter, on only this many styles.
    solver: Literal["ridge", "descent"] = "ridge"
    ridge: tuple[Positive, ...] = Field(
        default=(1e-3, 1e-2, 0.1, 0.3, 1.0, 3.0, 10.0), min_length=1
    )
    epochs: Count = 10
    batch_size: Count = 256
    learning_rate: Positive = 1e-3


class NetworkConfig(BaseConfig):
    """The adapter's shape."""

    content_tokens: Count = 4
    style_tokens: Several = 4  # CSAdaIN takes its statistics over them.
    hidden_size: Count = 1024
    content_blocks: tuple[Block, ...] = Field(default=("down",), min_length=1)
    style_blocks: tuple[Block, ...] = Field(default=("up",), min_length=1)
    style_attention: Literal["kvs", "separate"] = "kvs"


class AdapterConfig(BaseConfig):
    network: NetworkConfig = NetworkConfig()
    init: Annotated[ModelLocation | None, Affects("extractor")] = None  # Weights to start from.
    seed: Whole | None = None  # For training and evaluation alone, in place of the recipe's.
    steps: Annotated[Count, Affects("adapter", revises=("adapter",))] = 100_000
    global_batch_size: Count = 64
    learning_rate: Positive = 1e-4
    warmup_steps: Whole = 0
    lr_schedule: RateSchedule = "constant"
    snr_gamma: Positive | None = None  # Min-SNR weighting (arXiv 2303.09556), which suggests 5.
    weight_decay: NonNegative = 0.01
    max_grad_norm: Positive = 1.0
    ema_decay: Annotated[float, Field(gt=0, lt=1)] | None = None
    consistency_weight: NonNegative = 0.1
    consistency_probability: Share = 0.3
    drop_text: Share = 0.05  # These three come on top of the drops in data/datasets/dropout.py.
    drop_content: Share = 0.05
    drop_style: Share = 0.05
    rendering_share: Share = 0.0  # Of vanilla batches, the share taken from the renderings.
    # Of all batches of renderings, the share that a teacher made. By default, by their number.
    teacher_share: Share | None = None
    controlnet: bool = False  # Train with the ControlNet of triplets.sampling on the content.
    crop_probability: Share = 0.0  # Of a step on crops of half the side, at a quarter of the cost.
    noise_shift: Positive = 1.0  # Above 1 favours high noise.
    shuffle_window: Count = 16  # Shards.
    features: Annotated[Literal["cached", "live"], NO_STAGE] = "cached"
    checkpoint_every: Annotated[Count, NO_STAGE] = 1000
    keep_checkpoints: Annotated[Several, NO_STAGE] = 3
    log_every: Annotated[Count, NO_STAGE] = 20
    validate_every: Annotated[Count, NO_STAGE] = 2000
    sample_images: Annotated[Whole, NO_STAGE] = 4  # Rows and columns of each validation's grid.

    @property
    def rate_depends_on_steps(self) -> bool:
        return not self.lr_schedule.startswith("constant")

    @model_validator(mode="after")
    def _decays(self) -> Self:
        if self.rate_depends_on_steps and self.warmup_steps >= self.steps:
            raise ValueError(f"lr_schedule={self.lr_schedule} needs more steps than warmup_steps")
        if self.lr_schedule == "polynomial" and self.learning_rate <= 1e-7:
            raise ValueError(
                "lr_schedule=polynomial ends at 1e-7, so needs a learning_rate above it"
            )
        return self
