"""The sections `trainer`, `wandb` and `storage`. A run may go on under other values of these."""

from typing import Literal

from scadapter.configs.fields import BaseConfig, Count, Location, Positive, Whole


class TrainerConfig(BaseConfig):
    strategy: Literal["auto", "ddp", "deepspeed"] = "auto"
    devices: Count | None = None  # Processes on each node. Default: one for each GPU.
    nodes: Count | None = None
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    batch_size: Count = 8  # The most images that one device takes at a time. Fewer may fit.
    memory_gb: Positive | None = None  # Of each device. Default: the GPU's own.
    workers: Whole | None = None
    gradient_checkpointing: bool | None = None  # Default: if the memory is too small without.
    compile: bool | None = None  # The UNet of `adapter`, by torch.compile. Default: on a GPU.


class WandbConfig(BaseConfig):
    mode: Literal["auto", "offline", "disabled"] = "auto"
    project: str = "scadapter"
    entity: str | None = None


class StorageConfig(BaseConfig):
    """Remote storage for the training shards, laid out like the run's folder."""

    url: Location | None = None
    upload: bool = True  # Off for storage that is read-only, or filled by other means.
    cache: Location | None = None  # Default: the node's temporary folder.
    cache_gigabytes: Positive = 20.0
