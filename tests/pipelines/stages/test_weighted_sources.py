"""`curate.source` as a list."""

from collections import Counter

import pytest

from scadapter.configs.errors import UserError
from scadapter.configs.loading import load_recipe
from scadapter.data.storage.shards import HELD_OUT, TRAIN, source_of
from scadapter.pipelines.runner.staleness import stage_statuses
from scadapter.pipelines.stages.adapter import build_module
from tests.support.pictures import fill_folder, picture
from tests.support.runs import context_of, refused, run


def recipe_with(folder, weight):
    sources = f"[{folder}/large, {{source: {folder}/small, weight: {weight}}}]"
    (folder / "two.yaml").write_text(f"extends: smoke\ncurate: {{source: {sources}}}")
    return folder / "two.yaml"


def keys(run, group):
    shards = context_of(run, "curate").shards()
    return {meta["key"]: one.shard for one, meta in shards.scan(shards.catalogue(group))}


def test_sources_are_drawn_by_weight_and_the_first_keeps_its_split(tmp_path):
    fill_folder(tmp_path / "large", 20), fill_folder(tmp_path / "small", 5, (128, 96))
    for number in range(3):  # The same names, for other pictures. The last two are larger copies.
        picture(100 + number).save(tmp_path / f"small/{number}.jpg")
    out, alone = tmp_path / "run", tmp_path / "alone"
    run(out, "adapter.steps=1", recipe=recipe_with(tmp_path, 3))
    run(alone, "--only=curate", f"curate.source={tmp_path / 'large'}")
    assert keys(out, HELD_OUT) == keys(alone, HELD_OUT)
    source = {key: source_of(shard) for key, shard in keys(out, TRAIN).items()}
    assert Counter(source.values()) == {0: 17, 1: 3}
    module = build_module(context_of(out, "adapter", "adapter.steps=40"))
    drawn = [*module.load(step, range(4)).vanilla.keys for step in range(40)]
    assert Counter(map(source.get, drawn)) == {0: 40, 1: 120}
    assert str(tmp_path) not in (out / "export/README.md").read_text()
    reweighted = load_recipe(str(recipe_with(tmp_path, 9)), ["adapter.steps=1"])
    stale = [one.stage.name for one in stage_statuses(reweighted, out) if one.state != "finished"]
    assert stale == ["adapter", "export", "evaluate"]


def test_a_source_that_gives_nothing_is_named(tmp_path):
    fill_folder(tmp_path / "large", 20), fill_folder(tmp_path / "small", 2, (8, 8))
    assert "small gave no image" in refused(tmp_path / "run", recipe=recipe_with(tmp_path, 1))


def test_a_list_is_checked(tmp_path):
    assert list(load_recipe("smoke", ["curate.source=[/a,/b]"]).curate.weights) == ["/a", "/b"]
    with pytest.raises(UserError, match=r"^curate.source.1.weight: Input should be greater than 0"):
        load_recipe(str(recipe_with(tmp_path, 0)))
    with pytest.raises(UserError, match="each only once"):
        load_recipe("smoke", ["curate.source=[/a,/a]"])
    with pytest.raises(UserError, match=r"takes one curate\.source"):
        load_recipe("stydiff-smoke", ["curate.source=[/a,/b]"])
