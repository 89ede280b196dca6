from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from scadapter.data.datasets.order import ShuffledOrder, take_turns
from scadapter.data.imaging.buckets import Buckets
from scadapter.data.imaging.views import Views
from tests.support.pictures import picture

counts = st.lists(st.integers(0, 9), min_size=1, max_size=12).filter(any)


@given(counts, st.integers(0, 99), st.integers(1, 5), st.integers(0, 10**6))
def test_each_epoch_has_every_sample_once(counts, seed, window, epoch):
    stream = ShuffledOrder(counts, seed, window)
    seen = [stream[epoch * stream.size + offset] for offset in range(stream.size)]
    assert sorted(seen) == [(shard, row) for shard, n in enumerate(counts) for row in range(n)]


@given(counts, st.lists(st.integers(0, 200), max_size=20))
def test_a_position_does_not_depend_on_what_was_read_before(counts, positions):
    used = ShuffledOrder(counts, 1, 2)
    assert [used[p] for p in positions] == [ShuffledOrder(counts, 1, 2)[p] for p in positions]


def test_reads_stay_in_a_window_and_epochs_and_seeds_differ():
    def epoch(seed, number):
        stream = ShuffledOrder([50] * 20, seed, 4)
        return [stream[1000 * number + offset] for offset in range(1000)]

    order = epoch(0, 0)
    assert [len({shard for shard, _ in order[i : i + 200]}) for i in range(0, 1000, 200)] == [4] * 5
    assert len({shard for shard, _ in order[:20]}) == 4
    assert epoch(0, 1) != order != epoch(1, 0)


@given(st.lists(st.floats(0.001, 10) | st.sampled_from([0.1, 0.5, 1.0]), min_size=1, max_size=6))
def test_turns_follow_the_weights_and_none_is_skipped(weights):
    taken = Counter()
    for turn in range(150):
        taker, earlier = take_turns(weights, turn)
        assert earlier == taken[taker]
        taken[taker] += 1
    for taker, weight in enumerate(weights):
        assert abs(taken[taker] - 150 * weight / sum(weights)) <= len(weights)


@pytest.mark.parametrize("resolution", [32, 128, 512, 1024])
def test_buckets_fit_the_models(resolution):
    assert Buckets(resolution, 1).sizes == [(resolution, resolution)]
    for width, height in Buckets(resolution, 2).sizes:
        assert width % 8 == height % 8 == 0
        assert 0.75 * resolution**2 <= width * height <= resolution**2
        assert max(width, height) <= 2 * min(width, height)


def test_sdxls_usual_buckets_are_chosen():
    buckets = Buckets(1024, 2)
    assert (buckets.nearest(3000, 2000), buckets.nearest(1080, 1920)) == ((1216, 832), (768, 1344))


def meta(key, **more):
    return {"key": key, "width": 96, "height": 32, "full_width": 300, "full_height": 100, **more}


def test_the_frame_says_where_a_view_was_cut_and_colours_are_untouched():
    views, image = Views(Buckets(32, 1), seed=0), picture(size=(96, 32))
    assert views.take(image, meta("a"), 0).time_ids == (100, 300, 0, 32, 32, 32)
    draws = set()
    for number in range(1, 40):
        pixels, (*_, top, left, _, _) = views.take(image, meta("a"), number)
        sides = np.asarray(image), np.asarray(image)[:, ::-1]
        matches = [np.array_equal(pixels, side[:, left : left + 32]) for side in sides]
        assert top == 0
        assert any(matches)
        draws.add((matches[0], left > 32))
    assert len(draws) == 4  # The flip and the crop are drawn independently.


def test_renderings_of_one_content_get_the_same_view():
    views, image = Views(Buckets(32, 1), seed=0, zoom=1.5), picture(size=(96, 32))

    def time_ids(key, content):
        return [views.take(image, meta(key, content=content), n).time_ids for n in range(1, 5)]

    assert time_ids("a-warm", "a") == time_ids("a-cold", "a") != time_ids("b-warm", "b")
