"""Downloads, from a loopback hub that has the file names of the real repositories."""

import hashlib
import json

import pytest
from huggingface_hub import constants

from scadapter.configs.errors import UserError
from scadapter.models.loading import hub

COMMIT = "c0ffee" + "0" * 34


def copies(folder, stem, pickled):
    names = [f"{stem}.safetensors", f"{stem}.fp16.safetensors", f"{pickled}.bin"]
    return [f"{folder}{name}" for name in ("config.json", *names)]


def tokenizer(folder):
    names = ("merges.txt", "special_tokens_map.json", "tokenizer_config.json", "vocab.json")
    return [f"{folder}/{name}" for name in names]


DIFFUSERS = "diffusion_pytorch_model"
SD15_NEEDED = [
    *("model_index.json", "scheduler/scheduler_config.json", *tokenizer("tokenizer")),
    *copies("text_encoder/", "model", "")[:2],
    *copies("unet/", DIFFUSERS, "")[:2],
    *copies("vae/", DIFFUSERS, "")[:2],
]
SD15_REST = [
    *("v1-5-pruned.safetensors", "v1-5-pruned.ckpt", f"unet/{DIFFUSERS}.non_ema.safetensors"),
    *copies("safety_checker/", "model", "pytorch_model"),
    *copies("text_encoder/", "model", "pytorch_model")[2:],
    *copies("unet/", DIFFUSERS, DIFFUSERS)[2:],
]
SDXL_NEEDED = [*SD15_NEEDED, *tokenizer("tokenizer_2"), *copies("text_encoder_2/", "model", "")[:2]]
SDXL_REST = ["sd_xl_base_1.0.safetensors", "unet/model.onnx", *copies("vae_1_0/", DIFFUSERS, "x")]
CLIP_NEEDED = ["open_clip_config.json", "open_clip_model.safetensors"]
CLIP_REST = ["config.json", "model.safetensors", "open_clip_pytorch_model.bin", "pytorch_model.bin"]
REPOSITORIES = {
    "sd15": (hub.PIPELINE, SD15_NEEDED, SD15_REST),
    "sdxl": (hub.PIPELINE, SDXL_NEEDED, SDXL_REST),
    "clip": (hub.OPEN_CLIP, CLIP_NEEDED, CLIP_REST),
    "canny": (hub.NETWORK, copies("", DIFFUSERS, "")[:2], copies("", DIFFUSERS, DIFFUSERS)[2:]),
    "tile": (hub.NETWORK, ["config.json", f"{DIFFUSERS}.bin"], ["images/original.png"]),
}


@pytest.fixture
def publish(server, tmp_path, monkeypatch):
    template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))

    def add(name, files):
        tags = {file: hashlib.sha1(file.encode()).hexdigest() for file in files}
        tree = [{"type": "file", "path": f, "size": 1, "oid": tag} for f, tag in tags.items()]
        info = json.dumps({"id": name, "sha": COMMIT}).encode()
        server.routes[f"/api/models/{name}/revision/main"] = info
        server.routes[f"/api/models/{name}/tree/{COMMIT}"] = json.dumps(tree).encode()
        for file, tag in tags.items():
            headers = {"ETag": tag, "X-Repo-Commit": COMMIT}
            path = f"/{name}/resolve/{COMMIT}/{file}"
            server.routes[path] = lambda request, h=headers: request.reply(200, b"x", h)

    return add


@pytest.mark.parametrize("name", REPOSITORIES)
def test_only_the_needed_files_are_downloaded_and_only_once(name, publish, server):
    layout, needed, rest = REPOSITORIES[name]
    publish("org/model", [*needed, *rest])
    hub.locate_configs("org/model")  # As `doctor` does. It must not pass for the whole model.
    folder = hub.locate("org/model", layout)
    found = {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}
    assert found | {"config.json"} == {*needed, "config.json"}
    server.hits.clear()
    assert hub.pinned("org/model", layout) == f"org/model@{COMMIT}"
    assert hub.locate(f"org/model@{COMMIT}", layout) == folder
    assert not server.hits


def test_an_interrupted_download_is_completed(publish):
    publish("org/model", SD15_NEEDED)
    vae = hub.locate("org/model", hub.PIPELINE) / f"vae/{DIFFUSERS}.safetensors"
    vae.unlink()
    hub.locate("org/model", hub.PIPELINE)
    assert vae.exists()


def test_a_lora_is_one_safetensors_file(publish):
    publish("org/one", ["style.safetensors", "style.pt"])
    publish("org/two", ["a.safetensors", "b.safetensors"])
    assert hub.locate_file("org/one").name == "style.safetensors"
    assert hub.locate_file("org/two/b.safetensors").name == "b.safetensors"
    with pytest.raises(UserError, match=r"a\.safetensors, b\.safetensors"):
        hub.locate_file("org/two")


def test_a_model_of_the_wrong_kind_or_name_is_named(publish):
    publish("org/model", CLIP_REST[:2])
    with pytest.raises(UserError, match="org/model is not an open_clip model"):
        hub.locate("org/model", hub.OPEN_CLIP)
    with pytest.raises(UserError, match="Cannot get org/absent"):
        hub.locate("org/absent", hub.PIPELINE)
