"""The sections of a recipe. The defaults are the papers', where they give one."""

from typing import Annotated, ClassVar, Literal, Self, get_args

from pydantic import Field, model_validator

from scadapter.configs.errors import UserError
from scadapter.configs.fields import (
    Count,
    Location,
    ModelLocation,
    Name,
    NonNegative,
    Positive,
    Ratio,
    Real,
    Section,
    Several,
    Share,
    Whole,
)

MAX_PAIRS = 100_000  # That one protocol may score.
ORIGINAL = "original"  # The fifteenth style: the untouched image.
STYDIFF_TERMS = ("content", "style", "element", "diffusion", "texture")
Control = Literal["canny", "tile", "none"]
Block = Literal["down", "mid", "up"]
ContentSource = Literal["grey", "colour", "none"]
Baseline = Literal["copy", "adain", "styleid", "instantstyle"]
WITHOUT_TRAINING = ("copy", "adain", "styleid")  # Nor do they draw noise.
Metric = Literal[
    "artfid", "fid", "lpips", "aesthetic", "cs", "ss", "ssim", "gm", "gm_drop", "pd", "leak",
]  # fmt: skip
Filter = Literal[
    "warm", "cold", "dark", "sketch", "violet", "moss", "faded",
    "mono", "sepia", "paint", "varnish", "comic", "haze", "vivid",
]  # fmt: skip


class Models(Section):
    """The frozen models: hub ids (`org/name[@revision]`) or folders."""

    backbone: ModelLocation
    clip: ModelLocation | None = None
    vae: ModelLocation | None = None  # In place of the backbone's own.
    canny: ModelLocation | None = None
    tile: ModelLocation | None = None
    encoder: ModelLocation | None = None  # A timm model.
    vdvae: ModelLocation | None = None  # A file or a URL.

    def location(self, role: str) -> str:
        if not getattr(self, role):
            raise UserError(f"models.{role} is missing. Set it.")
        return getattr(self, role)


class Style(Section):
    """How one style is rendered. With a prompt alone, no LoRA is used."""

    prompt: str = ""
    filter: Filter | None = None  # Render with this image filter, not with diffusion.
    lora: ModelLocation | None = None  # Load this LoRA.
    examples: Location | None = None  # Train a LoRA on this folder,
    keywords: tuple[str, ...] = ()  # or on source images whose captions hold one of these,
    imitate: Filter | None = None  # or on source images put through this filter.
    lora_scale: Real = 1.0
    denoise: Share | None = None  # In place of triplets.denoise.
    min_structure: Real | None = None  # In place of triplets.keep.min_structure.

    @model_validator(mode="after")
    def _has_one_origin(self) -> Self:
        origins = ["filter", "lora", "examples", "keywords", "imitate"]
        given = [origin for origin in origins if getattr(self, origin)]
        if len(given) > 1:
            raise ValueError(f"has both {given[0]} and {given[1]}; set one of them to null")
        if not self.prompt and given not in (["filter"], ["examples"], ["imitate"]):
            raise ValueError("needs a prompt, by which CLIP can tell the style")
        return self


class Picks(Section):
    photos: Whole = 5000
    paintings: Whole = 5000
    zero_shot: bool = True  # Off for an encoder that has no text tower.


class Download(Section):
    threads: Count = 32
    timeout: Positive = 30.0  # Seconds for one attempt at one file.
    retries: Whole = 3
    max_megabytes: Positive = 128.0


class Curate(Section):
    SECTION: ClassVar[str] = "curate"  # Where a recipe has the first three, for messages.

    source: Location
    limit: Count | None = None
    held_out: Several = 64
    min_side: Whole = 256
    max_aspect: Ratio = 3.0
    exclude_words: tuple[str, ...] = ()
    shard_size: Count = 1000
    max_failure_rate: Share = 0.25
    picks: Picks = Picks()
    download: Download = Download()


class StyleSource(Curate):
    SECTION = "pairs"


