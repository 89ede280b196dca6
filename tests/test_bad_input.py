"""What we parse ourselves ends in a result or a short error, whatever it is given."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from scadapter.configs.cluster import ClusterConfig
from scadapter.configs.documents import validate
from scadapter.configs.errors import UserError
from scadapter.configs.loading import load_recipe
from scadapter.pipelines.reporting.templates import code
from tests.support.fuzz import PARSERS
from tests.support.pictures import picture
from tests.support.runs import cli, error_of, refused

BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))


@pytest.mark.parametrize("parser", PARSERS)
def test_fuzzing(parser, tmp_path):
    command = [sys.executable, "-m", "tests.support.fuzz", parser, tmp_path, "400"]
    output = subprocess.check_output(command, text=True, cwd=Path(__file__).parents[1])
    assert min(map(int, output.split())) > 5  # Some inputs are taken, and some refused.


@pytest.mark.parametrize("text", ["a: " + "[" * 2000 + "]" * 2000, BOMB, "a: &a [*a]"])
def test_yaml_that_nests_or_multiplies_is_refused(text, tmp_path):
    (tmp_path / "a.yaml").write_text(text)
    assert "nests over 20 deep" in error_of("run", tmp_path / "a.yaml")


@pytest.mark.parametrize(
    "text",
    ["curate.picks={photos: 12}", "+curate.picks={photos:12}", 'curate={"picks": {"photos": 12}}'],
)
def test_an_override_may_be_a_mapping(text):
    assert load_recipe("smoke", [text]) == load_recipe("smoke", ["curate.picks.photos=12"])


def test_an_override_that_names_a_path_is_that_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("[2020, 2021]", "{a: b}", "~drafts"):
        (tmp_path / name).mkdir()
        assert load_recipe("smoke", [f"curate.source={name}"]).curate.source == str(tmp_path / name)


@pytest.mark.parametrize("document", [[1], {"version": 1}, {"name": "theirs"}])
def test_another_tools_run_json_is_left_alone(document, tmp_path):
    (tmp_path / "run.json").write_text(json.dumps(document))
    assert "was not written by scadapter" in refused(tmp_path)


@pytest.mark.parametrize(
    "settings",
    [
        {"sbatch": {"export": "ALL,HF_TOKEN=hunter2"}},
        {"setup": ["hf auth login --token hunter2"]},
        {"setup": ["wandb login hunter2hunter2hunter2hunter2"]},
        {"env": {"HTTPS_PROXY": "http://me:hunter2@proxy:80"}},
        {"launcher": "apptainer exec --env WANDB_API_KEY=hunter2 a.sif"},
    ],
)
def test_no_secret_reaches_a_job_script(settings):
    with pytest.raises(UserError, match="secret") as caught:
        validate(ClusterConfig, settings)
    assert "hunter2" not in str(caught.value)
    assert validate(ClusterConfig, {"setup": ['hf auth login --token "$(cat key)"']}).setup


def test_a_name_stays_code_in_markdown():
    assert code("a` <img> |\nb") == "``` a` <img> \\| b ```"


def test_long_names_steps_and_prompts(smoke, tmp_path):
    files = [tmp_path / f"{'long name ' * 6}{number}.png" for number in range(12)]
    for file in files:
        picture().save(file)
    stylize = [
        "stylize",
        "--adapter",
        smoke / "export",
        "--out",
        tmp_path / "out",
        *(f"--style={one}" for one in files),
    ]
    assert "nothing to draw" in error_of(*stylize)
    assert "takes up to 999" in error_of(*stylize, "--prompt=a", "--steps=1001")
    exit_code, output = cli(*stylize, "--prompt", "a " * 80 + "red sails")
    assert (exit_code, "red sails" in output.partition("is cut:")[2]) == (0, True)
    (result,) = (tmp_path / "out").iterdir()
    assert Image.open(result).size == (32, 32)


def test_a_mapping_keeps_its_quoted_text_and_its_paths():
    style = load_recipe("smoke", ['styles.x={prompt:"oil, red:1.2",lora:/a.safetensors}']).styles[
        "x"
    ]
    assert (style.prompt, style.lora) == ("oil, red:1.2", "/a.safetensors")
