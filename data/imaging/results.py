"""How stylized files are named: `<content>_stylized_<style>.png`, as StyleID names them."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from scadapter.configs.errors import UserError
from scadapter.data.imaging.images import find_images
from scadapter.data.seeds import derive_seed

JOINT = "_stylized_"
_MAX_NAME = 255  # Bytes.
SHEET = "sheet.jpg"  # An overview, beside the results.


def labelled_images(path: Path, results: Path | None = None) -> dict[Path, str]:
    """A file, or a folder's images, each with its stem.

    Those that share a stem get their folders and suffix too. If the folder `results` lies inside
    this one, what has been written there does not count.
    """
    if path.is_file():
        return {path: path.stem}
    if not path.is_dir():
        raise UserError(f"There is no file or folder {path}.")
    images = find_images(path)
    if results and results.resolve().is_relative_to(path.resolve()):
        images = [image for image in images if JOINT not in image.name and not is_sheet(image)]
    if not images:
        raise UserError(f"{path} holds no images.")
    stems = Counter(image.stem for image in images)
    return {
        image: re.sub(r"[/.]", "_", str(image.relative_to(path)))
        if stems[image.stem] > 1
        else image.stem
        for image in images
    }


def result_name(content: str, style: str) -> str:
    """A name that no file system would take is cut, and kept apart from others by a digest."""
    if len(os.fsencode(name := f"{content}{JOINT}{style}.png")) <= _MAX_NAME:
        return name
    content, style = (os.fsencode(one)[:100].decode(errors="ignore") for one in (content, style))
    return f"{content}{JOINT}{style}-{derive_seed(name):x}.png"


def is_sheet(path: Path) -> bool:
    """Ours says so in its JPEG comment. A user's own picture may have the same name."""
    if path.name != SHEET or not path.is_file():
        return False
    with path.open("rb") as file:
        return b"scadapter" in file.read(256)


def refuse_duplicate_names(names: Iterable[object]) -> None:
    name, times = Counter(names).most_common(1)[0]
    if times > 1:
        raise UserError(f"Inputs that share a name would all be written to {name}. Rename one.")


class ResultGrid(NamedTuple):
    """Every content in every style."""

    contents: list[Path]
    styles: list[Path]
    results: list[list[Path]]  # By content, and then by style.

    @classmethod
    def planned(cls, content: Path, style: Path, stylized: Path, limit: int) -> ResultGrid:
        contents, styles = (labelled_images(path, stylized) for path in (content, style))
        if len(contents) * len(styles) > limit:
            raise UserError(
                f"{len(contents):,} contents in {len(styles):,} styles are over {limit:,} pairs."
            )
        names = [[result_name(c, s) for s in styles.values()] for c in contents.values()]
        refuse_duplicate_names(name for row in names for name in row)
        return cls(list(contents), list(styles), [[stylized / n for n in row] for row in names])

    def found(self) -> ResultGrid:
        """This grid with the result files that exist, in any format. Any other set is an error."""
        folder = self.results[0][0].parent
        if not folder.is_dir():
            raise UserError(f"There is no folder {folder}.")
        inputs = {path.resolve() for path in (*self.contents, *self.styles)}
        wanted = {_stem(path) for row in self.results for path in row}
        present: dict[str, Path] = {}
        extra = []
        for path in find_images(folder):
            if _stem(path) in wanted and _stem(path) not in present:
                present[_stem(path)] = path
            elif not is_sheet(path) and path.resolve() not in inputs:
                extra.append(str(path.relative_to(folder)))
        faults = [
            f"{len(names):,} {how}, such as {names[0]}"
            for names, how in ((sorted(wanted - present.keys()), "missing"), (extra, "extra"))
            if names
        ]
        if faults:
            raise UserError(
                f"{folder} must hold one <content>{JOINT}<style> image for each of the "
                f"{len(wanted):,} pairs. Files: {'; '.join(faults)}."
            )
        return self._replace(results=[[present[_stem(p)] for p in row] for row in self.results])


def _stem(path: Path) -> str:
    """macOS decomposes accents."""
    return unicodedata.normalize("NFC", path.stem)
