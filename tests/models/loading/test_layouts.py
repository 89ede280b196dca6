"""A backbone in each of diffusers' layouts, and an export on a machine that has little else."""

import json
import re
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
import torch
from diffusers import StableDiffusionPipeline
from packaging.requirements import Requirement
from PIL import Image
from safetensors.torch import save_file

from scadapter import SCAdapterPipeline
from scadapter.configs.errors import UserError
from scadapter.configs.frozen_models import ModelsConfig
from scadapter.configs.locations import local_path
from scadapter.models.diffusion.backbone import load_backbone
from scadapter.models.loading.lora_names import _original_name
from tests.support.pictures import distance, picture
from tests.support.runs import cli, error_of, refused, run, weight_gap

ROOT, TINY = Path(__file__).parents[3], "standin:tiny-sd15/backbone"


def networks(pipe):
    return [getattr(pipe, name).state_dict() for name in ("unet", "vae", "text_encoder")]


@pytest.mark.parametrize(
    "options",
    [
        {"variant": "fp16"},
        {"variant": "ema", "max_shard_size": "50KB"},
        {"safe_serialization": False},
    ],
)
def test_a_folder_loads_in_any_variant(options, smoke, tmp_path):
    pipe = load_backbone(ModelsConfig(backbone=TINY)).pipe
    for network in (pipe.unet, pipe.vae):
        network.to(memory_format=torch.contiguous_format)
    pipe.save_pretrained(tmp_path, **options)
    torch.testing.assert_close(
        networks(load_backbone(ModelsConfig(backbone=str(tmp_path))).pipe),
        networks(pipe),
        atol=0,
        rtol=0,
    )


@pytest.fixture
def checkpoint(smoke):
    """The tiny backbone's tensors, under the original code's names."""
    pipe, tensors = StableDiffusionPipeline.from_pretrained(local_path(TINY)), {}
    for key, value in pipe.unet.state_dict().items():
        path, _, end = key.rpartition(".")
        name = _original_name(pipe.unet, path).replace("conv_norm_out", "out.0")
        name = (
            re.sub(
                r"(\d)\.norm([12])$",
                lambda m: f"{m[1]}.{('in', 'out')[m[2] == '2']}_layers.0",
                name,
            )
            if "resnets" in key
            else name
        )
        tensors[f"model.diffusion_model.{name}.{end}"] = value
    rules = {"conv_shortcut": "nin_shortcut", "conv_norm_out": "norm_out", "down_blocks": "down"}
    rules |= {r"up_blocks\.(\d)": lambda m: f"up.{2 - int(m[1])}", r"samplers\.0": "sample"}
    rules |= {
        r"mid_block\.resnets\.(\d)": lambda m: f"mid.block_{int(m[1]) + 1}",
        "resnets": "block",
    }
    for key, value in pipe.vae.state_dict().items():
        for old, new in rules.items():
            key = re.sub(old, new, key)
        tensors[f"first_stage_model.{key}"] = value
    text = pipe.text_encoder.state_dict()
    return tensors | {f"cond_stage_model.transformer.text_model.{k}": v for k, v in text.items()}


def test_a_single_file_trains_and_draws_as_its_folder_does(checkpoint, smoke, tmp_path):
    save_file(checkpoint, file := tmp_path / "tuned [v2].safetensors")
    settings = f"models.backbone={file}", f"models.backbone_configs={TINY}"
    assert cli("doctor", "smoke", "--out", tmp_path / "run", *settings)[0] == 0
    run(tmp_path / "run", "--until=export", *settings)
    assert weight_gap(tmp_path / "run", smoke) < 1e-5
    pipes = [SCAdapterPipeline.from_pretrained(one / "export") for one in (smoke, tmp_path / "run")]
    pipes.append(SCAdapterPipeline.from_pretrained(smoke / "export", backbone=file))
    expected, *others = (pipe(picture(1), picture(2)).images[0] for pipe in pipes)
    assert max(distance(expected, one) for one in others) < 0.05


