import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from scadapter.configs.loading import load_recipe
from scadapter.data.datasets.captions import medium_by_caption, subject, word_pattern

WORDS = load_recipe("sd15").style_words
SHOWS = "The image shows "
# Written in the manner of PD12M's captions. Each is what follows its opening.
SYNTHETIC = {
    "an oil painting of a mill by a river. The painting is impressionist.": "a mill by a river",
    "a painting of two girls at a piano in the style of Renoir.": "two girls at a piano",
    "a painting of a garden, painted in 1899 by Claude Monet. It is bright.": "a garden",
    "a painting of a man holding an open book.": "a man holding an open book",
    "a painting by Vincent van Gogh of a field with cypresses.": "a field with cypresses",
    "a close up of a painting of a dog.": "a dog",
    "a vibrant, colorful painting of a harbor with boats.": "a harbor with boats",
    "Claude Monet's painting of haystacks in winter.": "haystacks",
    "a woman in a blue dress. The painting is done in oil on canvas.": "a woman in a blue dress",
}
NOT_PAINTINGS = [
    ("a black and white photo of two men.", "photo", "two men"),
    ("an old, faded black and white photograph of a station.", "photo", "a station"),
    ("a drawing of a woman on a chair, done in a realistic style.", "other", "a woman on a chair"),
    ("a photo of a herbarium specimen with a ruler.", "other", "a herbarium specimen with a ruler"),
    ("a piece of paper with writing on it.", "other", "a piece of paper with writing on it"),
    ("an old book with a drawing of a bird on it.", "other", "an old book"),
    ("St. Paul's in the rain.", None, "St. Paul's in the rain"),
    ("a man painting a fence.", None, "a man painting a fence"),
    ("a room with a painting on the wall, and a table.", None, "a room, and a table"),
    ("a woman painting outdoors by a river.", None, "a woman painting outdoors by a river"),
    ("a beautiful oil portrait of a lady.", None, "a lady"),
    ("a carriage drawn by horses.", None, "a carriage drawn by horses"),
    ("a field covered in snow with a barn.", None, "a field with a barn"),
    ("a snowy mountain at sunset, with a lake.", None, "a mountain, with a lake"),
    ("people walking along a beach on a sunny day.", None, "people walking along a beach"),
    ("an autumn landscape with a river.", None, "a landscape with a river"),
]


@pytest.mark.parametrize(
    ("caption", "kind", "prompt"),
    [
        *((SHOWS + caption, "painting", prompt) for caption, prompt in SYNTHETIC.items()),
        *((SHOWS + caption, *rest) for caption, *rest in NOT_PAINTINGS),
        ("A colorful watercolor painting depicting tulips", "painting", "tulips"),
        ("A pencil sketch of an old man", "other", "an old man"),
        ("Saint Jerome, oil on canvas, 1520", "painting", "Saint Jerome, 1520"),
        ("Portrait of a Man with a Coin", None, "Portrait of a Man with a Coin"),
        ("On the Road", None, "On the Road"),
        ("Благовещение", None, "Благовещение"),
        ("", None, ""),
    ],
)
def test_the_medium_is_recognised_and_no_style_is_left_in_the_prompt(caption, kind, prompt):
    assert (medium_by_caption(caption), subject(caption, WORDS)) == (kind, prompt)
    assert subject(prompt, WORDS) == prompt  # A rendering's caption has been through it before.


PARTS = [
    "a",
    "the",
    "of",
    "in",
    "with",
    "by",
    ",",
    "cow",
    "old",
    "Anna",
    "1875",
    "covered",
    "(",
    ".",
]


@given(
    st.lists(st.sampled_from([*PARTS, *PARTS, *WORDS, "photo", "style", "baroque"]), max_size=14)
)
def test_no_word_of_style_survives_in_any_order(words):
    prompt = subject(" ".join(words), WORDS)
    assert not re.search(word_pattern([*WORDS, "photo", "style", "baroque"]), prompt)
    assert prompt.isprintable()
