"""The forms in which diffusers' models come: folders, their variants, and single files."""

import json
import re
from pathlib import Path

lazy from safetensors import SafetensorError, safe_open

from scadapter.configs.errors import UserError
from scadapter.configs.frozen_models import ModelsConfig
from scadapter.configs.locations import is_single_file
from scadapter.models.loading import hub

SD15, SDXL = (
    "stable-diffusion-v1-5/stable-diffusion-v1-5",
    "stabilityai/stable-diffusion-xl-base-1.0",
)
_WEIGHTS = re.compile(
    r"(?:diffusion_)?(?:pytorch_)?model(?:\.(\w+))?(?:-\d+-of-\d+)?\.(?:safetensors|bin)"
)


def find_variant(*folders: Path) -> str | None:
    """A variant, such as fp16, that all those `folders` have which have no plain weights."""
    found = [
        {match[1] for file in folder.glob("*") if (match := _WEIGHTS.fullmatch(file.name))}
        for folder in folders
    ]
    lacking = [variants for variants in found if variants and None not in variants]
    return max(set.intersection(*lacking), default=None) if lacking else None


def read_names(file: Path) -> set[str]:
    """Those of the tensors in a single file."""
    try:
        with safe_open(file, "np") as opened:
            return set(opened.keys())
    except SafetensorError:
        raise UserError(f"{file} is damaged, or no .safetensors file. Fetch it again.") from None


def configs_of(models: ModelsConfig, download: bool = True) -> str:
    """The pipeline that has the backbone's configs and tokenizers. A single file has none."""
    if not is_single_file(models.backbone):
        return models.backbone
    names = read_names(hub.locate_file(models.backbone, download))
    if not any(name.startswith("model.diffusion_model.input_blocks.") for name in names):
        raise UserError(f"{models.backbone} is not a checkpoint of SD1.5 or SDXL. Use one.")
    is_xl = any(name.startswith("model.diffusion_model.label_emb.") for name in names)
    return models.backbone_configs or (SDXL if is_xl else SD15)


def locate_pipeline(models: ModelsConfig) -> Path:
    """The folder of those configs, if they are of a pipeline whose noise we can train for."""
    is_single = is_single_file(models.backbone)
    folder = hub.locate(configs_of(models), hub.PIPELINE_CONFIGS if is_single else hub.PIPELINE)
    try:
        config = json.loads((folder / "scheduler/scheduler_config.json").read_bytes())
        kind = str(config["_class_name"])
    except OSError, ValueError, LookupError, TypeError:
        raise UserError(f"{models.backbone} has no scheduler config that can be read.") from None
    names = read_names(hub.locate_file(models.backbone)) if is_single else ()
    if any(name.startswith("edm_") for name in names):
        kind = "EDM"
    elif config.get("use_flow_sigmas") or config.get("timestep_type") == "continuous":
        kind += " with continuous noise levels"
    elif "beta_schedule" in config and not re.search("Flow|EDM", kind):
        return folder
    raise UserError(
        f"{models.backbone} has the scheduler {kind}. Only a backbone that was trained on DDPM's "
        "betas can be used, and no flow-matching or EDM one."
    )
