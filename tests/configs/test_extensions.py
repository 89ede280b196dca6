"""Methods, renderers and metrics from another package: that of docs/new-method.md, and bad ones."""

import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file

from scadapter import SCAdapterPipeline
from scadapter.configs import registry
from scadapter.configs.loading import load_recipe
from scadapter.configs.registry import find_method, find_metric, find_renderer
from scadapter.configs.sources import CurateConfig
from scadapter.data.datasets.renderings import Renderings
from scadapter.data.imaging.pixels import to_tensor
from scadapter.data.storage.files import read_json, write_bytes
from scadapter.data.storage.shards import HELD_OUT
from scadapter.models.diffusion.adapters import ImageEncoder
from scadapter.models.metrics.scorers import ImageScorer
from scadapter.pipelines.evaluation.scoring import square
from tests.support.pictures import distance, picture
from tests.support.runs import cli, context_of, refused, run
from tests.support.training import column

PAGE = Path(__file__).parents[2] / "docs/new-method.md"


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    """The page's files, installed by pip into `site`."""
    folder = tmp_path_factory.mktemp("package")
    for name, text in re.findall(r"```\w+\n# (\S+)\n(.*?)```", PAGE.read_text(), re.DOTALL):
        write_bytes(folder / "source" / name, text.encode())
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--quiet"]
    pip = [sys.executable, "-m", "pip", "install", *offline, "--target", folder / "site"]
    subprocess.run([*pip, folder / "source"], check=True)
    return folder


@pytest.fixture
def install(monkeypatch):
    def forget():
        for cached in (registry.registered, registry._find):
            cached.cache_clear()

    def add(site):
        monkeypatch.syspath_prepend(site)
        forget()

    yield add
    forget()


