"""Sources as other trainers and `datasets` write them."""

import csv
import io
import json
import random
import shutil
import tarfile
import time

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from scadapter.configs.sources import DownloadConfig
from scadapter.data.imaging.images import BadSampleError
from scadapter.data.sources.download import Downloader
from scadapter.data.sources.folder import list_folder
from scadapter.data.storage.shards import HELD_OUT, TRAIN, Shards
from tests.support.pictures import encoded, fill_folder, picture
from tests.support.runs import refused, run

CAPTIONS = [f"a field with {number} cows" for number in range(8)]
IMAGES = [encoded(picture(number)) for number in range(8)]


def curated(source, out):
    output, shards = run(out, "--only=curate", f"curate.source={source}"), Shards(out / "curate")
    return [meta for _, meta in shards.scan([HELD_OUT, *shards.catalogue(TRAIN)])], output


def side_files(suffix, write):
    def make(folder):
        for number, caption in enumerate(CAPTIONS):
            (fill_folder(folder, 0) / f"{number}.jpg").write_bytes(IMAGES[number])
            (folder / f"{number}{suffix}").write_text(write(caption))
        return folder

    return make


def kohyas_table(folder):
    table = {
        f"/their/disk/{number}": {"caption": one, "tags": "x"}
        for number, one in enumerate(CAPTIONS)
    }
    (fill_folder(folder, 8) / "meta_cap.json").write_text(json.dumps(table))
    return folder


def parquet_metadata(folder):
    names = [f"{number}.jpg" for number in range(8)]
    pq.write_table(
        pa.table({"file_name": names, "text": CAPTIONS}),
        fill_folder(folder, 8) / "metadata.parquet",
    )
    return folder


def zipped(folder):
    return shutil.make_archive(folder, "zip", kohyas_table(folder / "inner").parent)


def embedded():
    masks = [{"bytes": encoded(picture(99)), "path": None}] * 8
    images = [{"bytes": one, "path": None} for one in IMAGES]
    return pa.table(
        {"mask": masks, "image": images, "caption": [[one, "another"] for one in CAPTIONS]}
    )


def pushed(folder):
    pq.write_table(embedded(), fill_folder(folder / "data", 0) / "train-00000-of-00001.parquet")
    return folder


def img2datasets_parquet(folder):
    table = pa.table({"url": ["gone"] * 8, "jpg": IMAGES, "txt": CAPTIONS})
    pq.write_table(table, fill_folder(folder, 0) / "00000.parquet")
    return folder


def saved_to_disk(folder):
    with pa.ipc.new_stream(
        fill_folder(folder, 0) / "data-00000-of-00001.arrow", embedded().schema
    ) as file:
        file.write_table(embedded())
    return folder


def unsorted_tar(folder):
    members = [(f"set/{n}.jpg", one) for n, one in enumerate(IMAGES)] + [
        ("set/1_mask.png", encoded(picture(99)))
    ]
    members += [(f"set/{n}.txt", one.encode()) for n, one in enumerate(CAPTIONS)]
    random.Random(0).shuffle(members)
    with tarfile.open(path := fill_folder(folder, 0) / "a.tar", "w") as tar:
        for name, content in members:
            info = tarfile.TarInfo(name)
            info.size = len(content)
            tar.addfile(info, io.BytesIO(content))
    return path


@pytest.mark.parametrize(
    "make",
    [
        *(
            side_files(".caption", str),
            side_files(".json", lambda one: json.dumps({"Prompt": one})),
        ),
        *(
            kohyas_table,
            parquet_metadata,
            zipped,
            pushed,
            img2datasets_parquet,
            saved_to_disk,
            unsorted_tar,
        ),
        lambda folder: f"{unsorted_tar(folder).parent}/*.tar",
    ],
)
def test_each_image_arrives_with_its_own_caption_from_a_path_of_any_characters(make, tmp_path):
    metas, output = curated(make(tmp_path / "[a] {1,2} *::b"), tmp_path / "run")
    plain, _ = curated(side_files(".txt", str)(tmp_path / "plain"), tmp_path / "expected")
    assert {(m["sha256"], m["caption"]) for m in metas} == {
        (m["sha256"], m["caption"]) for m in plain
    }
    assert "8 images, of which 8 have a caption" in output


