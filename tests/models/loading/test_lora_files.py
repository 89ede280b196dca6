"""Each format of LoRA, against the same change merged into the weights by hand."""

import json
import re

import pytest
import torch
from diffusers.loaders.single_file_utils import convert_ldm_unet_checkpoint
from peft import LoHaConfig, LoKrConfig, LoraConfig, get_peft_model
from safetensors.torch import save_file

from scadapter.configs.errors import UserError
from scadapter.configs.frozen_models import ModelsConfig
from scadapter.configs.sampling import SamplingConfig
from scadapter.models.diffusion.backbone import load_backbone
from scadapter.models.diffusion.sampling import sample, seeded
from scadapter.models.diffusion.weightless import build_unet
from scadapter.models.loading.layouts import SD15, SDXL
from scadapter.models.loading.lora_files import copy_lora
from scadapter.models.loading.lora_names import index_layers
from scadapter.pipelines.standins import ensure_standins

LINEAR, CONVOLUTION = (
    "mid_block.attentions.0.transformer_blocks.0.attn2.to_v",
    "mid_block.resnets.0.conv1",
)
TEXT = "encoder.layers.0.self_attn.v_proj"


def backbone():
    ensure_standins(["standin:tiny-sd15"])
    return load_backbone(ModelsConfig(backbone="standin:tiny-sd15/backbone"))


def render(models):
    settings, text = (
        SamplingConfig(steps=2, guidance=2, control="none"),
        models.encode_text(["ink"]),
    )
    return sample(models, settings, torch.zeros(1, 3, 32, 32), text, seeded([0]))


def plain(down_key, up_key, alpha=None, scale=1.0):
    def make(weight, rank=3):
        down, up = (
            torch.randn(rank, *weight.shape[1:]),
            torch.randn(len(weight), rank, *[1] * (weight.ndim - 2)),
        )
        parts = {down_key: down, up_key: up} | ({".alpha": torch.tensor(alpha)} if alpha else {})
        return parts, scale * (up.flatten(1) @ down.flatten(1)).view_as(weight)

    return make


PEFT = plain(".lora_A.weight", ".lora_B.weight")
KOHYA = plain(".lora_down.weight", ".lora_up.weight", 1.5, 0.5)


def tucker(weight):
    down, up = torch.randn(2, weight.shape[1], 1, 1), torch.randn(len(weight), 2, 1, 1)
    core = torch.randn(2, 2, 3, 3)
    change = sum(up[:, i, None] * core[i, j] * down[None, j] for i in (0, 1) for j in (0, 1))
    return {".lora_down.weight": down, ".lora_mid.weight": core, ".lora_up.weight": up}, change


def dora(axis):
    def make(weight):
        parts, change = KOHYA(weight)
        norms = (weight + change).norm(dim=1 - axis, keepdim=True)
        size = 1 + torch.rand_like(norms)
        return parts | {".dora_scale": size}, (weight + change) / norms * size - weight

    return make


def loha(weight):
    a, c, (b, d) = *torch.randn(2, len(weight), 2), torch.randn(2, 2, weight[0].numel())
    parts = {".hada_w1_a": a, ".hada_w1_b": b, ".hada_w2_a": c, ".hada_w2_b": d}
    return parts | {".alpha": torch.tensor(1.0)}, ((a @ b) * (c @ d) / 2).view_as(weight)


