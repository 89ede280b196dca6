"""`make bench-data`: the data path at PD12M's scale, on synthetic input. Needs 15 GB of disk."""

import argparse
import functools
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from PIL import Image

from scadapter.configs.loading import load_recipe
from scadapter.data.datasets.renderings import Renderings
from scadapter.data.datasets.schedule import Schedule
from scadapter.data.imaging.buckets import Buckets
from scadapter.data.imaging.copies import find_matches, find_originals
from scadapter.data.sources.shard_plan import make_plans
from scadapter.data.storage.files import read_json, write_json
from scadapter.data.storage.shards import RENDERINGS, TRAIN, Record, SampleId, Shards

PHOTOS = Path(__file__).parents[1] / "pipelines/standins/demo/photos"
WORDS = (
    *("a", "the", "of", "with", "in", "and", "old", "building", "woman", "tree", "painting"),
    *("black", "white", "photo", "surrounded", "by", "sky", "background", "paper", "frame"),
    *("standing", "front", "wooden", "table", "grass", "mountains", "intricate", "design"),
)
rng = np.random.default_rng(0)


class Usage(NamedTuple):
    seconds: float
    megabytes: float

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s, {self.megabytes:.0f} MB"


def measure(*command: object) -> Usage:
    """Wall time and peak memory of a new process, its start included."""
    # A child's peak starts at its parent's, so a fresh, small process is the parent.
    parent = (
        "import resource, subprocess, sys\n"
        "subprocess.run(sys.argv[1:], check=True, stdout=sys.stderr)\n"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    began = time.perf_counter()
    arguments = [sys.executable, "-c", parent, *map(str, command)]
    result = subprocess.run(arguments, capture_output=True, text=True, check=False)
    if result.returncode:
        sys.exit(result.stderr)
    return Usage(time.perf_counter() - began, int(result.stdout) / 1024)


def curate(source: object, out: Path, *overrides: str) -> Usage:
    settings = [f"curate.source={source}", "curate.shard_size=1000", "wandb.mode=disabled"]
    command = ["-m", "scadapter", "run", "smoke", "--only", "curate", "--out", out]
    return measure(sys.executable, *command, *settings, *overrides)


def captions(count: int) -> pa.Array:
    """About 250 characters each, like PD12M's. One in ten names a document."""
    phrases = [" ".join(rng.choice(WORDS, 10)) for _ in range(4000)]
    phrases = pa.array([f"{p} document" if n % 40 == 0 else p for n, p in enumerate(phrases)])
    parts = (phrases.take(rng.integers(4000, size=count)) for _ in range(4))
    return pc.binary_join_element_wise("The image shows", *parts, " ")


def selection(folder: Path) -> None:
    for number in range(124):
        hashes = pa.array(np.frombuffer(rng.bytes(1_600_000).hex().encode(), "S32")).cast(
            pa.string()
        )
        table = {
            "id": hashes,
            "url": pc.binary_join_element_wise("http://127.0.0.1/images/", hashes, ".jpeg", ""),
            "caption": captions(100_000),
            **{side: rng.integers(256, 4000, 100_000) for side in ("width", "height")},
            "hash": hashes,
            **{n: [v] * 100_000 for n, v in {"mime_type": "image/jpeg", "license": "CC0"}.items()},
        }
        pq.write_table(pa.table(table), folder / f"pd12m.{number:03d}.parquet")
    for limit in ("1000000", "null"):
        usage = measure(sys.executable, __file__, "--plan", folder, limit)
        rows = pq.read_metadata(folder / f".{limit}/plan.parquet").num_rows
        print(f"selecting {rows:,} of 12,400,000 rows: {usage}")


def plan(folder: str, limit: str) -> None:
    overrides = [f"curate.source={folder}/*.parquet", f"curate.limit={limit}"]
    make_plans(Path(folder) / f".{limit}", load_recipe("sd15", overrides).curate, 0)


def resuming(folder: Path) -> None:
    """12,000 shards of 1,000, as links to one; and the paper's 150,000 renderings."""
    shards, recipe, texts = Shards(folder), load_recipe("sd15"), captions(1000).to_pylist()
    base = {"width": 512, "height": 512, "full_width": 900, "full_height": 900, "sha256": "0" * 64}
    metas = [base | {"key": f"{n:016x}", "caption": text} for n, text in enumerate(texts)]
    shards.write("one", (Record(meta, "safetensors", bytes(1000)) for meta in metas))
    index, styled = read_json(folder / "index/one.json"), []
    for style in recipe.style_names:
        for chunk in range(10):
            contents = [{"content": f"{chunk}{meta['key']}"} | meta for meta in metas]
            index["samples"] = [meta | {"style": style, "strength": 1} for meta in contents]
            styled.append(f"{RENDERINGS}-{style}-{chunk}")
            write_json(folder / f"index/{styled[-1]}.json", index, None)
    names = [f"{TRAIN}-{number:06d}" for number in range(12_000)]
    for name in names + styled:
        os.link(folder / "one.tar", folder / f"{name}.tar")
    for name in names:
        os.link(folder / "index/one.json", folder / f"index/{name}.json")
    shards.write_catalogue({TRAIN: names, RENDERINGS: styled}, Buckets(512, 1))
    usage, later = (measure(sys.executable, __file__, "--resume", folder, n) for n in (1, 10_000))
    print(f"opening {shards.count(TRAIN):,} samples and reading step 90,000: {usage}")
    print(f"  and on to step 100,000: {later}")


def resume(folder: str, steps: str) -> None:
    shards, settings = Shards(Path(folder)), load_recipe("sd15").adapter
    schedule = Schedule(shards, {}, Renderings(shards, RENDERINGS), Buckets(512, 1), settings, 0)
    for step in range(90_000, 90_000 + int(steps)):
        for sample in schedule.samples(step, range(8)).vanilla:  # One of 8 ranks.
            assert isinstance(sample, SampleId)
            shards.read(sample)


def copies(folder: Path) -> None:
    usage = measure(sys.executable, __file__, "--copies", folder / "found.txt")
    print(f"{(folder / 'found.txt').read_text()}; in all {usage}")


def find_copies(report: Path, count: int = 12_400_000, planted: int = 400_000) -> None:
    """Random hashes. The last are copies of the first, with each bit flipped at a rate of 2%."""
    hashes = rng.integers(2**64, size=(count, 4), dtype=np.uint64)
    flips = np.packbits(rng.integers(50, size=(planted, 256), dtype=np.uint8) == 0, 1)
    hashes[-planted:] = hashes[:planted] ^ flips.view(np.uint64)
    began = time.perf_counter()
    is_copy = find_originals(hashes) != np.arange(count)
    sorted_at, found, mistaken = time.perf_counter(), is_copy[-planted:], is_copy[:-planted]
    find_matches(hashes, hashes[:1000])
    report.write_text(
        f"{count:,} hashes: {found.sum():,} of {planted:,} copies and {mistaken.sum()} others "
        f"found in {sorted_at - began:.0f} s; checked against 1,000 test images in "
        f"{time.perf_counter() - sorted_at:.0f} s"
    )


def memory(folder: Path) -> None:
    source = folder / "images"
    source.mkdir()
    for first, last in ((0, 10_000), (10_000, 100_000)):
        for number in range(first, last):
            pixels = rng.integers(0, 256, (40, 40, 3), np.uint8)
            Image.fromarray(pixels).save(source / f"{number}.jpg")
        print(f"curating a folder of {last:,} small images: {curate(source, folder / str(last))}")


class _Files(SimpleHTTPRequestHandler):
    def log_message(self, *_: Any) -> None:
        pass


def resizing(folder: Path, peer: str | None, count: int = 2000) -> None:
    """12-megapixel JPEGs: the demo's photos enlarged, with grain for a camera's file size."""
    for number, photo in enumerate(sorted(PHOTOS.iterdir())[:20]):
        large = np.asarray(Image.open(photo).resize((4000, 3000)), np.int16)
        grainy = (large + rng.integers(-7, 8, (3000, 4000, 1), np.int16)).clip(0, 255)
        Image.fromarray(grainy.astype(np.uint8)).save(folder / f"{number}.jpg", quality=90)
    for number in range(20, count):  # A byte after the end makes each copy a file of its own.
        content = (folder / f"{number % 20}.jpg").read_bytes() + bytes([number // 20])
        (folder / f"{number}.jpg").write_bytes(content)
    os.sync()  # Or whoever goes first shares the cores with the writing of these files.
    server = ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(_Files, directory=str(folder)))
    server.socket.listen(256)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    urls = [f"http://127.0.0.1:{server.server_port}/{number}.jpg" for number in range(count)]
    table = folder / "urls.parquet"
    pq.write_table(pa.table({"url": urls, "caption": ["a"] * count}), table)
    ours = curate(table, folder / "ours", "resolution=512")
    size = (folder / "0.jpg").stat().st_size / 1e6
    print(f"fetching and resizing {count} JPEGs of about {size:.1f} MB to 512 px: {ours}")
    if peer:
        cores, out = len(os.sched_getaffinity(0)), folder / "peer"
        options = {"input_format": "parquet", "caption_col": "caption", "output_folder": out}
        options |= {"output_format": "webdataset", "image_size": 512, "resize_mode": "keep_ratio"}
        # Its fastest setting here: a process and a shard for each core.
        options |= {"processes_count": cores, "number_sample_per_shard": count // cores}
        options |= {"thread_count": 4}
        theirs = measure(peer, table, *(f"--{key}={value}" for key, value in options.items()))
        assert sum(json.loads(p.read_text())["successes"] for p in out.glob("*.json")) == count
        print(f"  img2dataset: {theirs}; {theirs.seconds / ours.seconds:.2f} times as long")
    server.shutdown()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("selection", "resuming", "copies", "memory", "resizing"))
    parser.add_argument("--img2dataset", help="its command, from an environment of its own")
    parser.add_argument("--plan", nargs=2, help=argparse.SUPPRESS)
    parser.add_argument("--resume", nargs=2, help=argparse.SUPPRESS)
    parser.add_argument("--copies", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.copies:
        return find_copies(arguments.copies)
    if arguments.plan:
        return plan(*arguments.plan)
    if arguments.resume:
        return resume(*arguments.resume)
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
    subprocess.run(
        [sys.executable, "-m", "scadapter", "prefetch", "smoke"], capture_output=True, check=True
    )
    benchmarks: dict[str, Any] = {"selection": selection, "resuming": resuming, "memory": memory}
    benchmarks["copies"] = copies
    benchmarks["resizing"] = functools.partial(resizing, peer=arguments.img2dataset)
    for name, benchmark in benchmarks.items():
        if arguments.only in (None, name):
            with tempfile.TemporaryDirectory() as folder:
                benchmark(Path(folder))
    return None


if __name__ == "__main__":
    main()
