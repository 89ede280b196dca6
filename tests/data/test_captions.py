import pytest

from scadapter.data.captions import kind_by_caption, subject


@pytest.mark.parametrize(
    ("caption", "kind", "prompt"),
    [
        (
            "The image shows an oil painting of a mill by a river. The painting is impressionist.",
            "painting",
            "a mill by a river",
        ),
        ("The image shows a black and white photo of two men.", "photo", "two men"),
        ("The image shows St. Paul's in the rain.", "photo", "St. Paul's in the rain"),
        ("A colorful watercolor painting depicting tulips", "painting", "tulips"),
        ("A pencil sketch of an old man", "other", "an old man"),
        ("A herbarium specimen of a fern", "other", "A herbarium specimen of a fern"),
        ("", "photo", ""),
    ],
)
def test_the_medium_is_recognised_and_kept_out_of_prompts(caption, kind, prompt):
    assert (kind_by_caption(caption), subject(caption)) == (kind, prompt)