def test_a_remote_tar_that_is_unsorted_is_refused_and_a_remote_parquet_is_read(server, tmp_path):
    server.routes["/a.tar"] = unsorted_tar(tmp_path / "in").read_bytes()
    assert "tar --sort=name" in refused(
        tmp_path / "run", "--only=curate", f"curate.source={server.url}/a.tar"
    )
    server.routes["/a.parquet"] = next(pushed(tmp_path / "set").rglob("*.parquet")).read_bytes()
    assert (
        sorted(m["caption"] for m in curated(f"{server.url}/a.parquet", tmp_path / "run")[0])
        == CAPTIONS
    )


def test_every_file_is_accounted_for_and_no_side_file_is_a_picture(tmp_path):
    source = fill_folder(tmp_path / "in", 8)
    for number, name in enumerate(
        ("0-masklabel.png", "1.depth.png", "masks/2.png", "hint.png", "mask.png")
    ):
        (source / name).parent.mkdir(exist_ok=True)
        picture(50 + number).save(source / name)
    for name in ("0.txt", "0.caption", "1.npz", "notes.txt"):
        (source / name).write_text("a cat")
    (source / "metadata.jsonl").write_text(
        '{"file_name": "3.jpg", "text": "a dog", "conditioning_image": "hint.png"}'
    )
    metas, output = curated(source, tmp_path / "run")
    assert {meta["name"] for meta in metas} == {"mask.png", *(f"{n}.jpg" for n in range(8))}
    roles = dict(list(csv.reader((tmp_path / "run/curate/files.csv").read_text().splitlines()))[1:])
    assert {name: role for name, role in roles.items() if role != "taken as an image"} == {
        "0-masklabel.png": "left: a side file of 0.jpg",
        "1.depth.png": "left: a side file of 1.jpg",
        "masks/2.png": "left: a side file of 2.jpg",
        "hint.png": "left: a side file of 3.jpg",
        "0.txt": "taken as a caption",
        "0.caption": "left: its image has a caption already",
        "1.npz": "left: neither an image nor a caption",
        "notes.txt": "left: no image has its name",
        "metadata.jsonl": "taken as a table of captions",
    }
    assert "9 images, of which 2 have a caption.\nLeft 7 other files" in output


def test_no_part_of_a_url_that_may_be_a_secret_is_stored(server, tmp_path):
    endings, asked = (
        ["?hunter2", "?a=hunter2&w=64", "#hunter2", ";id=hunter2", "?hunter2==", "", "", ""],
        [],
    )
    rows = [("url", "caption", "source")]
    for number, ending in enumerate(endings):

        def route(request, content=IMAGES[number]):
            asked.append(request.path)
            request.reply(200, content)

        server.routes[f"/{number}{ending * ending.startswith(';')}"] = route
        rows.append(
            (f"{server.url}/{number}{ending}", "a", "https://me:hunter2@example.org/?k=hunter2")
        )
    with (tmp_path / "list.csv").open("w") as file:
        csv.writer(file).writerows(rows)
    metas, _ = curated(tmp_path / "list.csv", tmp_path / "run")
    assert (len(metas), sum("hunter2" in path for path in asked)) == (8, 4)
    assert "hunter2" not in str(pq.read_table(tmp_path / "run/curate/plan.parquet").to_pylist())
    assert not [
        path
        for path in (tmp_path / "run").rglob("*")
        if path.is_file() and b"hunter2" in path.read_bytes()
    ]


def test_headers_that_drip_meet_the_time_out(server):
    def drip(request):
        request.wfile.write(b"HTTP/1.1 200 OK\r\nX: ")
        began = time.monotonic()
        while not server.closing.wait(0.1) and time.monotonic() < began + 30:
            request.wfile.write(b"x")
        request.wfile.write(b"\r\nContent-Length: 1\r\n\r\nx")

    server.routes["/a"] = drip
    with pytest.raises(BadSampleError, match="timed out"):
        Downloader(DownloadConfig(retries=0, timeout=0.5)).get(f"{server.url}/a")


def test_equal_names_in_other_folders_and_other_tools_json_mislead_nothing(tmp_path):
    for name in ("masks", "vases"):
        fill_folder(tmp_path / name, 2)
    table = {
        "/theirs/masks/0.jpg": {"caption": "a mask"},
        "vases/0": {"caption": "a vase"},
        "1": {"caption": "?"},
    }
    (tmp_path / "meta_cap.json").write_text(json.dumps(table))
    (tmp_path / "masks/1.json").touch()
    (tmp_path / "vases/1.json").write_text('{"prompt": {"3": {"class_type": "KSampler"}}}')
    assert {row["name"]: row.get("caption") for row in list_folder(tmp_path)} == {
        "masks/0.jpg": "a mask",
        "masks/1.jpg": None,
        "vases/0.jpg": "a vase",
        "vases/1.jpg": None,
    }
