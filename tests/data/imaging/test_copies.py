import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageOps

from scadapter.data.imaging.copies import (
    MAYBE_SAME,
    SURELY_SAME,
    as_array,
    find_matches,
    find_originals,
    perceptual_hash,
)
from scadapter.data.imaging.images import decode_image, find_images, load_image
from scadapter.pipelines.standins import DEMO, STYDIFF
from tests.support.pictures import encoded, picture

IMAGES = [load_image(path).image for path in find_images(DEMO / "photos") + find_images(STYDIFF)]
HASHES = as_array(map(perceptual_hash, IMAGES))


def distances(first, second):
    return np.bitwise_count(first[:, None] ^ second).sum(-1)


@pytest.mark.parametrize(
    ("scale", "kind", "quality"),
    [(1, "JPEG", 30), (0.5, "JPEG", 75), (2, "JPEG", 90), (1, "GIF", 0)],
)
def test_a_copy_is_matched_with_its_original_and_with_no_other(scale, kind, quality):
    files = (encoded(ImageOps.scale(image, scale), kind, quality=quality) for image in IMAGES)
    copies = as_array(perceptual_hash(decode_image(file, 128).image) for file in files)
    numbers = list(range(len(IMAGES)))
    assert find_matches(copies, HASHES).tolist() == [[n, n] for n in numbers]
    assert find_originals(np.concatenate([HASHES, copies])).tolist() == numbers * 2


def test_objects_with_one_outline_on_one_ground_stay_distinct():
    disc, ground = Image.new("L", (128, 128)), Image.new("RGB", (128, 128), "white")
    ImageDraw.Draw(disc).ellipse((12, 12, 116, 116), 255)
    plates = [Image.composite(ImageOps.fit(image, disc.size), ground, disc) for image in IMAGES]
    assert find_originals(as_array(map(perceptual_hash, plates))).tolist() == list(
        range(len(plates))
    )


def test_the_hash_of_stored_shards_never_changes():
    stored = as_array(["cdd13db95dd84aaa80c0af2b1af2c501603a6a127ce0aeea6eb87ecd403984bb"])
    assert distances(stored, as_array([perceptual_hash(picture(0, (96, 64)))])) <= 2


def with_flips(hashes, count, rng):
    bits = np.unpackbits(hashes.view(np.uint8), 1)
    flips = rng.random(bits.shape).argsort(1) < count
    return np.packbits(bits ^ flips, 1).view(np.uint64)


@given(st.integers(0, 999), st.integers(0, 40), st.integers(MAYBE_SAME - 3, MAYBE_SAME + 3))
def test_matching_equals_the_comparison_of_all_pairs(seed, count, flips):
    rng = np.random.default_rng(seed)
    hashes = rng.integers(2**64, size=(50, 4), dtype=np.uint64)
    others = with_flips(hashes[:count], flips, rng)
    expected = np.argwhere(distances(hashes, others) <= MAYBE_SAME)
    assert find_matches(hashes, others).tolist() == expected.tolist()


def test_sorting_finds_the_copies_among_many_and_nothing_else():
    rng, count = np.random.default_rng(0), 200_000
    hashes = rng.integers(2**64, size=(count, 4), dtype=np.uint64)
    near, far = with_flips(hashes[:1000], 8, rng), with_flips(hashes[-99:], SURELY_SAME + 1, rng)
    blank = np.zeros((5000, 4), np.uint64)  # A placeholder that a server gave for many rows.
    originals = find_originals(np.concatenate([hashes, far, near, blank]))
    distinct = count + len(far)
    assert (originals[:distinct] == np.arange(distinct)).all()
    assert (originals[distinct : distinct + 1000] == np.arange(1000)).all()
    assert (originals[-5000:] == np.arange(len(originals))[-5000:]).sum() == 1