def lokr(weight):
    first, second = (
        torch.randn(2, 2),
        torch.randn(len(weight) // 2, weight.shape[1] // 2, *weight.shape[2:]),
    )
    change = torch.cat([torch.cat([one * second for one in row], 1) for row in first])
    return {".lokr_w1": first, ".lokr_w2": second, ".alpha": torch.tensor(1e10)}, change


def full(weight):
    return {".diff": (change := torch.randn_like(weight))}, change


def kohya(path):
    return "lora_unet_" + path.replace(".", "_")


def with_header(scale, **header):
    stated = {f"unet.{key}": value for key, value in header.items()}
    return [
        (LINEAR, f"unet.{LINEAR}", plain(".lora_A.weight", ".lora_B.weight", scale=scale))
    ], stated


FORMATS = {  # The layers, each with its stored name and its maker; and the header.
    "diffusers, with two ranks": (
        [
            (LINEAR, f"unet.{LINEAR}", PEFT),
            (CONVOLUTION, f"unet.{CONVOLUTION}", lambda w: PEFT(w, 5)),
        ],
        {},
    ),
    "alpha in the header": with_header(4, r=3, lora_alpha=12),
    "rsLoRA": with_header(6 / 3**0.5, lora_alpha=6, use_rslora=True),
    "a pattern of alphas": with_header(2, lora_alpha=1, alpha_pattern={"attn2.to_v": 6}),
    "attention processors": (
        [
            (
                LINEAR,
                LINEAR.replace("to_v", "processor.to_v"),
                plain("_lora.down.weight", "_lora.up.weight"),
            )
        ],
        {},
    ),
    "kohya": ([(LINEAR, kohya(LINEAR), KOHYA), (CONVOLUTION, kohya(CONVOLUTION), KOHYA)], {}),
    "kohya's text encoder": ([(TEXT, "lora_te_text_model_" + TEXT.replace(".", "_"), KOHYA)], {}),
    "the original names": ([(CONVOLUTION, "lora_unet_middle_block_0_in_layers_2", KOHYA)], {}),
    "Tucker": ([(CONVOLUTION, kohya(CONVOLUTION), tucker)], {}),
    "DoRA by output": ([(LINEAR, kohya(LINEAR), dora(0))], {}),
    "DoRA by input": ([(LINEAR, kohya(LINEAR), dora(1))], {}),
    "LoHa": ([(LINEAR, kohya(LINEAR), loha), (CONVOLUTION, kohya(CONVOLUTION), loha)], {}),
    "LoKr": ([(LINEAR, kohya(LINEAR), lokr), (CONVOLUTION, kohya(CONVOLUTION), lokr)], {}),
    "a whole difference": ([(LINEAR, kohya(LINEAR), full)], {}),
}


def assert_renders_as(file, merged):
    ours = backbone()
    bare, expected = render(ours), render(merged)
    with ours.lora(file, "it"):
        torch.testing.assert_close(render(ours), expected, atol=2e-4, rtol=0)
    assert (bare - expected).abs().max() > 5e-3
    assert render(ours).equal(bare)


@pytest.mark.parametrize("name", FORMATS)
def test_a_lora_renders_as_its_change_merged_by_hand(name, tmp_path):
    torch.manual_seed(0)
    merged, tensors, (layers, header) = backbone(), {}, FORMATS[name]
    for path, stored, make in layers:
        network = merged.pipe.text_encoder if path == TEXT else merged.unet
        weight = network.get_submodule(path).weight
        parts, change = make(weight.contiguous())
        tensors |= {stored + key: value.clone() for key, value in parts.items()}
        weight += change
    save_file(tensors, tmp_path / "a.safetensors", {"lora_adapter_metadata": json.dumps(header)})
    assert_renders_as(tmp_path / "a.safetensors", merged)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (LoraConfig, {"lora_alpha": 9}),
        (LoraConfig, {"lora_alpha": 4, "use_dora": True}),
        (LoHaConfig, {"alpha": 6, "use_effective_conv2d": True}),
        (LoKrConfig, {"alpha": 6, "use_effective_conv2d": True}),
    ],
)
def test_what_peft_saves_renders_as_peft_merges_it(kind, settings, tmp_path):
    torch.manual_seed(0)
    merged = backbone()
    model = get_peft_model(
        merged.unet.to(memory_format=torch.contiguous_format),
        kind(r=2, target_modules=[LINEAR, CONVOLUTION], **settings),
    )
    with torch.no_grad():
        for weight in filter(lambda one: one.requires_grad, model.parameters()):
            weight.normal_()
    model.save_pretrained(tmp_path)
    model.merge_and_unload()
    copy_lora(tmp_path / "adapter_model.safetensors", tmp_path / "copy.safetensors")
    assert_renders_as(tmp_path / "copy.safetensors", merged)


@pytest.mark.parametrize(
    ("more", "header", "words"),
    [
        ({"lora_unet_x.oft_blocks": [2]}, {}, "an OFT"),
        ({"lora_unet_double_blocks_0.lora_up.weight": [2]}, {}, "Flux"),
        ({f"unet.{LINEAR}.lora_B.bias": [2]}, {}, "biases"),
        ({f"unet.{LINEAR}.unheard_of": [2]}, {}, "unheard_of fits no layer"),
        ({f"unet.{LINEAR}.hada_t1": [2]}, {}, "has a hada_t1"),
        ({f"unet.{CONVOLUTION}.lora_A.weight": [2]}, {}, "lacks its up"),
        ({f"unet.{LINEAR}.lora_A.weight": [3, 999]}, {}, "another backbone"),
        ({}, {"unet.next_years_setting": 1}, "next_years_setting cannot be applied"),
        ({}, {"unet.init_lora_weights": "pissa"}, "begun by pissa"),
    ],
)
def test_a_lora_with_anything_that_would_go_unused_is_refused(more, header, words, tmp_path):
    models = backbone()
    tensors = {
        f"unet.{LINEAR}{key}": one
        for key, one in PEFT(models.unet.get_submodule(LINEAR).weight)[0].items()
    }
    tensors |= {key: torch.ones(shape) for key, shape in more.items()}
    save_file(tensors, tmp_path / "a.safetensors", {"lora_adapter_metadata": json.dumps(header)})
    with pytest.raises(UserError, match=words), models.lora(tmp_path / "a.safetensors", "it"):
        pass


@pytest.mark.parametrize("name", [SD15, SDXL])
def test_every_layers_original_name_is_the_one_that_diffusers_converts(name):
    with torch.device("meta"):
        unet = build_unet(ModelsConfig(backbone=name))
    index = index_layers({"unet": unet})
    dotted = r"(?<=\d)_|_(?=\d)|(?<=attn[12])_|(?<=ff)_"
    original = {
        re.sub(dotted, ".", key): layer.path
        for key, layer in index.items()
        if re.match(r"(input_blocks|middle_block|output_blocks|time_embed|label_emb|out)_\d", key)
    }
    assert set(original.values()) == {layer.path for layer in index.values()}
    checkpoint = {
        f"model.diffusion_model.{key}.{end}": path
        for key, path in original.items()
        for end in ("weight", "bias")
    }
    converted = convert_ldm_unet_checkpoint(checkpoint, unet.config)
    assert {path: converted[f"{path}.weight"] for path in original.values()} == {
        path: path for path in original.values()
    }
