"""`make bench-waits`: what people wait for, on `smoke`, whose models take next to no time."""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import requests
from PIL import Image

from benchmarks.data_scale import PHOTOS, measure
from scadapter import SCAdapterPipeline
from scadapter.data.imaging.images import find_images, load_image
from scadapter.pipelines.standins import PAINTER

COMMAND = (sys.executable, "-m", "scadapter")
QUIET = "wandb.mode=disabled"
PICTURES = [load_image(path).image for path in find_images(PHOTOS)]
SIZES = {"small": (600, 400), "large": (6000, 4000)}


def report(name: str, *arguments: object) -> None:
    print(f"| {name} | {measure(*COMMAND, *arguments)} |", flush=True)


def report_call(name: str, call: Callable[[], object]) -> None:
    began = time.perf_counter()
    call()
    print(f"| {name} | {time.perf_counter() - began:.2f} s |", flush=True)


def runs(run: Path) -> None:
    report("`--help`", "--help")
    report("`status`", "status", run)
    report("a finished `run`", "run", run, "--out", run)
    report("`run --from`", "run", run, "--from", run, "--out", run.with_name("branch"))
    report("`export`", "export", run, "--out", run.with_name("exported"))
    report("`doctor`", "doctor", run, "--out", run)


def folders(export: Path, scratch: Path) -> None:
    for count in (1, 100, 1000):
        contents = scratch / str(count)
        contents.mkdir()
        for number in range(count):
            PICTURES[number % len(PICTURES)].save(contents / f"{number}.jpg")
        stylize = ["stylize", "--adapter", export, "--content", contents]
        stylize += ["--style", contents / "0.jpg", "--out", scratch / f"out-{count}"]
        report(f"`stylize`, {count:,}", *stylize)
    report("the same, all finished", *stylize)


def start(export: Path, scratch: Path) -> None:
    """One picture, beyond what any diffusers script waits for. The median of 5."""
    imports = (sys.executable, "-c", "import torch; from diffusers import UNet2DConditionModel")
    photo, gaps = find_images(PHOTOS)[0], []
    stylize = (*COMMAND, "stylize", "--adapter", export, "--content", photo, "--style", photo)
    for number in range(5):
        ours = measure(*stylize, "--out", scratch / f"start-{number}.png")
        gaps.append(ours.seconds - measure(*imports).seconds)
    print(f"| `stylize`, beyond importing torch and the UNet | {statistics.median(gaps):.2f} s |")


def interfaces(export: Path, scratch: Path) -> None:
    """A masked content in a blend of two styles, all of one size, by each way of asking for it."""
    pipe = SCAdapterPipeline.from_pretrained(export)
    serve = [*COMMAND, "ui", f"--adapter={export}", "--port=0"]
    with subprocess.Popen(serve, stderr=subprocess.PIPE, text=True) as page:
        try:
            line = next(line for line in page.stderr or () if "page is at" in line)
            address, _, key = line.split()[-1].partition("#")
            for name, size in SIZES.items():
                fields = ("content", "style-1", "style-2", "mask")
                content, *styles, mask = paths = [scratch / f"{name}-{one}.jpg" for one in fields]
                images = (*PICTURES[:3], Image.radial_gradient("L"))
                for image, path in zip(images, paths, strict=True):
                    image.resize(size).save(path, quality=95)
                given = ["--content", content, "--mask", mask, *(f"--style={s}" for s in styles)]
                out = scratch / f"{name}.png"
                report(f"{name}: the command", "stylize", "--adapter", export, *given, "--out", out)
                report_call(f"{name}: Python", partial(pipe, content, styles, mask=mask))
                files = dict(zip(fields, map(Path.read_bytes, paths), strict=True))
                report_call(f"{name}: the page", partial(_post, address, key, files))
        finally:
            page.terminate()


def _post(address: str, key: str, files: dict[str, bytes]) -> None:
    headers = {"Authorization": key}
    requests.post(f"{address}stylize", files=files, headers=headers, timeout=600).raise_for_status()


def ready_made(scratch: Path) -> None:
    for count in (100, 1000):
        folder, rows = scratch / f"triplets-{count}", ["content,style,target"]
        folder.mkdir()
        for number, picture in enumerate(PICTURES):
            picture.save(folder / f"{number}.jpg")
        for number in range(count):
            content, style = number % 100, 100 + number // 100
            target = PICTURES[style].resize(PICTURES[content].size)
            Image.blend(PICTURES[content], target, 0.3).save(folder / f"target-{number}.jpg")
            rows.append(f"{content}.jpg,{style}.jpg,target-{number}.jpg")
        (folder / "list.csv").write_text("\n".join(rows))
        given = (f"triplets.source={folder / 'list.csv'}", QUIET, "--until=triplets")
        report(f"{count:,} ready-made triplets", "run", "smoke", "--out", f"{folder}-run", *given)


def main(scratch: Path) -> None:
    run, recipe = scratch / "run", scratch / "plus.yaml"
    recipe.write_text("extends: [smoke, plus]")
    teacher = f"models.teacher={PAINTER / 'teacher.safetensors'}"
    measure(*COMMAND, "run", recipe, "--out", run, teacher, QUIET)
    runs(run)
    for job in (start, interfaces, folders):
        job(run / "export", scratch)
    ready_made(scratch)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