def test_a_single_file_is_taken_at_its_word_and_refused_if_it_lacks_a_tensor(checkpoint, tmp_path):
    file = tmp_path / "a.safetensors"
    configs = shutil.copytree(local_path(TINY), tmp_path / "configs")
    oldest = {"_class_name": "PNDMScheduler", "beta_schedule": "scaled_linear"}  # As SD1.5's is.
    (configs / "scheduler/scheduler_config.json").write_text(json.dumps(oldest))
    models = ModelsConfig(backbone=str(file), backbone_configs=str(configs))
    save_file(checkpoint | {"v_pred": torch.zeros(0), "ztsnr": torch.zeros(0)}, file)
    schedule = load_backbone(models).noise_schedule
    assert (schedule.config.prediction_type, schedule.alphas_cumprod[-1]) == ("v_prediction", 0)
    del checkpoint["model.diffusion_model.middle_block.1.proj_in.weight"]
    save_file(checkpoint, tmp_path / "b.safetensors")
    with pytest.raises(UserError, match="it lacks"):
        load_backbone(models.model_copy(update={"backbone": str(tmp_path / "b.safetensors")}))


@pytest.mark.parametrize(
    "change",
    [
        {"_class_name": "FlowMatchEulerDiscreteScheduler"},
        {"_class_name": "EDMEulerScheduler"},
        {"use_flow_sigmas": True},
    ],
)
def test_a_scheduler_that_cannot_be_trained_for_is_refused_before_any_work(change, smoke, tmp_path):
    config = (
        shutil.copytree(local_path(TINY), tmp_path / "model") / "scheduler/scheduler_config.json"
    )
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    assert "no flow-matching or EDM" in refused(
        tmp_path / "run", f"models.backbone={tmp_path}/model"
    )
    assert not (tmp_path / "run/curate").exists()


def test_prefetch_takes_an_export(smoke, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    code, output = cli("prefetch", smoke / "export")
    assert (code, output.count(str(tmp_path))) == (0, 3)
    assert SCAdapterPipeline.from_pretrained(smoke / "export")(picture(), picture(1)).images
    assert "Cannot get nobody/nothing" in error_of("prefetch", "nobody/nothing")


def needed_by(names):
    found, waiting = {}, list(map(Requirement, names))
    while waiting:
        wanted = waiting.pop()
        if (key := (wanted.name.lower(), *wanted.extras)) not in found:
            found[key] = package = metadata.distribution(wanted.name)
            for one in map(Requirement, package.requires or ()):
                if not one.marker or any(
                    one.marker.evaluate({"extra": e}) for e in ("", *wanted.extras)
                ):
                    waiting.append(one)
    return found.values()


def test_the_short_install_is_enough_to_stylize(smoke, stydiff, tmp_path):
    """Python is given the packages that the manual names, with their own needs, and no others."""
    (line,) = re.findall(
        r"^pip install (diffusers.*)", (ROOT / "docs/stylize.md").read_text(), re.M
    )
    site = tmp_path / "site"
    site.mkdir()
    for package in [*needed_by(line.split()), metadata.distribution("scadapter")]:
        for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(package.locate_file(top))
    absent = {"lightning", "deepspeed", "wandb", "webdataset", "albumentations"}
    assert not absent & {one.name for one in site.iterdir()}
    picture().save(tmp_path / "a.png")
    script = (
        f"import sys; sys.path[:0] = {[str(ROOT), str(site)]}; from scadapter.cli import main; "
    )
    script += "sys.exit(any([main([*sys.argv[3:], '--adapter', one]) for one in sys.argv[1:3]]))"
    pictures = [
        "--content",
        tmp_path / "a.png",
        "--style",
        tmp_path / "a.png",
        "--out",
        tmp_path / "b.png",
    ]
    subprocess.run(
        [
            sys.executable,
            "-I",
            "-S",
            "-c",
            script,
            smoke / "export",
            stydiff / "export",
            "stylize",
            *pictures,
        ],
        check=True,
    )
    assert Image.open(tmp_path / "b.png").size == picture().size
