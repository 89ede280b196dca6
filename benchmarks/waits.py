"""`make bench-waits`: what people wait for, on `smoke`, whose models take next to no time."""

import sys
import tempfile
from pathlib import Path

from benchmarks.data_scale import PHOTOS, measure
from scadapter.data.imaging.images import find_images, load_image


def main(folder: Path) -> None:
    def report(name: str, *arguments: object) -> None:
        print(f"| {name} | {measure(sys.executable, '-m', 'scadapter', *arguments)} |", flush=True)

    run, photos = folder / "run", [load_image(path).image for path in find_images(PHOTOS)]
    recipe = ("smoke", "--out", run, "wandb.mode=disabled")
    measure(sys.executable, "-m", "scadapter", "run", *recipe)
    report("`--help`", "--help")
    report("`status`", "status", run)
    report("a finished `run`", "run", *recipe)
    report("`doctor`", "doctor", *recipe)
    for count in (1, 100, 1000):
        contents = folder / str(count)
        contents.mkdir()
        for number in range(count):
            photos[number % len(photos)].save(contents / f"{number}.jpg")
        stylize = ("stylize", "--adapter", run / "export", "--content", contents)
        stylize += ("--style", contents / "0.jpg", "--out", folder / f"out-{count}")  # type: ignore[assignment]
        report(f"`stylize`, {count:,}", *stylize)
    report("the same, all finished", *stylize)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
