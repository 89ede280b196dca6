"""What a caption says of an image's medium, and the caption without any word of style.

A sentence is read as a row of phrases, each led by a preposition, a comma or an article. That is
no grammar, but it suits both synthetic captions ("The image shows an oil painting of ...") and
the titles of museums.
"""

import functools
import re
from collections.abc import Iterable
from typing import Literal

Medium = Literal["photo", "painting", "other"]

_PAINTINGS = (
    *("painting", "watercolor", "watercolour", "fresco", "gouache", "tempera"),
    *("oil on canvas", "oil on panel", "oil on wood", "oil on board"),
)
_DRAWINGS = (
    *("drawing", "sketch", "sketches", "illustration", "engraving", "etching", "lithograph"),
    *("woodcut", "woodblock print", "cartoon"),
)
_PHOTOS = ("photo", "photograph", "photography", "snapshot", "daguerreotype")
_DOCUMENTS = (
    *("document", "manuscript", "handwritten", "handwriting", "typewritten", "newspaper"),
    *("a page", "open book", "old book", "piece of paper", "sheet of paper", "sheet music", "map"),
    *("diagram", "coin", "specimen", "herbarium", "microscope", "fossil"),
)
_MEDIA = (
    *(*_PAINTINGS, *_DRAWINGS, *_PHOTOS),
    *("picture", "image", "print", "artwork", "work of art", "piece of art", "depiction"),
    *("oil portrait", "oil study", "painted portrait", "painted scene", "painted landscape"),
    *("style", "brushstroke", "brush stroke", "brushwork", "palette"),
)
_MANNERS = (
    *("black and white", "black-and-white", "monochrome", "monochromatic", "grayscale", "sepia"),
    *("greyscale", "oil paint", "acrylic", "charcoal", "pastel", "painterly", "abstract"),
    *("impressionist", "impressionistic", "impressionism", "expressionist", "expressionism"),
    *("cubist", "cubism", "fauvist", "surreal", "surrealist", "pointillist", "modernist"),
    *("realist", "realistic", "realism", "romanticism", "baroque", "rococo", "renaissance"),
    *("art nouveau", "art deco", "pop art", "modern art", "ukiyo-e", "anime", "manga", "stylized"),
    *("ink wash", "hand-painted", "hand-colored", "hand-drawn"),
    *("monet", "manet", "renoir", "van gogh", "cezanne", "cézanne", "degas", "gauguin", "picasso"),
    *("matisse", "kandinsky", "klimt", "rembrandt", "vermeer", "hokusai", "hiroshige"),
)

_PAINTERS = ("man", "men", "girl", "boy", "child", "artist", "person", "people")
_OPENING = re.compile(
    r"^(?:the|this) (?:image|picture|photo) (?:shows|depicts|is of|is|features) |^this is ", re.I
)
_SENTENCE_END = re.compile(r"(?<=[a-z\d]{3})[.!]\s|\.\s(?=(?:The|This|It|There|In)\b)")
_NAME = r"[A-ZÀ-ÞА-Я][\w.'’-]*(?: (?:(?:van|von|der?|d[aiu]|del|l[ae]|the) )*[A-ZÀ-ÞА-Я][\w.'’-]*)*"  # noqa: RUF001
_ARTIST = rf"(?:(?:the |an? )?(?:[\w-]+ ){{0,3}}(?:artist|painter)(?: {_NAME})?|{_NAME})"
_MADE = r"(?:painted|drawn|created|made|done|executed|signed|taken|inspired|influenced)"
_CREDIT = re.compile(
    rf",? (?:(?:which|that) (?:was|is) )?(?:{_MADE} (?:in|around|circa) \d{{4}}s?"
    rf"|(?:{_MADE} )?by {_ARTIST}|(?:attributed to|reminiscent of) {_ARTIST}"
    rf"|(?:{_MADE} )?[Ii]n (?:the|an?) (?:[\w-]+ ){{0,2}}(?:[Ss]tyle|[Mm]anner) of {_ARTIST}"
    rf"|(?:{_MADE} )?in (?:oil|ink|pencil)s?(?: and (?:ink|wash))?(?=[,.]|$| of| on))"
)
# A phrase that starts with one of these adds a circumstance, and the sentence stands without it.
_CIRCUMSTANCES = (
    *("in", "on", "at", "by", "during", "under", "over", "from", "against", "as", "behind"),
    *("through", "across", "beside", "above", "below", "into", "along"),
)
_OF = ("of", "depicting", "showing", "featuring", "titled", "entitled", "called")
_LINKS = frozenset((*_CIRCUMSTANCES, *_OF, "with", "and", "near", "that", "which", ",", ";", ":"))
_ARTICLES = frozenset(("a", "an", "the", "this", "some"))
# What is left of "on a sunny day" or "in sepia tones" says nothing.
_FILLERS = frozenset(
    (*_ARTICLES, *_LINKS, "day", "morning", "afternoon", "evening", "light", "scene", "manner")
) | {"tone", "tones", "color", "colors", "colour", "colours", "period", "era", "time", "season"}
# Verbs that are left hanging when the phrase after them goes, as in "a field covered in snow".
_LEADS_ON = _LINKS | {
    *("covered", "blanketed", "bathed", "lit", "surrounded", "set", "holding", "hanging", "is"),
    *("painted", "drawn", "done", "rendered", "executed", "created", "depicted", "made", "taken"),
}
_MEDIUM, _MANNER = "\x00", "\x01"  # Each stands for the words that it replaces.


