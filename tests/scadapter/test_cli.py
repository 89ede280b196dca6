import json
import re
import shutil
import subprocess
import sys

import pytest
from PIL import ExifTags, Image

from scadapter import SCAdapterPipeline
from scadapter.configs.locations import standins_folder
from tests.support.pictures import (
    HUGE_SIDE,
    distance,
    fill_folder,
    huge_png,
    leave_no_room_for_the_huge_png,
    picture,
)
from tests.support.runs import cli, error_of, modified_times


@pytest.fixture
def stylize(smoke, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fill_folder(tmp_path / "photos", 2)
    fill_folder(tmp_path / "styles", 3)
    return lambda line: ["stylize", "--adapter", smoke / "export", *line.split()]


def test_help_imports_nothing_heavy():
    script = "import sys, scadapter.cli; print(sorted({'torch', 'pydantic'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


def test_stylizing_imports_no_library_that_it_does_not_use(smoke):
    script = (
        "import sys; from PIL import Image; from scadapter import SCAdapterPipeline\n"
        "picture = Image.new('RGB', (64, 64))\n"
        "SCAdapterPipeline.from_pretrained(sys.argv[1])(picture, picture)\n"
        "print({'timm', 'wandb', 'lightning'} & set(sys.modules))\n"
        "print(sys.get_lazy_imports(), sys.get_lazy_imports_filter())\n"
        "import open_clip; print(open_clip.model.TimmModel.__name__)"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, smoke / "export"], text=True)
    assert printed.splitlines() == ["set()", "normal None", "TimmModel"]


def test_a_seed_gives_one_picture_alone_in_a_folder_renamed_or_from_python(
    stylize, smoke, tmp_path
):
    assert cli(*stylize("--content photos --style styles --out all --seed 4 --omega 0.7"))[0] == 0
    names = sorted(path.name for path in (tmp_path / "all").iterdir())
    assert names == [f"{c}_stylized_{s}.png" for c in range(2) for s in range(3)] + ["sheet.jpg"]
    shutil.copy("photos/1.jpg", "other.JPG")
    cli(*stylize("--content other.JPG --style styles/2.jpg --out one.png --seed 4 --omega 0.7"))
    alone = Image.open("one.png")
    assert distance(alone, Image.open("all/1_stylized_2.png")) == 0
    assert distance(alone, Image.open("all/1_stylized_1.png")) > 0
    assert json.loads(alone.info["scadapter"])["seed"] == 4
    pipe = SCAdapterPipeline.from_pretrained(smoke / "export")
    called = pipe(Image.open("other.JPG"), Image.open("styles/2.jpg"), omega=0.7, seed=4)
    assert distance(alone, called.images[0]) == 0


def test_inputs_with_one_stem_get_results_of_their_own(stylize, tmp_path):
    fill_folder(tmp_path / "photos/more", 1)
    cli(*stylize("--content photos --style styles/0.jpg --out out"))
    names = sorted(path.name.partition("_stylized")[0] for path in (tmp_path / "out").glob("*.png"))
    assert names == ["0_jpg", "1", "more_0_jpg"]


def test_a_rotated_photo_gives_the_result_of_the_upright_one(stylize):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    picture().save("photos/upright.png")
    picture().rotate(90, expand=True).save("photos/turned.png", exif=exif)
    cli(*stylize("--content photos --style styles/0.jpg:3 --style styles/1.jpg --out out"))
    results = (Image.open(f"out/{name}_stylized_0+1.png") for name in ("upright", "turned"))
    assert distance(*results) == 0


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--content nowhere --style styles --out out", "no file or folder nowhere"),
        ("--content empty --style styles --out out", "empty holds no images"),
        ("--content photos --style styles --out out.png", "--out must be a folder"),
        ("--content photos --style styles:much --out out", "'much' is not a weight"),
        ("--content photos --style broken.png --out out", "Cannot read broken.png: not an image"),
        ("--content photos/0.jpg --style styles/0.jpg --out photos/0.jpg", "would be overwritten"),
        ("--content alike --style styles/0.jpg --out out", "share a name"),
        ("--content photos --style styles --out out --omega 2", "from 0 to 1"),
        (
            "--content photos --style styles --out out --backbone standin:tiny-sdxl/backbone",
            "another",
        ),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(stylize, line, message, tmp_path):
    (tmp_path / "empty").mkdir()
    fill_folder(tmp_path / "alike", 1)
    for name in ("0.png", "0_png.jpg"):
        picture().save(tmp_path / "alike" / name)
    (tmp_path / "broken.png").write_text("no")
    assert message in error_of(*stylize(line))
    assert not list(tmp_path.glob("out*"))