class Pairs(Section):
    """The style images, which are curated as the contents are, and the sizes of the splits."""

    source: Location | None = None
    limit: Count | None = None
    held_out: Several = 400
    train: Annotated[Count, Field(le=10**9)] = 100_000
    validation: Count = 20_000  # At most: they are of the held-out images that are not tested.
    recolour: bool = False  # Vary the colours of the training styles, if there are few.
    test_contents: Count = 400  # Each is shown in each style.
    test_styles: Count = 200


class Loras(Section):
    rank: Count = 16
    steps: Count = 1000
    batch_size: Count = 4
    learning_rate: Positive = 1e-4
    noise_shift: Positive = 1.0
    examples: Count = 64
    min_examples: Count = 16
    candidates: Count = 1024  # Caption matches that CLIP ranks.
    min_clip_score: Real | None = None  # Default: what images without the keywords seldom reach.


class Sampling(Section):
    steps: Count = 50
    guidance: Ratio = 10.0
    scheduler: Literal["ddim", "dpm++", "lcm"] = "ddim"
    control: Control = "canny"
    control_scale: NonNegative = 0.6


class Preset(Sampling):
    """How a transfer is sampled."""

    # From pure noise, from the content, or from it with the references' latent statistics.
    start: Literal["noise", "content", "adain"] = "noise"
    denoise: Share = 0.8  # How far the last two are noised.
    keep_detail: bool = False  # Apply the result's colour and light to the content's own pixels.
    lora: ModelLocation | None = None  # A few-step LoRA, for the `lcm` scheduler.


class Keep(Section):
    """The two-sided filter. A threshold that is not set is measured in the run, for each style."""

    min_structure: Real | None = None  # Default: what unrelated pairs seldom reach.
    min_style: Real | None = None  # Default: what best tells renderings from controls.
    min_rate: Share = 0.1  # A style that passes less often than this stops the run.


class Triplets(Section):
    sampling: Sampling = Sampling(steps=25, guidance=6.0, scheduler="dpm++", control_scale=0.7)
    denoise: Share = 0.75
    partial_share: Share = 0.2
    partial_strengths: tuple[Annotated[float, Field(gt=0, lt=1)], ...] = Field(
        default=(0.4, 0.7), min_length=1
    )
    shard_size: Count = 250
    keep: Keep = Keep()


class Encode(Section):
    views: Count = 1  # The first is the centre crop; the others are flipped and cropped at random.
    zoom: Ratio = 1.0
    training_set: bool = True  # Off saves the disk, and needs adapter.features=live.


class Extractor(Section):
    content: ContentSource = "grey"  # What C(I) reads. With `none`, C and S are both CLIP(I).
    looks: Several | None = None  # Fit it, and train the adapter, on only this many of them.
    solver: Literal["ridge", "descent"] = "ridge"
    ridge: tuple[Positive, ...] = Field(
        default=(1e-3, 1e-2, 0.1, 0.3, 1.0, 3.0, 10.0), min_length=1
    )
    epochs: Count = 10
    batch_size: Count = 256
    learning_rate: Positive = 1e-3


class Network(Section):
    """The adapter's shape."""

    content_tokens: Count = 4
    style_tokens: Several = 4  # CSAdaIN takes its statistics over them.
    hidden_size: Count = 1024
    content_blocks: tuple[Block, ...] = Field(default=("down",), min_length=1)
    style_blocks: tuple[Block, ...] = Field(default=("up",), min_length=1)
    style_attention: Literal["kvs", "separate"] = "kvs"


