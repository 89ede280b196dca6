"""What release 0.1.0 stored: the settings and the export of its `smoke`, and a picture it drew."""

import shutil
from pathlib import Path

from PIL import Image

from scadapter import SCAdapterPipeline
from scadapter.configs.loading import load_recipe
from scadapter.data.files import read_json
from scadapter.pipelines.running.graph import EVALUATE
from tests.support.pictures import distance, picture

STORED = Path(__file__).parent / "version-1"


def test_its_stage_records_still_fit_the_recipe():
    assert EVALUATE.settings(load_recipe("smoke")) == read_json(STORED / "settings.json")


def test_its_export_draws_the_same_picture_and_is_saved_as_the_current_version(smoke, tmp_path):
    pipe = SCAdapterPipeline.from_pretrained(shutil.copytree(STORED / "export", tmp_path / "old"))
    options = {"weights": [1, 2], "omega": 0.8, "seed": 3, "prompt": "a"}
    result = pipe(picture(1), [picture(2), picture(3)], **options).images[0]
    assert distance(result, Image.open(STORED / "result.png")) < 0.05
    pipe.save_pretrained(tmp_path / "new")
    assert read_json(tmp_path / "new/config.json")["version"] == 2
