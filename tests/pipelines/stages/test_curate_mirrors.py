"""`curate` on other people's shards."""

import io
import json
import tarfile

import webdataset

from tests.support.curating import ONLY, curate, samples, skipped
from tests.support.pictures import (
    encoded,
    picture,
)
from tests.support.runs import refused


def tar_of(numbers):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for number in numbers:
            credits = json.dumps({"id": number, "license": "CC0"}).encode()
            members = {"JPG": encoded(picture(number)), "json": credits, "txt": b"text %d" % number}
            for suffix, content in members.items():
                info = tarfile.TarInfo(f"a.v{number}.{suffix}")
                info.size = len(content)
                tar.addfile(info, io.BytesIO(content))
    return buffer.getvalue()


def test_a_mirror_is_streamed_deduplicated_and_its_cut_shard_listed(server, tmp_path):
    with tarfile.open(fileobj=io.BytesIO(tar_of(range(20, 25)))) as tar:
        header = tar.getmember("a.v23.txt").offset
    shards = [tar_of(range(10)), tar_of(range(9, 13)), tar_of(range(20, 25))[:header]]
    server.routes |= {f"/0{number}.tar": shard for number, shard in enumerate(shards)}
    source = f"{server.url}/{{00..03}}.tar"
    assert "2 of 4 source shards failed" in refused(tmp_path, *ONLY, f"curate.source={source}")
    assert "2 of 4 source shards are cut" in curate(tmp_path, source, "curate.max_failure_rate=0.5")
    arrived = samples(tmp_path)
    assert sorted(sample["id"] for sample in arrived) == [*range(13), 20, 21, 22]
    assert all(sample["caption"] == f"text {sample['id']}" for sample in arrived)
    assert skipped(tmp_path) == {
        "a.v9": "an exact duplicate",
        "02.tar": "the source shard is cut short",
        "03.tar": "the source shard is missing",
    }


def test_a_mirror_is_read_again_after_a_refusal_and_a_dropped_connection(server, tmp_path):
    tar = tar_of(range(12))

    def route(request):
        attempt = server.hits["/0.tar"]
        if attempt == 1 and request.command == "GET":
            return request.reply(503)
        return request.reply(
            200, tar[: len(tar) // 2] if attempt == 2 else tar, {"Content-Length": len(tar)}
        )

    server.routes["/0.tar"] = route
    curate(tmp_path, f"{server.url}/0.tar")
    assert sorted(sample["id"] for sample in samples(tmp_path)) == list(range(12))
    assert (server.hits["/0.tar"], skipped(tmp_path)) == (3, {})


def test_side_files_of_a_sample_are_not_samples(tmp_path):
    with webdataset.TarWriter(str(tmp_path / "a.tar"), encoder=False) as tar:
        for n in range(6):
            sides = {"depth.png": encoded(picture(99 - n), "PNG"), "z.npy": b"", "meta.json": b"{}"}
            tar.write({"__key__": str(n), "jpg": encoded(picture(n)), "txt": b"a", **sides})
    curate(tmp_path / "run", tmp_path / "a.tar")
    assert sorted(s["name"] for s in samples(tmp_path / "run")) == [f"a.tar/{n}" for n in range(6)]
    assert skipped(tmp_path / "run") == {}


def test_a_limit_takes_the_start_of_each_local_tar(tmp_path):
    (tmp_path / "in").mkdir()
    for number in range(2):
        (tmp_path / f"in/0000{number}.tar").write_bytes(
            tar_of(range(20 * number, 20 * number + 20))
        )
        (tmp_path / f"in/0000{number}.parquet").touch()  # As img2dataset leaves them.
    curate(tmp_path / "run", tmp_path / "in", "curate.limit=8")
    assert sorted(s["id"] for s in samples(tmp_path / "run")) == [0, 1, 2, 3, 20, 21, 22, 23]
