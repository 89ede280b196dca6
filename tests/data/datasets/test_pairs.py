"""Splits and pairs. In `stydiff-smoke` both sources are one folder, which is the hardest case."""

import functools
import itertools
import shutil
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from scadapter.data.datasets.pairs import ROLES, PairDataset
from scadapter.data.datasets.triplets import LatentShape
from scadapter.data.imaging.buckets import Buckets
from scadapter.data.storage.files import read_json
from scadapter.data.storage.shards import HELD_OUT, TRAIN, SampleId
from scadapter.pipelines.evaluation.split import HASHES, find_withheld
from scadapter.pipelines.runtime.run_files import read_counts
from tests.support import runs
from tests.support.pictures import fill_folder, picture

run, refused = (functools.partial(f, recipe="stydiff-smoke") for f in (runs.run, runs.refused))


def pairs_of(folder, *overrides):
    context = runs.context_of(folder, "pairs", *overrides)
    return PairDataset(folder, context.recipe, LatentShape(4, 4), find_withheld(context).images)


def files(pairs, role, sample_ids):
    return [pairs.readers[role].shards.read(sample_id).meta["sha256"] for sample_id in sample_ids]


def assert_disjoint(pairs):
    training = [pairs.training(position) for position in range(pairs.recipe.pairs.train)]
    splits = [set(), set(), set()]
    for role in ROLES:
        chosen = [[getattr(pair, role) for pair in some] for some in (training, pairs.validation)]
        for split, sample_ids in zip(splits, [*chosen, pairs.held_out(role, "test")], strict=True):
            assert sample_ids
            split.update(files(pairs, role, sample_ids))
    assert not any(one & other for one, other in itertools.combinations(splits, 2))


@given(st.integers(0, 99), st.integers(1, 60), st.integers(1, 3))
def test_an_epoch_has_the_same_pairs_in_any_order_and_no_held_out_image(
    stydiff, seed, count, window
):
    settings = [f"seed={seed}", f"pairs.train={count}", f"adapter.shuffle_window={window}"]
    pairs, other = pairs_of(stydiff, *settings), pairs_of(stydiff, *settings, "adapter.seed=100")
    assert_disjoint(pairs)
    first, second, reseeded = (
        Counter(source.training(start + number) for number in range(count))
        for source, start in ((pairs, 0), (pairs, count), (other, 0))
    )
    assert first == second == reseeded
    assert pairs.validation == other.validation


def test_recolouring_changes_training_styles_alone(stydiff):
    plain, varied = (pairs_of(stydiff, f"pairs.recolour={on}") for on in (False, True))
    for some, changes in ((list(map(plain.training, range(5))), True), (plain.validation, False)):
        before, after = (source.batch(some, range(5)) for source in (plain, varied))
        assert before.content.equal(after.content)
        assert before.style.equal(after.style) != changes


def test_every_training_image_is_used_and_the_seed_pairs_them(stydiff):
    drawn = [list(map(pairs_of(stydiff, f"seed={n}").training, range(30))) for n in (0, 1)]
    assert set(drawn[0]) != set(drawn[1])
    counts = read_counts(stydiff, "pairs")
    for role in ROLES:
        assert len({getattr(pair, role) for pair in drawn[0]}) == counts[f"{role}s"]["train"]


def test_a_file_that_both_sources_hold_under_other_names_is_in_one_split(tmp_path):
    contents, styles = fill_folder(tmp_path / "contents", 30), tmp_path / "styles"
    styles.mkdir()
    for path in contents.iterdir():
        shutil.copy(path, styles / f"other-{path.name}")
    sources = [f"curate.source={contents}", f"pairs.source={styles}"]
    run(tmp_path / "run", "--until=pairs", *sources)
    assert_disjoint(pairs_of(tmp_path / "run"))
    assert read_counts(tmp_path / "run", "pairs")["contents"]["train"] < 30 - 4


def test_both_sources_may_be_shards(stydiff, tmp_path):
    sources = [f"{stage}.source={stydiff}/{stage}/train-*.tar" for stage in ROLES.values()]
    run(tmp_path, "--until=pairs", *sources)
    assert_disjoint(pairs_of(tmp_path))


@pytest.mark.parametrize(
    ("setting", "kept"),
    [
        ("pairs.validation=2", ["pairs/index", "adapter", "evaluate"]),
        ("pairs.test_styles=3", ["pairs/index", "adapter"]),
        ("curate.limit=20", ["pairs/index"]),
    ],
)
def test_a_change_keeps_the_work_that_does_not_depend_on_it(stydiff, tmp_path, setting, kept):
    folder = shutil.copytree(stydiff, tmp_path / "run")
    before = [runs.modified_times(folder / name) for name in kept]
    run(folder, "--discard-stale", setting)
    assert [runs.modified_times(folder / name) for name in kept] == before
    assert read_json(folder / "evaluate/metrics.json")["test/ssim"]["n"] == (
        6 if "test" in setting else 4
    )
    assert_disjoint(pairs_of(folder))


def test_a_shard_that_is_made_again_may_have_lost_an_image(stydiff, tmp_path):
    folder = shutil.copytree(stydiff, tmp_path / "run")
    shards = runs.context_of(folder, "curate").shards()
    rows = range(1, len(shards.read_index("train-000000").samples))
    names = list(shards.catalogue(TRAIN))
    shards.write(names[0], [shards.read(SampleId(names[0], row)) for row in rows], {})
    shards.write_catalogue({TRAIN: names, HELD_OUT: [HELD_OUT]}, Buckets(32, 1))
    (folder / "curate" / HASHES).unlink()
    assert_disjoint(pairs_of(folder))


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("pairs.source=null", "pairs.source is missing"),
        ("pairs.source=nowhere", "pairs.source"),
        ("pairs.test_styles=6", "pairs.held_out must be above pairs.test_styles"),
        ("loras.rank=2", "loras.rank does not apply to method=stydiff"),
        ("stydiff.layers=99", "Lower stydiff.layers"),
        ("models.vdvae=null", "needs models.vdvae"),
    ],
)
def test_mistakes_are_named_before_any_work(setting, words, tmp_path):
    assert words in refused(tmp_path / "run", setting)
    assert not list(tmp_path.rglob("*.tar"))


def test_too_few_styles_are_named(tmp_path):
    (tmp_path / "styles").mkdir()
    picture().save(tmp_path / "styles/only.png")
    assert "pairs.held_out" in refused(tmp_path / "run", f"pairs.source={tmp_path / 'styles'}")