def word_pattern(words: Iterable[str]) -> str:
    """Matches any of `words` whole, or its plural, in any case. Both `re` and RE2 read it."""
    escaped = (re.sub(r"([.^$*+?()\[\]{}|\\])", r"\\\1", word) for word in words)
    return rf"(?i)\b(?:{'|'.join(escaped)})s?\b"


def _nouns(words: Iterable[str]) -> re.Pattern[str]:
    """The longest first. In "a man painting a fence", the word is a verb."""
    longest = sorted(words, key=len, reverse=True)
    no_painter = "".join(rf"(?<!{one} (?=painting|drawing))" for one in _PAINTERS)
    no_object = r"(?!(?<=ing) (?:an?|the|his|her|room)\b)"
    return re.compile(no_painter + word_pattern(longest).removeprefix("(?i)") + no_object, re.I)


_ANY_MEDIUM = _nouns(_MEDIA)
_KINDS: tuple[tuple[Medium, re.Pattern[str]], ...] = (
    ("painting", _nouns(_PAINTINGS)),
    ("other", _nouns((*_DRAWINGS, *_DOCUMENTS))),
    ("photo", _nouns(_PHOTOS)),
)
# The commas in "a vibrant, colorful painting" end no phrase.
_ADJECTIVES = re.compile(
    rf"(?i)^an? (?:[\w-]+, )+(?=(?:(?!an? |the )[\w-]+ ){{0,4}}(?:{'|'.join(_MEDIA)})\b)"
)
_FRAME = _nouns((*_PHOTOS, "image", "picture", "piece", "sheet"))
_CALLED_A_PAINTING = re.compile(
    r"\. (?:The|This) painting (?:is|has|depicts)|[Oo]il on (?:canvas|panel)"
)


def medium_by_caption(caption: str) -> Medium | None:
    """What the caption says that the image itself is, or None if it does not say, as in a title.

    Only the subject of a sentence counts: "a room with a painting" is no painting.
    """
    sentence = re.sub(r"(?i)(black and white|pen and ink) ", "", _first_sentence(caption))
    head, *rest = map(" ".join, _phrases(sentence) or [[]])
    # "a photo of a painting" and "a sheet of paper" have their subject in two phrases.
    if rest and rest[0].startswith("of ") and _FRAME.search(head):
        head += f" {rest[0]}"
    for kind, pattern in _KINDS:
        if (found := pattern.search(sentence)) and found.start() < len(head):
            return kind
    return "painting" if _CALLED_A_PAINTING.search(caption) else None


def subject(caption: str, style_words: tuple[str, ...] = ()) -> str:
    """What the image shows: the caption's first sentence, without medium, manner or artist.

    `style_words` are further words to leave out. Later sentences mostly describe the manner.
    """
    sentence = _CREDIT.sub("", " " + _first_sentence(caption))
    marked = _manners(style_words).sub(f" {_MANNER} ", _ANY_MEDIUM.sub(f" {_MEDIUM} ", sentence))
    kept: list[str] = []
    is_cut = False  # Whether the phrases that follow depend on one that was left out.
    for number, phrase in enumerate(_phrases(marked)):
        is_cut = is_cut and phrase[0] != ","
        plain = _without_manner(phrase)
        if plain is None and kept and not is_cut:
            is_cut = phrase[0].lower() not in _CIRCUMSTANCES or _MEDIUM in phrase
            while kept and kept[-1].lower() in _LEADS_ON:
                kept.pop()
        elif plain and not is_cut:
            while number and plain and not kept and plain[0].lower() in _LINKS:
                plain = plain[1:]
            kept += plain
    return re.sub(r" ([,;:])", r"\1", " ".join(kept)).strip(" ,.;:")


def _without_manner(phrase: list[str]) -> list[str] | None:
    """None if the whole phrase is about style. From "a snowy hill", only the adjective goes."""
    if _MEDIUM not in phrase and _MANNER not in phrase:
        return phrase
    words = [word for word in phrase if word != _MANNER]
    if _MEDIUM in phrase or phrase[-1] == _MANNER or _FILLERS.issuperset(map(str.lower, words)):
        return None
    for number, word in enumerate(words[:-1]):
        if word.lower() in ("a", "an"):
            words[number] = word[0] + "n" * (words[number + 1][0].lower() in "aeiou")
    return words


def _first_sentence(caption: str) -> str:
    sentence = _SENTENCE_END.split(_OPENING.sub("", caption), maxsplit=1)[0].rstrip(".")
    sentence = re.sub(r"(?i)^an? (?:close[- ]?up|detail)(?: view)? of ", "", sentence)
    return _ADJECTIVES.sub(lambda found: found[0].replace(",", ""), sentence)


def _phrases(sentence: str) -> list[list[str]]:
    phrases: list[list[str]] = []
    for word in re.findall(r"[,;:](?!\d)|(?:[^\s,;:]|[,:](?=\d))+", sentence):
        starts = word.lower() in _LINKS or word.lower() in _ARTICLES
        if not phrases or (starts and phrases[-1][-1].lower() not in _LINKS):
            phrases.append([])
        phrases[-1].append(word)
    return phrases


@functools.cache
def _manners(style_words: tuple[str, ...]) -> re.Pattern[str]:
    words = word_pattern(sorted((*_MANNERS, *style_words), key=len, reverse=True))
    prefix, suffix = r"(?:\b(?:post|neo)-)?", r"(?:'s|[- ](?:covered|capped|like|toned|inspired))?"
    return re.compile(prefix + words.removeprefix("(?i)") + suffix, re.I)


def style_prompt(prompt: str, caption: str, style_words: tuple[str, ...]) -> str:
    """The style comes first, where a long caption cannot push it past the last token."""
    return ", ".join(filter(None, [prompt, subject(caption, style_words)]))
