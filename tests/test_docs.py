"""The code in the README and the docs, with smoke runs in the place of the runs that they name."""

import importlib
import re
import shlex
import shutil
from pathlib import Path

import pytest

from scadapter import SCAdapterPipeline
from scadapter.cli import parse
from scadapter.configs.loading import load_recipe
from scadapter.configs.locations import local_path
from scadapter.configs.methods import METHODS, Method
from scadapter.data.files import write_bytes
from tests.support.pictures import distance, fill_folder, picture
from tests.support.runs import cli, run
from tests.support.training import column

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
NEW_METHOD = ROOT / "docs/new-method.md"


def blocks(language):
    pattern = re.compile(rf"```{language}\n(.*?)```", re.DOTALL)
    return [
        pytest.param(text, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, text in enumerate(pattern.findall(page.read_text()))
        if page != NEW_METHOD
    ]


@pytest.fixture
def desk(smoke, stydiff, tmp_path, monkeypatch):
    """A working folder with every file that the pages mention."""
    monkeypatch.chdir(tmp_path)
    for name in ("demo", "sd15"):
        shutil.copytree(smoke, f"runs/{name}")
    shutil.copytree(stydiff, "runs/stydiff-demo")
    for number, name in enumerate(("photo.jpg", "painting.jpg", "dusk.jpg", "fog.jpg", "mask.png")):
        picture(number).save(name)
    for name in ("photos", "my-photos", "styles", "my-styles/ink"):
        fill_folder(tmp_path / name, 2)
    shutil.copytree(local_path("standin:tiny-sd15/backbone"), "my-fine-tune")
    shutil.copy(smoke / "loras/violet/pytorch_lora_weights.safetensors", "my-lora.safetensors")
    shutil.copy(ROOT / "configs/clusters/multi-node.yaml", "mine.yaml")
    Path("paper.yaml").write_text("extends: sd15")


@pytest.mark.parametrize("code", blocks("python"))
def test_python(code, desk):
    exec(code, {})
    assert Path("result.png").exists()


@pytest.mark.parametrize("script", blocks("bash"))
def test_commands(script, desk):
    """Those that take hours, serve for ever or need a cluster are read, with their recipes."""
    for words in filter(None, (shlex.split(line, comments=True) for line in script.splitlines())):
        if words[0] == "make":
            assert re.search(
                rf"^([\w -]+ )?{words[1]}[\w -]*:", (ROOT / "Makefile").read_text(), re.M
            )
        elif words[0] != "scadapter":
            assert words[0] in ("source", "pip")
        elif words[1] in ("stylize", "evaluate", "status"):
            if words[1] == "evaluate":
                cli(
                    "stylize",
                    "--adapter=runs/demo/export",
                    "--content=photos",
                    "--style=styles",
                    "--out=results",
                )
            code, output = cli(*words[1:])
            assert code == 0, output
        elif hasattr(arguments := parse(words[1:]), "recipe"):
            load_recipe(arguments.recipe, arguments.overrides)


@pytest.mark.parametrize("text", blocks("yaml"))
def test_recipes(text, tmp_path):
    (tmp_path / "recipe.yaml").write_text(text)
    assert load_recipe(str(tmp_path / "recipe.yaml")) != load_recipe("sd15")


def test_a_third_method_needs_only_the_files_on_its_page(tmp_path, monkeypatch):
    page = NEW_METHOD.read_text()
    for name, text in re.findall(r"```\w+\n# (\S+)\n(.*?)```", page, re.DOTALL):
        write_bytes(tmp_path / name, text.encode())
    for layer in ("models", "pipelines"):
        package = importlib.import_module(f"scadapter.{layer}.methods")
        monkeypatch.setattr(package, "__path__", [*package.__path__, f"{tmp_path}/{layer}/methods"])
    monkeypatch.setitem(
        METHODS, "tint", eval(re.search(r"Method\(.*\)", page)[0], {"Method": Method})
    )
    run(tmp_path / "run", recipe=tmp_path / "configs/recipes/tint.yaml")
    first, last = column(tmp_path / "run", "val_diffusion")
    assert last < first
    assert "# Tint" in (tmp_path / "run/export/README.md").read_text()
    pipe = SCAdapterPipeline.from_pretrained(tmp_path / "run/export")
    assert distance(*(pipe(picture(0), picture(seed)).images[0] for seed in (1, 2))) > 0.1


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    for file, _, anchor in (
        link.partition("#") for link in re.findall(r"\]\(((?!http)[^)]+)\)", page.read_text())
    ):
        target = page.parent / file if file else page
        assert target.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w-]", "", h.lower().replace(" ", "-")) for h in headings]