class Adapter(Section):
    network: Network = Network()
    init: ModelLocation | None = None  # Start from an export, or from IP-Adapter's weights.
    seed: Whole | None = None  # For training and evaluation alone, in place of the recipe's.
    steps: Count = 100_000
    global_batch_size: Count = 64
    learning_rate: Positive = 1e-4
    warmup_steps: Whole = 0
    weight_decay: NonNegative = 0.01
    max_grad_norm: Positive = 1.0
    ema_decay: Annotated[float, Field(gt=0, lt=1)] | None = None
    consistency_weight: NonNegative = 0.1
    consistency_probability: Share = 0.3
    drop_text: Share = 0.05  # These three come on top of the drops in data/dropout.py.
    drop_content: Share = 0.05
    drop_style: Share = 0.05
    rendering_share: Share = 0.0  # Of vanilla batches, the share taken from the renderings.
    noise_shift: Positive = 1.0  # Above 1 favours high noise.
    shuffle_window: Count = 16  # Shards.
    features: Literal["cached", "live"] = "cached"
    checkpoint_every: Count = 1000
    keep_checkpoints: Several = 3
    log_every: Count = 20
    validate_every: Count = 2000
    sample_images: Whole = 4  # Rows and columns of the grid drawn at each validation.


class StyDiff(Section):
    fusion: Literal["adain", "gram"] = "adain"
    width: Count = 320  # Of the conditioning module.
    alpha: NonNegative = 1.0  # The weight of the content term (Eq. 6),
    beta: NonNegative = 1.0  # of the style term (Eq. 7),
    gamma: NonNegative = 1.0  # of the element term (Eq. 9),
    delta: NonNegative = 1.0  # and of the diffusion term (Eq. 8).
    texture: NonNegative = 0.0  # Ours: the style term again, on the encoder's maps.
    style_loss: Literal["statistics", "aligned"] = "statistics"  # `aligned` is Eq. 7 as printed.
    layers: Count = 31  # Of the VDVAE, from the coarsest.
    min_noise: Share = (
        0.4  # X_output is predicted from this far along the noise schedule, or further.
    )

    @model_validator(mode="after")
    def _has_a_term(self) -> Self:
        if not any(self.weights.values()):
            raise ValueError("needs one of its weights to be above 0")
        return self

    @property
    def weights(self) -> dict[str, float]:
        values = (self.alpha, self.beta, self.gamma, self.delta, self.texture)
        return dict(zip(STYDIFF_TERMS, values, strict=True))


class Folders(Section):
    """A protocol's images: every content is shown in every style."""

    content: Location | None = None
    style: Location | None = None

    @model_validator(mode="after")
    def _has_both(self) -> Self:
        if bool(self.content) != bool(self.style):
            raise ValueError("needs both folders, content and style")
        return self


class Evaluate(Section):
    contents: Several = 20  # Held-out images, each shown in every look.
    artistic: Folders = Folders()
    photo: Folders = Folders()
    clusters: Location | None = None  # With a folder of images for each style.
    metrics: tuple[Metric, ...] = Field(default=get_args(Metric), min_length=1)
    preset: Name | None = None
    baseline: Baseline | None = None  # Score this in the adapter's place.

    @property
    def protocols(self) -> dict[str, Folders]:
        both = {"artistic": self.artistic, "photo": self.photo}
        return {name: folders for name, folders in both.items() if folders.content}


class Trainer(Section):
    """Where and how the work runs. A run may go on under other values."""

    strategy: Literal["auto", "ddp", "deepspeed"] = "auto"
    devices: Count | None = None  # Processes on each node. Default: one for each GPU.
    nodes: Count | None = None
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    batch_size: Count = 8  # The most images that one device takes at a time.
    workers: Whole | None = None
    gradient_checkpointing: bool = False
    compile: bool | None = None  # The UNet of `adapter`, by torch.compile. Default: on a GPU.


class Wandb(Section):
    mode: Literal["auto", "offline", "disabled"] = "auto"
    project: str = "scadapter"
    entity: str | None = None


class Storage(Section):
    """Remote storage for the training shards, laid out like the run's folder."""

    url: Location | None = None
    upload: bool = True  # Off for storage that is read-only, or filled by other means.
    cache: Location | None = None  # Default: the node's temporary folder.
    cache_gigabytes: Positive = 20.0
