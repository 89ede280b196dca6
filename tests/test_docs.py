"""The code in the README and the docs, with smoke runs in the place of the runs that they name."""

import annotationlib
import inspect
import re
import shlex
import shutil
from pathlib import Path

import pytest

import scadapter
from scadapter import SCAdapterPipeline
from scadapter.cli import parse
from scadapter.configs.loading import load_recipe
from scadapter.configs.locations import local_path
from tests.support.pictures import fill_folder, picture
from tests.support.runs import cli

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
NEW_METHOD = ROOT / "docs/new-method.md"
PUBLIC_CALLS = {name: getattr(scadapter, name) for name in ("Method", "Metric", "Renderer")} | {
    name: getattr(SCAdapterPipeline, name)
    for name, value in vars(SCAdapterPipeline).items()
    if inspect.isroutine(value) and (name == "__call__" or not name.startswith("_"))
}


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
    for name in ("demo", "sd15", "sd15-pilot"):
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


@pytest.mark.parametrize("name", sorted(PUBLIC_CALLS))
def test_a_public_call_documents_each_argument(name):
    call = PUBLIC_CALLS[name]
    names = inspect.signature(call, annotation_format=annotationlib.Format.STRING).parameters
    text = call.__doc__
    described = " ".join([*groups for groups in re.findall(r"^ +([\w, ]+):|`(\w+)`", text, re.M)])
    assert names.keys() - {"self"} <= set(re.findall(r"\w+", described))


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
