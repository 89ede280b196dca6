"""What captions say about an image's medium, and prompts that do not say it."""

import re
from collections.abc import Iterable
from typing import Literal

Kind = Literal["photo", "painting", "other"]

_PAINTINGS = ("painting", "watercolor", "watercolour", "oil on canvas", "fresco", "gouache")
_DRAWINGS = (
    *("drawing", "sketch", "illustration", "engraving", "etching", "lithograph", "woodcut"),
    *("woodblock print", "cartoon"),
)
_DOCUMENTS = (
    *("document", "manuscript", "handwritten", "handwriting", "typewritten", "newspaper"),
    *("page of", "open book", "old book", "piece of paper", "sheet of paper", "sheet music"),
    *("map of", "diagram", "coin", "specimen", "herbarium", "ruler", "microscope", "fossil"),
)
_MEDIA = (*_PAINTINGS, *_DRAWINGS, "photo", "photograph", "picture", "image", "print", "artwork")
_MANNERS = (
    *("black and white", "black-and-white", "oil", "pencil", "ink", "charcoal", "pastel"),
    *("acrylic", "sepia", "abstract", "impressionist", "cubist", "realistic", "vintage", "old"),
    *("colou?r(?:ed|ful)?", "watercolou?r", "digital", "detailed", "framed"),
)
_OPENING = re.compile(r"^(?:the|this) (?:image|picture|photo) (?:shows|depicts|is|features) ", re.I)
_MEDIUM = re.compile(
    rf"\b(?:(?:an?|the|this) )?(?:(?:{'|'.join(_MANNERS)}),? )*(?:{'|'.join(_MEDIA)})s?\b"
    r"(?: (?:of|depicting|showing|featuring)\b)?",
    re.I,
)


def word_pattern(words: Iterable[str]) -> str:
    """Matches any of `words` whole, or its plural, in any case. Both `re` and RE2 read it."""
    escaped = (re.sub(r"([.^$*+?()\[\]{}|\\])", r"\\\1", word) for word in words)
    return rf"(?i)\b(?:{'|'.join(escaped)})s?\b"


_PAINTED = re.compile(word_pattern(_PAINTINGS))
_NEITHER = re.compile(word_pattern((*_DOCUMENTS, *_DRAWINGS)))


def kind_by_caption(caption: str) -> Kind:
    """A photo's caption seldom says that it is one, so that is the answer when nothing is named."""
    if _NEITHER.search(caption):
        return "other"
    return "painting" if _PAINTED.search(caption) else "photo"


def subject(caption: str) -> str:
    """The caption's first sentence, without the medium. Later ones mostly describe the manner."""
    sentence = re.split(r"(?<=[a-z]{3})\.\s", _OPENING.sub("", caption), maxsplit=1)[0]
    return " ".join(_MEDIUM.sub("", sentence).split()).strip(" ,.")