def test_one_recipe_runs_an_outside_method_renderer_and_metric(
    package, install, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    for number, name in enumerate(("photos/a", "photos/b", "paintings/c", "paintings/d")):
        Path(name).parent.mkdir(exist_ok=True)
        picture(number).save(f"{name}.png")
    recipe, out = package / "source/lite.yaml", tmp_path / "run"
    assert "There is no method lite" in refused(out, recipe=recipe)
    install(package / "site")
    run(out, recipe=recipe)

    assert {key.split(".")[0] for key in load_file(out / "adapter/weights.safetensors")} == {
        "tokens",
        "style",
    }
    shards = context_of(out, "triplets").shards()
    renderings = Renderings(shards, HELD_OUT)
    original, poster = (
        np.array(shards.read(renderings.get(renderings.contents[0], style).sample_id).image())
        for style in ("original", "poster")
    )
    assert np.median(np.abs(poster - 255.0 * (original > 127))) < 5  # Two levels, through JPEG.
    assert "| poster | posterised |" in (out / "export/README.md").read_text()

    def std(path):
        return to_tensor(square(Path(path), 32)).std().item()

    gaps = [
        abs(
            std(out / f"evaluate/artistic/{content}_stylized_{style}.png")
            - std(f"paintings/{style}.png")
        )
        for content in "ab"
        for style in "cd"
    ]
    score = read_json(out / "evaluate/metrics.json")["artistic/contrast"]
    assert (score["value"], score["better"]) == (pytest.approx(np.mean(gaps), abs=1e-6), "lower")
    stale = refused(out, "styles.poster.options.levels=3", recipe=recipe)
    assert "triplets was made with other settings" in stale
    assert "styles.poster.options.level." in refused(
        out, "styles.poster.options.level=3", recipe=recipe
    )


def test_an_outside_method_on_pairs_learns_and_has_its_own_settings_and_cost(
    package, install, tmp_path
):
    install(package / "site")
    recipe = package / "source/tint.yaml"
    assert re.search(r"about [1-9][\d.]* [GT]FLOP", cli("doctor", recipe, "--out", tmp_path)[1])
    run(tmp_path, recipe=recipe)
    first, *_, last = column(tmp_path, "val_diffusion")
    assert last < first
    assert "# Tint" in (tmp_path / "export/README.md").read_text()
    pipe = SCAdapterPipeline.from_pretrained(tmp_path / "export")
    assert pipe.adapter.exits[0].kernel_size == (3, 3)
    assert distance(*(pipe(picture(0), picture(seed)).images[0] for seed in (1, 2))) > 0.1
    assert "adapter was made with other" in refused(tmp_path, "tint.kernel=1", recipe=recipe)
    assert "Did you mean tint.kernel?" in refused(tmp_path, "tint.kernal=1", recipe=recipe)
    assert "does not apply to method=scadapter" in refused(tmp_path, "tint.kernel=5")


def offer(site, group, name, code):
    """A package as pip leaves it, whose `RECORD` the `code` defines."""
    module = f"offered_{site.name}"
    (site / f"{module}.py").write_text(code)
    write_bytes(site / "offered-1.dist-info/METADATA", b"Name: offered\nVersion: 1\n")
    points = f"[scadapter.{group}]\n{name} = {module}:RECORD\n"
    (site / "offered-1.dist-info/entry_points.txt").write_text(points)
    return site


HALF_A_MODULE = """
from dataclasses import replace
from scadapter.pipelines.methods.stydiff import METHOD
from scadapter.pipelines.training.pair_module import PairModule
class Half(PairModule):
    def total(self, losses): ...
RECORD = replace(METHOD, module=Half)
"""


@pytest.mark.parametrize(
    ("name", "code", "message"),
    [
        ("mine", HALF_A_MODULE, "`module` lacks sample_losses, terms"),
        ("mine", "from scadapter import Method; RECORD = Method(title='', data='pairs')", "'cost'"),
        ("mine", "RECORD = 3", "is not a scadapter.Method"),
        ("mine", "import no_such_library", "No module named 'no_such_library'"),
        ("stydiff", "RECORD = 3", "registered twice"),
    ],
    ids=["hook", "field", "type", "import", "twice"],
)
def test_a_bad_record_stops_its_own_recipes_before_any_work(name, code, message, install, tmp_path):
    install(offer(tmp_path, "methods", name, code))
    assert message in refused(tmp_path / "run", f"method={name}", recipe="stydiff-smoke")
    assert not (tmp_path / "run").exists()
    assert load_recipe("smoke").method == "scadapter"


@pytest.mark.parametrize(
    ("record", "change", "message"),
    [
        (find_method("stydiff"), {"adapter": lambda config: None}, "3 arguments"),
        (find_method("stydiff"), {"encoder": ImageEncoder}, "lacks forward"),
        (find_method("stydiff"), {"data": "quads"}, "none of triplets, pairs"),
        (find_method("stydiff"), {"models": ("depth",)}, "'depth'"),
        (find_method("stydiff"), {"settings": CurateConfig}, "source"),
        (find_renderer("filter"), {"render": None}, "`render` cannot be called"),
        (find_metric("ssim"), {"scorers": ()}, "`scorers`"),
        (find_metric("ssim"), {"scorers": (ImageScorer,)}, "lacks result"),
        (find_metric("ssim"), {"better": "up"}, "higher, lower"),
    ],
)
def test_a_record_that_lacks_something_cannot_be_made(record, change, message):
    with pytest.raises(TypeError, match=message):
        replace(record, **change)


def test_a_renderer_that_gives_another_size_is_named(install, tmp_path):
    code = "import scadapter\nRECORD = scadapter.Renderer(title='', render=lambda r: r.pixels[0])"
    install(offer(tmp_path, "renderers", "grey", code))
    assert "The renderer grey must give" in refused(tmp_path / "run", "styles.mine.renderer=grey")


def test_reading_our_own_records_imports_no_torch():
    code = (
        "import sys; from scadapter.configs.loading import load_recipe\n"
        "for name in ('sd15', 'stydiff'): load_recipe(name)\n"
        "load_recipe('smoke', ['method=ip-adapter']); sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