def test_a_huge_image_is_refused_under_a_memory_cap_without_a_traceback(stylize, tmp_path):
    (tmp_path / "huge.png").write_bytes(huge_png(HUGE_SIDE))
    result = subprocess.run(
        [sys.executable, "-m", "scadapter", *stylize("--content huge.png --style styles --out o")],
        preexec_fn=leave_no_room_for_the_huge_png,
        capture_output=True,
        text=True,
        check=False,
    )
    message = "error: Cannot read huge.png: over the limit of 250 megapixels.\n"
    assert (result.returncode, result.stderr) == (1, message)


def test_prefetch_makes_every_model_available(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    code, output = cli("prefetch", "smoke")
    assert (code, output.count(str(standins_folder()))) == (0, 3)
    assert (standins_folder() / "tiny-clip/open_clip_model.safetensors").exists()
    assert "Cannot get laion/CLIP" in error_of("prefetch", "sd15")


def test_doctor_passes_a_sound_recipe_and_estimates_its_disk(smoke, tmp_path):
    code, output = cli("doctor", "smoke", "--out", tmp_path / "run")
    assert code == 0, output
    assert "a folder of 23 images" in output
    assert "GB needed" in output
    assert re.search(r"about [1-9][\d.]* [GT]FLOP", output)
    assert not list(tmp_path.iterdir())


def test_doctor_lists_every_fault_at_once(tmp_path):
    faults = ["curate.source=/no/such", "models.clip=nobody/nothing", "trainer.devices=3"]
    code, output = cli("doctor", "smoke", "--out", tmp_path, *faults)
    failed = [line.split()[1] for line in output.splitlines() if line.startswith("FAIL")]
    assert (code, failed) == (1, ["data", "models.clip", "batch"])
    code, output = cli("doctor", "smoke", "--out", tmp_path, "encode.views=1e12")
    assert "FAIL  disk" in output


def test_finished_files_are_skipped_unless_an_image_or_a_setting_changed(stylize, tmp_path):
    command = stylize("--content photos --style styles --out photos")
    assert "Wrote 6 pictures" in cli(*command)[1]
    before = modified_times(tmp_path / "photos")
    assert "Wrote 0 pictures. 6 had been made" in cli(*command)[1]
    assert modified_times(tmp_path / "photos") == before
    picture(9).save("styles/1.jpg")
    cut = tmp_path / "photos/0_stylized_0.png"
    cut.write_bytes(cut.read_bytes()[:-40])
    assert "Wrote 3 pictures" in cli(*command)[1]
    assert "Wrote 6 pictures" in cli(*command, "--style-strength=0.5")[1]
    assert Image.open("photos/sheet.jpg").size == (4 * 196 + 4, 3 * 196 + 4)
    assert str(tmp_path) not in Image.open(cut).info["scadapter"]


def test_a_users_own_sheet_is_an_input_and_is_kept(stylize, tmp_path):
    picture().save("photos/sheet.jpg")
    own = (tmp_path / "photos/sheet.jpg").read_bytes()
    assert (
        "Wrote 3 pictures" in cli(*stylize("--content photos --style styles/0.jpg --out photos"))[1]
    )
    assert (tmp_path / "photos/sheet.jpg").read_bytes() == own


def test_each_content_takes_the_mask_of_its_name_and_a_prompt_needs_no_content(stylize, tmp_path):
    (tmp_path / "masks").mkdir()
    Image.new("1", (32, 24)).save("masks/0.png")
    command = stylize("--content photos --style styles/0.jpg --mask masks --out out")
    assert "no mask for photos/1.jpg" in error_of(*command)
    Image.new("1", (32, 24), 1).save("masks/1.png")
    cli(*command)
    changes = [
        distance(Image.open(f"photos/{n}.jpg"), Image.open(f"out/{n}_stylized_0.png")) for n in "01"
    ]
    assert changes[0] == 0 < changes[1]
    cli(*stylize("--prompt cat --style styles --out alone"))
    assert Image.open("alone/prompt_stylized_2.png").size == (32, 32)
