"""The real architectures with random weights, in a hub cache under their real ids and file names.

Run as `python -m benchmarks.real_models CACHE RECIPE`, so that its memory is given back.
"""

import sys
from pathlib import Path
from typing import Any

import diffusers
import open_clip
import torch
import transformers
from safetensors.torch import load_file, save_file

from scadapter.configs.loading import load_recipe
from scadapter.data.storage.files import write_json
from scadapter.models.loading.architectures import KNOWN, TEXT, TEXT_2, UNET, VAE
from scadapter.models.stydiff.vdvae import Architecture, Vdvae
from scadapter.pipelines.standins.builders import save_open_clip, save_timm

COMMIT = "0" * 40
UNET_PARAMETERS = {"sd15": 859_520_964, "sdxl": 2_567_463_684}
LCM_LAYERS = (
    *("to_q", "to_k", "to_v", "to_out.0", "proj_in", "proj_out", "ff.net.0.proj", "ff.net.2"),
    *(
        "conv1",
        "conv2",
        "conv_shortcut",
        "downsamplers.0.conv",
        "upsamplers.0.conv",
        "time_emb_proj",
    ),
)
BETAS = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}


def snapshot(cache: Path, name: Any) -> Path:
    repository = cache / f"models--{name.replace('/', '--')}"
    (repository / "refs").mkdir(parents=True, exist_ok=True)
    (repository / "refs/main").write_text(COMMIT)
    return repository / "snapshots" / COMMIT


def text_config(config: dict[str, Any]) -> Any:
    return transformers.CLIPTextConfig(
        **config, bos_token_id=0, eos_token_id=2
    )  # Wrong, as on the hub.


def write_tokenizer(folder: Path, padding: str) -> None:
    """CLIP's real vocabulary, which open_clip ships, in the hub's files."""
    clip = open_clip.SimpleTokenizer()
    renamed = {"<start_of_text>": "<|startoftext|>", "<end_of_text>": "<|endoftext|>"}
    write_json(folder / "vocab.json", {renamed.get(t, t): n for t, n in clip.encoder.items()})
    (folder / "merges.txt").write_text("\n".join(["#version: 0.2", *map(" ".join, clip.bpe_ranks)]))
    config = {"model_max_length": 77, "pad_token": padding, "tokenizer_class": "CLIPTokenizer"}
    write_json(folder / "tokenizer_config.json", config)


def use_hub_key_names(folder: Path) -> None:
    """The hub's text encoders were saved by a transformers that nested them one level deeper."""
    weights = {f"text_model.{k}": v for k, v in load_file(folder / "model.safetensors").items()}
    weights["text_model.embeddings.position_ids"] = torch.arange(77)[None]
    save_file(weights, folder / "renamed", {"format": "pt"})
    (folder / "renamed").replace(folder / "model.safetensors")


def write_few_step_lora(unet: Any, folder: Path, scale: float = 0.01) -> None:
    """LCM-LoRA's rank and layers, under the kohya names that its files have."""
    weights = {}
    for name, layer in unet.named_modules():
        if name.endswith(LCM_LAYERS):
            key, (outputs, inputs, *kernel) = (
                f"lora_unet_{name.replace('.', '_')}",
                layer.weight.shape,
            )
            weights[f"{key}.lora_down.weight"] = scale * torch.randn(64, inputs, *kernel).half()
            weights[f"{key}.lora_up.weight"] = (
                scale * torch.randn(outputs, 64, *[1] * len(kernel)).half()
            )
            weights[f"{key}.alpha"] = torch.tensor(8.0).half()
    folder.mkdir(parents=True, exist_ok=True)
    save_file(weights, folder / "pytorch_lora_weights.safetensors")


def write_backbone(cache: Path, name: str) -> None:
    models, is_xl = load_recipe(name).models, name == "sdxl"
    folder, configs = snapshot(cache, models.backbone), KNOWN[models.backbone].configs
    scheduler = "EulerDiscreteScheduler" if is_xl else "PNDMScheduler"
    index: dict[str, Any] = {
        "_class_name": "StableDiffusionXLPipeline" if is_xl else "StableDiffusionPipeline",
        "_diffusers_version": "0.19.0.dev0" if is_xl else "0.6.0",
        "scheduler": ["diffusers", scheduler],
        "text_encoder": ["transformers", "CLIPTextModel"],
        "tokenizer": ["transformers", "CLIPTokenizer"],
        "unet": ["diffusers", "UNet2DConditionModel"],
        "vae": ["diffusers", "AutoencoderKL"],
    }
    if is_xl:
        index["force_zeros_for_empty_prompt"] = True
        index["text_encoder_2"] = ["transformers", "CLIPTextModelWithProjection"]
        index["tokenizer_2"] = index["tokenizer"]
        second = transformers.CLIPTextModelWithProjection(text_config(configs[TEXT_2]))
        second.bfloat16().save_pretrained(folder / "text_encoder_2")
        del second
        write_tokenizer(folder / "tokenizer_2", "!")
        diffusers.AutoencoderKL(
            **configs[VAE], scaling_factor=0.13025, force_upcast=False
        ).save_pretrained(snapshot(cache, models.vae))
    else:  # Listed, and never downloaded.
        index["safety_checker"] = ["stable_diffusion", "StableDiffusionSafetyChecker"]
        index["feature_extractor"] = ["transformers", "CLIPImageProcessor"]
    write_json(folder / "model_index.json", index)
    steps: dict[str, Any] = {"steps_offset": 1, "skip_prk_steps": True, "set_alpha_to_one": False}
    steps |= {"clip_sample": False} | ({"timestep_spacing": "leading"} if is_xl else {})
    write_json(
        folder / "scheduler/scheduler_config.json", {"_class_name": scheduler} | BETAS | steps
    )
    write_tokenizer(folder / "tokenizer", "<|endoftext|>")
    first = transformers.CLIPTextModel(text_config(configs[TEXT]))
    first.save_pretrained(folder / "text_encoder")
    use_hub_key_names(folder / "text_encoder")
    diffusers.AutoencoderKL(**configs[VAE]).save_pretrained(folder / "vae")

    unet = diffusers.UNet2DConditionModel(**configs[UNET])
    assert unet.num_parameters() == UNET_PARAMETERS[name]
    dtype = torch.bfloat16 if is_xl else torch.float32  # So that SDXL fits in 24 GB of memory.
    unet.to(dtype).save_pretrained(folder / "unet")
    control = diffusers.ControlNetModel.from_unet(unet).to(dtype)
    control.save_pretrained(snapshot(cache, models.canny))
    write_few_step_lora(unet, snapshot(cache, load_recipe(name).presets["fast"].lora))
    if is_xl:
        snapshot(cache, models.tile).parent.mkdir()
        snapshot(cache, models.tile).symlink_to(snapshot(cache, models.canny))
    else:
        control.save_pretrained(snapshot(cache, models.tile), safe_serialization=False)


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")  # Minutes faster.
    cache, name = Path(sys.argv[1]), sys.argv[2]
    if name == "stydiff":
        save_timm(snapshot(cache, load_recipe(name).models.encoder), "vgg16")
        torch.save(Vdvae(Architecture()).state_dict(), cache / "vdvae.th")
    elif not (clip := snapshot(cache, load_recipe(name).models.clip)).exists():
        config = {"model_cfg": open_clip.get_model_config("ViT-H-14")}
        save_open_clip(clip, open_clip.create_model("ViT-H-14"), config)
    family = "sd15" if name == "stydiff" else name
    if not snapshot(cache, load_recipe(family).models.backbone).exists():
        write_backbone(cache, family)
