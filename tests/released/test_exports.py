"""What earlier releases stored for each method: an export, its picture, and a stage record."""

from pathlib import Path

import pytest
from PIL import Image
from safetensors.torch import load_file
from torch.testing import assert_close

from scadapter import SCAdapterPipeline
from scadapter.configs.export import read_config
from scadapter.configs.loading import load_recipe
from scadapter.data.storage.files import read_json, write_json
from scadapter.pipelines.runner.staleness import stage_statuses
from scadapter.pipelines.standins import ensure_standins
from tests.support.pictures import distance, picture

RECIPES = {
    "0.1.0": ("smoke", []),
    "0.2.0/scadapter": ("smoke", []),
    "0.2.0/ip-adapter": ("smoke", ["method=ip-adapter"]),
    "0.2.0/stydiff": ("stydiff-smoke", []),
}
STORED = Path(__file__).parent


@pytest.mark.parametrize("name", RECIPES)
def test_an_export_opens_whole_draws_the_same_picture_and_is_saved_as_today(name, tmp_path):
    folder = STORED / name / "export"
    ensure_standins(read_json(folder / "config.json")["models"].values())
    pipe = SCAdapterPipeline.from_pretrained(folder)
    options = {"weights": [1, 2], "omega": 0.8, "seed": 3, "prompt": "a"}
    result = pipe(picture(1), [picture(2), picture(3)], **options).images[0]
    assert distance(result, Image.open(STORED / name / "result.png")) < 0.05
    pipe.save_pretrained(tmp_path)
    assert read_json(tmp_path / "config.json")["version"] == 3
    assert read_config(tmp_path) == read_config(folder)
    assert_close(
        *(load_file(f / "adapter.safetensors") for f in (tmp_path, folder)), atol=0, rtol=0
    )


def changes(name, run, *overrides):
    """How the stored record of `evaluate`, which depends on nearly all settings, differs."""
    record = read_json(STORED / name / "settings.json")
    record = record if "settings" in record else {"version": 1, "settings": record, "inputs": {}}
    write_json(run / "evaluate/settings.json", record)
    recipe, own = RECIPES[name]
    return set(stage_statuses(load_recipe(recipe, [*own, *overrides]), run, ())[-1].changes)


@pytest.mark.parametrize("name", RECIPES)
def test_a_record_fits_its_recipe_but_no_other_value_of_a_setting_that_it_lacks(name, tmp_path):
    assert changes(name, tmp_path) == set()
    assert changes(name, tmp_path, "adapter.seed=5") == {"adapter.seed"}
    assert changes(name, tmp_path, "sampling.keep_detail=true") == {"sampling.keep_detail"}


def test_a_new_preset_is_a_change_even_with_default_values(tmp_path):
    assert "presets.new.steps" in changes("0.1.0", tmp_path, "presets.new.steps=50")
