import shutil

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from benchmarks.plain import load_ip_adapter, write_ip_adapter
from scadapter import SCAdapterPipeline
from scadapter.configs.errors import UserError
from scadapter.configs.loading import load_recipe
from scadapter.configs.training import NetworkConfig
from scadapter.data.storage.files import read_json
from scadapter.models.diffusion.backbone import load_backbone
from scadapter.models.scadapter.loading import starting_adapter
from tests.support.pictures import fill_folder, picture
from tests.support.runs import context_of, error_of, refused, run, weight_gap


def backbone_of(folder):
    return load_backbone(context_of(folder, "adapter").recipe.models)


def test_ip_adapters_weights_land_where_diffusers_puts_them(either_run, tmp_path):
    backbone = backbone_of(either_run)
    file = write_ip_adapter(tmp_path / "ip.safetensors", backbone.unet, 12, 0.3)
    network = NetworkConfig(hidden_size=16, content_blocks=("down", "mid"))
    adapter = starting_adapter(backbone.unet, 12, network, str(file))
    unet = load_ip_adapter(backbone.pipe, file).unet
    compared = set()
    for projections in (adapter.content, adapter.style):
        for layer in projections.layers:
            ours, theirs = (
                projections.get_submodule(layer),
                unet.attn_processors[f"{layer}.processor"],
            )
            assert torch.equal(ours.to_k.weight, theirs.to_k_ip[0].weight)
            assert torch.equal(ours.to_v.weight, theirs.to_v_ip[0].weight)
            compared.add(f"{layer}.processor")
    assert compared == {name for name in unet.attn_processors if "attn2" in name}
    embedding = 3 * torch.randn(5, 12)
    expected = unet.encoder_hid_proj.image_projection_layers[0](embedding)
    assert_close(adapter.style_tokenizer(embedding), expected)
    assert_close(adapter.content_tokenizer(embedding), expected)


def test_a_bigg_file_and_one_for_another_backbone_are_refused_by_name(smoke, smoke_xl, tmp_path):
    unet = backbone_of(smoke).unet
    big = write_ip_adapter(tmp_path / "ip-adapter_sdxl.safetensors", unet, 1280)
    with pytest.raises(UserError, match=r"ip-adapter_sdxl.safetensors is for ViT-bigG/14"):
        starting_adapter(unet, 1024, NetworkConfig(), str(big))
    other = write_ip_adapter(tmp_path / "xl.safetensors", backbone_of(smoke_xl).unet, 12, 0.3)
    with pytest.raises(UserError, match="for another backbone"):
        starting_adapter(unet, 12, NetworkConfig(), str(other))


def test_a_run_from_ip_adapters_weights_exports_an_adapter_that_loads(untrained, tmp_path):
    file = write_ip_adapter(tmp_path / "ip.safetensors", backbone_of(untrained).unet, 12, 0.3)
    run(
        untrained, f"adapter.init={file}", "adapter.steps=2", "--discard-stale", "--until", "export"
    )
    ours = load_file(untrained / "export/adapter.safetensors")
    first = "content.down_blocks.0.attentions.0.transformer_blocks.0.attn2.to_k.weight"
    assert 0 < (ours[first] - load_file(file)["ip_adapter.1.to_k_ip.weight"]).abs().max() < 1e-3
    assert SCAdapterPipeline.from_pretrained(untrained / "export")(picture(), picture()).images


def test_a_wrong_start_is_named_before_anything_is_made(tmp_path):
    (tmp_path / "ip-adapter.bin").touch()
    message = refused(tmp_path / "run", f"adapter.init={tmp_path / 'ip-adapter.bin'}")
    assert "Pickles are not loaded" in message
    assert not (tmp_path / "run/curate").exists()
    assert "Set adapter.init" in error_of("run", "finetune", "--out", tmp_path / "run")


def test_finetune_picks_by_its_exports_clip_unless_that_is_a_stand_in(smoke, tmp_path):
    export = shutil.copytree(smoke / "export", tmp_path / "export")
    given = [f"adapter.init={export}", "styles=demo", "curate.source=photos"]
    assert not load_recipe("finetune", given).curate.picks.zero_shot
    config = export / "config.json"
    config.write_text(config.read_text().replace("standin:tiny-clip", "laion/a-clip"))
    assert load_recipe("finetune", given).curate.picks.zero_shot


def test_finetune_goes_on_from_an_export_with_a_folder_for_each_style(smoke, tmp_path):
    for name in ("Ukiyo e", "Café"):
        folder = fill_folder(tmp_path / "styles" / name, 0)
        for number in (50, 51):  # None of the photos, of which some are held out.
            picture(number).save(folder / f"{number}.jpg")
    small = ["adapter.steps=2", "loras.steps=1", "triplets.sampling.steps=2", "curate.held_out=2"]
    small += ["triplets.keep.min_structure=-1", "triplets.keep.min_style=-9", "curate.min_side=32"]
    given = [f"adapter.init={smoke / 'export'}", f"styles={tmp_path / 'styles'}"]
    given += [f"curate.source={fill_folder(tmp_path / 'photos', 8)}"]
    run(tmp_path / "run", *given, *small, recipe="finetune")
    styles = read_json(tmp_path / "run/loras/manifest.json")["counts"]["styles"]
    assert styles == {name: {"origin": "trained", "examples": 2} for name in ("cafe", "ukiyo-e")}
    assert 0 < weight_gap(tmp_path / "run", smoke, "export/adapter.safetensors") < 1e-5
    card = (tmp_path / "run/export/README.md").read_text()
    assert "starting weights" in card
    assert str(tmp_path) not in card


def test_a_run_cannot_start_from_the_export_that_it_would_replace(copied):
    message = refused(copied, f"adapter.init={copied / 'export'}", "--discard-stale")
    assert "would replace it" in message
    assert (copied / "export/adapter.safetensors").exists()
