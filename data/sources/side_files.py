"""What each file of a folder is: a picture to train on, a caption, or something else."""

import posixpath
import re
from collections.abc import Collection, Iterable

from scadapter.data.imaging.images import is_image_name

IMAGE, CAPTION, TABLE = "taken as an image", "taken as a caption", "taken as a table of captions"
CAPTION_SUFFIXES = (".txt", ".caption", ".json")  # The first that has text counts.
_TABLES = re.compile(r"metadata\.(csv|jsonl|parquet|json)|meta_(cap|clean|lat)\w*\.json")
_MAPS = r"mask(label)?|cond(label|itioning)?|control|depth|canny|edge|seg|alpha|thumb(nail)?"
_SIDE_STEM = re.compile(rf"(.+)[._-]({_MAPS})", re.IGNORECASE)
_SIDE_FOLDER = re.compile(rf"({_MAPS})(s|_?(images|maps?))?", re.IGNORECASE)
# Any other name is a class, such as vases/ beside masks/, whose numbers mean nothing to each other.
_MAIN_FOLDER = re.compile(r"(jpeg)?(image|img|photo|original|target)s?|train|\d+_.+", re.IGNORECASE)
_ANY_FOLDER = re.compile(f"{_SIDE_FOLDER.pattern}|{_MAIN_FOLDER.pattern}", re.IGNORECASE)


def stem_of(name: str) -> str:
    return name.rpartition(".")[0]


def side_owner(stem: str) -> str | None:
    """The stem of the picture that a file with this `stem` would be a side file of."""
    return marked[1] if (marked := _SIDE_STEM.fullmatch(stem)) else None


def side_images(images: Collection[str]) -> dict[str, str]:
    """Masks, depth maps and the like, each with the picture that it belongs to.

    A name alone does not make one: `mask.jpg` may show a mask. Its picture must be there too.
    """

    def place(name: str, folders: re.Pattern[str]) -> str:
        """Its stem, without the `folders` that only say what kind of file it is."""
        *above, base = stem_of(name).split("/")
        return "/".join([*(part for part in above if not folders.fullmatch(part)), base])

    by_stem, owners = {stem_of(name): name for name in images}, {}
    apart = {name for name in images if place(name, _SIDE_FOLDER) != stem_of(name)}
    by_place = {place(name, _MAIN_FOLDER): name for name in images if name not in apart}
    for name in images:
        if (owner := side_owner(stem_of(name))) in by_stem:
            owners[name] = by_stem[owner]
        elif name in apart and (partner := by_place.get(place(name, _ANY_FOLDER))):
            owners[name] = partner
        elif "/@eaDir/" in f"/{name}":  # A Synology disk's thumbnails.
            owners[name] = name.partition("@eaDir/")[2].partition("/")[0]
    return owners


def classify(names: Iterable[str]) -> dict[str, str]:
    """Each file's role, or why it is left."""
    roles = dict.fromkeys(names, "left: neither an image nor a caption")
    images = list(filter(is_image_name, roles))
    owners = side_images(images)
    pictures = {name for name in images if name not in owners}
    captioned = pictures | set(map(stem_of, pictures))
    for name in roles:
        if name in pictures or name in owners:
            roles[name] = IMAGE if name in pictures else f"left: a side file of {owners[name]}"
        elif _TABLES.fullmatch(posixpath.basename(name).lower()):
            roles[name] = TABLE
        elif name.lower().endswith(CAPTION_SUFFIXES):
            roles[name] = CAPTION if stem_of(name) in captioned else "left: no image has its name"
    return roles
