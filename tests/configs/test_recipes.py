import pickle
import typing
from pathlib import Path

import pytest

from scadapter import configs
from scadapter.configs.errors import UserError
from scadapter.configs.loading import dump_recipe, load_recipe
from scadapter.configs.triplets import Filter
from scadapter.data.imaging.filters import FILTERS

BUILT_IN = [path.stem for path in (Path(configs.__file__).parent / "recipes").glob("*.yaml")]
CLEAN = "extends: smoke\nseed: 7\nadapter:\n  steps: 100000\n  learning_rate: 0.0002\n"

PARTIAL = {"plus", "finetune", "pilot"}  # They only extend another recipe.


def load_text(folder, content):
    (folder / "mine.yaml").write_bytes(content)
    return load_recipe(str(folder / "mine.yaml"))


@pytest.mark.parametrize("name", sorted(set(BUILT_IN) - PARTIAL))
def test_a_resolved_recipe_is_a_recipe(name, tmp_path):
    recipe = load_recipe(name)
    assert load_text(tmp_path, dump_recipe(recipe).encode()) == recipe
    assert pickle.loads(pickle.dumps(recipe)) == recipe


@pytest.mark.parametrize(("name", "resolution"), [("sd15", 512), ("sdxl", 1024)])
def test_the_papers_recipes_carry_its_settings(name, resolution):
    recipe = load_recipe(name)
    adapter, picks = recipe.adapter, recipe.curate.picks
    assert (recipe.resolution, adapter.steps, adapter.learning_rate) == (resolution, 100_000, 1e-4)
    assert (adapter.consistency_weight, adapter.consistency_probability) == (0.1, 0.3)
    assert adapter.drop_text == adapter.drop_content == adapter.drop_style == 0.05
    scored_with = recipe.presets[recipe.evaluate.preset]
    assert (scored_with.steps, scored_with.guidance, scored_with.start) == (50, 10, "noise")
    assert (picks.photos, picks.paintings, len(recipe.style_names)) == (5000, 5000, 15)
    assert all(style.prompt and style.keywords for style in recipe.styles.values())
    assert (adapter.rendering_share, adapter.noise_shift) == (0, 1)


def test_the_schema_knows_every_filter():
    assert set(typing.get_args(Filter)) == set(FILTERS)


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("0.0002", "2e-4").replace("100000", "1e5").encode(),
        CLEAN.replace("100000", "100_000").replace("7", "'007'").encode(),
        f"---\n\n{CLEAN}trainer:\n  # devices: 2\n".encode(),
    ],
)
def test_a_recipe_as_people_save_it_reads_like_a_clean_one(saved, tmp_path):
    assert load_text(tmp_path, saved) == load_text(tmp_path, CLEAN.encode())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("  ", "\t"), "line 4 is not valid YAML"),
        (CLEAN + "seed: 8\n", "seed is set twice"),
        (CLEAN.replace("0.0002", "0,0002"), "adapter.learning_rate.*0,0002"),
        ("extends: mine.yaml\n", "extends itself"),
        ("seed: 1\n", "models is missing"),
        ("", "key: value"),
        ("extends: smoke\nseed: !!python/object/apply:os.getpid []\n", "not valid YAML"),
    ],
)
def test_a_bad_file_names_its_fault(content, message, tmp_path):
    with pytest.raises(UserError, match=message):
        load_text(tmp_path, content.encode())


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("adapter.step=3", "Unknown key adapter.step. Did you mean adapter.steps?"),
        ("adaptor.steps=3", "Did you mean adapter.steps?"),
        ("global_batch_size=3", "Did you mean adapter.global_batch_size?"),
        ("styles.warm.filtre=cold", "Did you mean styles.warm.filter?"),
        ("adapter.steps=many", "adapter.steps: Input should be a valid integer (got 'many')"),
        ("adapter.steps=0", "adapter.steps: Input should be greater than or equal to 1"),
        ("adapter.learning_rate=nan", "adapter.learning_rate"),
        ("adapter=3", "adapter: should be a section"),
        ("trainer.strategy=fsdp", "'auto', 'ddp' or 'deepspeed'"),
        ("adapter.steps", "key=value"),
        ("styles.warm.imitate=cold", "has both filter and imitate"),
        ("styles.original.filter=cold", "reserved"),
        ("models.canny=null", "needs models.canny"),
    ],
)
def test_a_bad_override_names_its_fault(override, message):
    with pytest.raises(UserError) as caught:
        load_recipe("smoke", [override])
    assert message in str(caught.value)


def test_an_unknown_recipe_suggests_the_nearest():
    with pytest.raises(UserError, match="Did you mean sd15"):
        load_recipe("sd1.5")


def test_overrides_change_only_what_they_name():
    changes = ["triplets.sampling.steps=9", "styles.anime=null", "extractor.ridge=[1e-2, 3]"]
    recipe = load_recipe("sd15", [*changes, "styles.dusk.prompt=no: {really}, #1"])
    assert (recipe.triplets.sampling.steps, recipe.triplets.sampling.guidance) == (9, 6)
    assert "anime" not in recipe.styles
    assert recipe.extractor.ridge == (0.01, 3)
    assert recipe.styles["dusk"].prompt == "no: {really}, #1"


def test_naming_a_style_file_replaces_the_styles():
    assert load_recipe("sd15", ["styles=demo"]).styles == load_recipe("demo").styles


def test_paths_become_absolute_and_hub_ids_stay(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my" / "clip").mkdir(parents=True)
    recipe = load_recipe("sd15", ["curate.source=2024", "models.clip=my/clip"])
    assert (recipe.curate.source, recipe.models.clip) == (f"{tmp_path}/2024", f"{tmp_path}/my/clip")
    assert recipe.models.canny == "lllyasviel/control_v11p_sd15_canny"


@pytest.mark.parametrize(
    "url",
    [
        "https://me:hunter2@127.0.0.1/a.tar",
        "https://127.0.0.1/a.tar?token=hunter2",
        "s3://me:hunter2/x@bucket/a.tar",
    ],
)
def test_a_secret_in_a_url_is_refused_and_not_repeated(url):
    with pytest.raises(UserError, match="password or a query") as caught:
        load_recipe("smoke", [f"curate.source={url}"])
    assert "hunter2" not in str(caught.value)
