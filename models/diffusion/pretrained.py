"""The frozen diffusion networks from their files, in any layout that diffusers reads."""

import json
import tempfile
from pathlib import Path
from typing import Any

import diffusers
import torch
from diffusers import (
    AutoencoderKL,
    ControlNetModel,
    DDIMScheduler,
    StableDiffusionPipeline,
    StableDiffusionXLPipeline,
)
from diffusers.loaders.single_file_utils import SingleFileComponentError

from scadapter.configs.errors import UserError
from scadapter.configs.frozen_models import ModelsConfig
from scadapter.models.diffusion.convolutions import tune_convolutions
from scadapter.models.loading import hub
from scadapter.models.loading.layouts import find_variant, locate_pipeline, read_names
from scadapter.models.loading.weight_files import loading

_PIPELINES: dict[str, tuple[Any, dict[str, Any]]] = {
    "StableDiffusionPipeline": (
        StableDiffusionPipeline,
        {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False},
    ),
    "StableDiffusionXLPipeline": (StableDiffusionXLPipeline, {"add_watermarker": False}),
}


def load_diffusers_pipeline(models: ModelsConfig, dtype: torch.dtype) -> Any:
    folder, weights = locate_pipeline(models), hub.locate(models.backbone, hub.PIPELINE)
    kind = json.loads((folder / hub.PIPELINE.config).read_bytes()).get("_class_name")
    if kind not in _PIPELINES:
        raise UserError(f"{models.backbone} is a {kind}. Use an SD1.5 or SDXL pipeline.")
    pipeline, options = _PIPELINES[kind]
    options = options | {"vae": load_vae(models, dtype), "dtype": dtype}
    if weights.is_dir():
        variant = find_variant(folder / "unet", *folder.glob("text_encoder*"))
        with loading(models.backbone):
            return pipeline.from_pretrained(folder, variant=variant, **options)
    pipe, marks = _from_single_file(pipeline, weights, folder, **options), read_names(weights)
    # A single file has no scheduler. Trainers tell of theirs by empty tensors with these names.
    stated: dict[str, Any] = {"prediction_type": "v_prediction"} if "v_pred" in marks else {}
    stated |= {"rescale_betas_zero_snr": True} if "ztsnr" in marks else {}
    if stated:  # A new one, since `from_config` would drop a value that was once a default.
        pipe.scheduler = DDIMScheduler.from_config(
            pipe.scheduler.config, clip_sample=False, **stated
        )
    return pipe


def load_vae(models: ModelsConfig, dtype: torch.dtype = torch.float32) -> AutoencoderKL:
    path = (
        hub.locate(models.vae, hub.NETWORK)
        if models.vae
        else hub.locate(models.backbone, hub.PIPELINE)
    )
    if path.is_file():
        return _frozen(
            _from_single_file(AutoencoderKL, path, locate_pipeline(models) / "vae", dtype=dtype)
        )
    return _frozen(_from_folder(AutoencoderKL, path if models.vae else path / "vae", dtype))


def load_controlnet(location: str, unet: Any, dtype: torch.dtype) -> ControlNetModel:
    path = hub.locate(location, hub.NETWORK)
    if path.is_dir():
        return _frozen(_from_folder(ControlNetModel, path, dtype))
    if (path.parent / hub.NETWORK.config).exists():
        return _frozen(_from_single_file(ControlNetModel, path, path.parent, dtype=dtype))
    with tempfile.TemporaryDirectory() as folder:  # It has the usual shape for this UNet.
        with torch.device("meta"):
            ControlNetModel.from_unet(unet, load_weights_from_unet=False).save_config(folder)
        return _frozen(_from_single_file(ControlNetModel, path, Path(folder), dtype=dtype))


def assemble(parts: dict[str, Any], zero_empty_prompt: bool) -> Any:
    """The plain text-to-image pipeline around models that are loaded already."""
    settings = {"force_zeros_for_empty_prompt": zero_empty_prompt}
    kind = "StableDiffusionXLPipeline"
    if not parts["unet"].config.addition_embed_type:
        parts = {name: part for name, part in parts.items() if not name.endswith("_2")}
        kind, settings = "StableDiffusionPipeline", {}
    pipeline, options = _PIPELINES[kind]
    return pipeline(**parts, **options, **settings)


def for_task(pipe: Any, has_start: bool, **parts: Any) -> Any:
    """The same models as a pipeline that takes a start image, a ControlNet in `parts`, or both.

    diffusers' AutoPipeline does this too, but imports every pipeline that there is.
    """
    plain = type(pipe).__name__
    task = "ControlNet" * ("controlnet" in parts) + "Img2Img" * has_start
    kind = getattr(diffusers, plain.replace("Pipeline", f"{task}Pipeline"))
    settings = {k: v for k, v in pipe.config.items() if k == "force_zeros_for_empty_prompt"}
    return kind(**pipe.components | _PIPELINES[plain][1] | settings | parts)


def _from_folder(kind: Any, folder: Path, dtype: torch.dtype) -> Any:
    is_safetensors = any(folder.glob("*.safetensors"))  # Or diffusers logs an error first.
    with loading(str(folder)):
        return kind.from_pretrained(
            folder, dtype=dtype, use_safetensors=is_safetensors, variant=find_variant(folder)
        )


def _from_single_file(kind: Any, file: Path, configs: Path, **options: Any) -> Any:
    wrong = f"{file} does not have the shape that {configs} describes"
    cure = "If it is neither SD1.5's nor SDXL's, set models.backbone_configs."
    try:
        with loading(str(file)):
            loaded = kind.from_single_file(
                str(file), config=str(configs), local_files_only=True, **options
            )
    except (SingleFileComponentError, ValueError, KeyError, RuntimeError) as error:
        cause = "it lacks some tensors." if "meta tensor" in str(error) else str(error).strip()
        raise UserError(f"{wrong}: {cause.splitlines()[0]:.200} {cure}") from None
    for part in getattr(loaded, "components", {"": loaded}).values():
        weights = part.named_parameters() if isinstance(part, torch.nn.Module) else ()
        if absent := next((name for name, weight in weights if weight.is_meta), None):
            raise UserError(f"{wrong}: it lacks {absent}. {cure}")
    return loaded


def _frozen(network: Any) -> Any:
    return tune_convolutions(network.requires_grad_(False))
