import csv
import hashlib
import io
import json
import os
import shutil
import signal
import subprocess
import tarfile
import threading
import time

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import webdataset

from scadapter.data.imaging.images import decode_image
from scadapter.data.storage.files import read_json
from scadapter.pipelines.runtime.embedding import Embedder
from scadapter.pipelines.runtime.run_files import read_counts
from tests.support.pictures import (
    HUGE_SIDE,
    distance,
    encoded,
    fill_folder,
    huge_png,
    leave_no_room_for_the_huge_png,
    picture,
)
from tests.support.runs import command, modified_times, refused, run, start, wait_for

ONLY = ("--only", "curate")


def curate(folder, source, *overrides):
    return run(folder, *ONLY, f"curate.source={source}", *overrides)


def samples(folder, pattern="[!.]*.tar"):
    """Read by webdataset itself."""
    tars = sorted(map(str, (folder / "curate").glob(pattern)))
    read = webdataset.WebDataset(tars, shardshuffle=False)
    return [json.loads(sample["json"]) | {"jpg": sample["jpg"]} for sample in read]


def skipped(folder):
    rows = csv.DictReader((folder / "curate/skipped.csv").read_text().splitlines())
    return {row["name"].rpartition("/")[2]: row["reason"] for row in rows}


def pd12m_row(server, name, content, route=None, **changes):
    server.routes[f"/{name}"] = route or content
    return {
        "id": name,
        "url": f"{server.url}/{name}",
        "caption": f"The image shows {name}.",
        "width": 64,
        "height": 48,
        "mime_type": "image/jpeg",
        "hash": hashlib.md5(content).hexdigest(),
        "license": "CC0",
        "source": "A museum",
    } | changes


def publish(server, rows):
    for number, half in enumerate((rows[::2], rows[1::2])):
        buffer = io.BytesIO()
        pq.write_table(pa.Table.from_pylist(half), buffer)
        server.routes[f"/pd12m.00{number}.parquet"] = buffer.getvalue()
    return f"{server.url}/pd12m.{{000..001}}.parquet"


def test_every_good_row_arrives_once_and_every_bad_one_is_listed(server, tmp_path):
    images = (encoded(picture(seed)) for seed in range(100))

    def failing_once(name, status):
        content = next(images)

        def route(request):
            first = server.hits[f"/{name}"] == 1
            request.reply(status, b"", {"Retry-After": 1}) if first else request.reply(200, content)

        return pd12m_row(server, name, content, route)

    def drip(request):
        request.reply(200, b"x", {"Content-Length": 1000})
        while not server.closing.wait(0.2):
            request.wfile.write(b"x")

    good = [pd12m_row(server, f"good{n}", next(images)) for n in range(30)]
    good += [failing_once("busy", 429), failing_once("hiccup", 500)]
    bad = {
        "gone": ("HTTP 404", lambda request: request.reply(404)),
        "down": ("HTTP 500", lambda request: request.reply(500)),
        "stalled": ("timed out", lambda _: server.closing.wait()),
        "dripping": ("timed out", drip),
        "swapped": ("MD5 differs", encoded(picture(999))),
        "vast": ("max_megabytes", bytes(200_000)),
        "dropped": ("connection failed", lambda r: r.reply(200, b"x", {"Content-Length": 9})),
    }
    rows = [pd12m_row(server, name, next(images), route) for name, (_, route) in bad.items()]
    rows[0]["url"] += "?signature=hunter2"
    rows.append(pd12m_row(server, "page", b"<html>Log in</html>"))
    unwanted = [
        pd12m_row(server, "twin", server.routes["/good0"], id="good0"),
        pd12m_row(server, "tiny", next(images), width=8, height=8),
        pd12m_row(server, "scan", next(images), caption="A handwritten document"),
    ]
    limits = [
        f"curate.download.{limit}" for limit in ("timeout=1.5", "retries=1", "max_megabytes=0.1")
    ]
    source = publish(server, good + rows + unwanted)
    curate(tmp_path, source, *limits, "curate.exclude_words=[document]", "curate.shard_size=50")

    arrived = samples(tmp_path)
    assert sorted(sample["id"] for sample in arrived) == sorted(row["id"] for row in good)
    assert {(sample["license"], sample["source"]) for sample in arrived} == {("CC0", "A museum")}
    seventh = next(sample for sample in arrived if sample["id"] == "good7")
    assert seventh["caption"] == "The image shows good7."
    assert distance(decode_image(seventh["jpg"]).image, picture(7).resize((43, 32))) < 6
    reasons = skipped(tmp_path)
    assert reasons.pop("page") == "not an image"
    reasons["gone"] = reasons.pop("gone?signature=...")
    assert reasons.keys() == bad.keys()
    tally = {"rows": 43, "without_url": 0, "wrong_size_or_type": 1, "chosen": 40}
    tally["with_a_query_or_password"] = 1
    assert read_counts(tmp_path, "curate")["table_rows"] == tally
    assert all(bad[name][0] in reason for name, reason in reasons.items())
    assert server.hits["/twin"] + server.hits["/good0"] == server.hits["/gone"] == 1
    assert (server.hits["/tiny"], server.hits["/scan"], server.hits["/down"]) == (0, 0, 2)


def test_an_interrupted_run_does_not_fetch_finished_shards_again(server, tmp_path):
    release, rows = threading.Event(), []
    for number in range(32):
        content = encoded(picture(number))

        def route(request, content=content):
            if sum(server.hits[f"/{row['id']}"] for row in rows) > 16:
                release.wait()
            request.reply(200, content)

        rows.append(pd12m_row(server, str(number), content, route))
    source = publish(server, rows)
    process = start(tmp_path, *ONLY, f"curate.source={source}")
    wait_for((tmp_path / "curate/index/train-000001.json").exists)
    process.send_signal(signal.SIGKILL)
    process.wait()
    release.set()
    finished = [sample["id"] for sample in samples(tmp_path)]
    curate(tmp_path, source)
    assert [server.hits[f"/{name}"] for name in finished] == [1] * 16
    assert sorted(sample["id"] for sample in samples(tmp_path)) == sorted(map(str, range(32)))


def test_an_outage_stops_the_stage_names_the_cause_and_costs_no_image(server, tmp_path):
    rows = [pd12m_row(server, str(n), encoded(picture(n))) for n in range(60)]
    healthy = dict(server.routes)
    server.routes |= {f"/{n}": lambda request: request.reply(503) for n in range(5, 60)}
    settings = [f"curate.source={publish(server, rows)}", "curate.download.retries=0"]
    assert "HTTP 503" in refused(tmp_path, *ONLY, *settings)
    server.routes |= healthy
    run(tmp_path, *ONLY, *settings)
    assert len(samples(tmp_path)) == 60


def test_a_csv_of_urls(server, tmp_path):
    rows = [pd12m_row(server, str(n), encoded(picture(n % 9))) for n in range(10)]
    lines = ["\ufeffURL;Caption", *(f"{row['url']};a, b" for row in rows), ";"]
    (tmp_path / "list.CSV").write_text("\r\n".join(lines))
    curate(tmp_path / "run", tmp_path / "list.CSV")
    assert [sample["caption"] for sample in samples(tmp_path / "run")] == ["a, b"] * 9
    assert list(skipped(tmp_path / "run").values()) == ["an exact duplicate"]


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


def test_a_missing_table_is_named(server, tmp_path):
    source = publish(server, [pd12m_row(server, str(n), b"") for n in range(2)])
    message = refused(tmp_path, *ONLY, f"curate.source={source.replace('001', '002')}")
    assert "pd12m.002.parquet: it is not there" in message


def test_a_lost_or_resized_held_out_shard_costs_no_image(tmp_path):
    source, out = fill_folder(tmp_path / "in", 20), tmp_path / "run"
    (source / "0.jpg").rename(source / os.fsdecode(b"caf\xe9 in Latin-1.jpg"))
    curate(out, source)
    held_out = samples(out, "heldout.tar")
    (out / "curate/heldout.tar").unlink()
    (out / "curate/manifest.json").unlink()
    curate(out, source)
    assert samples(out, "heldout.tar") == held_out
    curate(out, source, "curate.held_out=2")
    assert (samples(out, "heldout.tar"), len(samples(out))) == (held_out[:2], 20)


def test_a_limit_takes_the_start_of_each_local_tar(tmp_path):
    (tmp_path / "in").mkdir()
    for number in range(2):
        (tmp_path / f"in/0000{number}.tar").write_bytes(
            tar_of(range(20 * number, 20 * number + 20))
        )
        (tmp_path / f"in/0000{number}.parquet").touch()  # As img2dataset leaves them.
    curate(tmp_path / "run", tmp_path / "in", "curate.limit=8")
    assert sorted(s["id"] for s in samples(tmp_path / "run")) == [0, 1, 2, 3, 20, 21, 22, 23]


def test_a_folder_with_strays_under_a_memory_cap(tmp_path):
    source = fill_folder(tmp_path / "in", 12)
    shutil.copy(source / "3.jpg", source / "=copy.jpg")
    (source / "huge.png").write_bytes(huge_png(HUGE_SIDE))
    (source / "broken.jpg").write_bytes(b"no")
    picture(50, (20, 20)).save(source / "small.png")

    arguments = command(tmp_path / "run", *ONLY, f"curate.source={source}")
    subprocess.run(arguments, preexec_fn=leave_no_room_for_the_huge_png, check=True)
    assert len({sample["sha256"] for sample in samples(tmp_path / "run")}) == 12
    assert len(samples(tmp_path / "run")) == 12
    assert sorted(skipped(tmp_path / "run").values()) == [
        "an exact duplicate",
        "not an image",
        "over the limit of 250 megapixels",
        "smaller than curate.min_side",
    ]


def test_the_seed_changes_the_picks_but_neither_the_shards_nor_what_is_held_out(tmp_path):
    run(tmp_path, *ONLY)
    tars = {path: when for path, when in modified_times(tmp_path).items() if path.suffix == ".tar"}
    first = read_json(tmp_path / "curate/picks.json")["picks"]
    run(tmp_path, *ONLY, "seed=1")
    second = read_json(tmp_path / "curate/picks.json")["picks"]
    assert tars.items() <= modified_times(tmp_path).items()
    assert first != second
    training = {sample["key"]: sample["caption"] for sample in samples(tmp_path, "train-*.tar")}
    assert not training.keys() & {sample["key"] for sample in samples(tmp_path, "heldout.tar")}
    assert [pick["kind"] for pick in second] == ["photo"] * 6 + ["painting"] * 2
    assert all(("painting" in training[p["key"]]) == (p["kind"] == "painting") for p in second)


def test_clip_picks_unless_the_caption_names_another_medium(tmp_path, monkeypatch):
    """Red stands for photos, green for paintings and blue for documents, in place of CLIP."""
    (tmp_path / "in").mkdir()
    said = {"photo": "a photo of it", "painting": "a painting of it", "other": "a specimen"}
    said |= {"none": "", "title": "Saint Francis"}
    for number in range(60):
        colour, word = number % 3, list(said)[number % 5]
        image = picture(number).point(
            [v // 2 + 128 * (c == colour) for c in range(3) for v in range(256)]
        )
        image.save(tmp_path / f"in/{colour}-{word}-{number}.png")
        (tmp_path / f"in/{colour}-{word}-{number}.txt").write_text(said[word])

    def texts(_, texts):
        return torch.eye(3)[[0 if "a photo" in texts[0] else 2 if "scan" in texts[0] else 1]]

    monkeypatch.setattr(Embedder, "texts", texts)
    monkeypatch.setattr(Embedder, "predict_step", lambda _, pixels: pixels.mean((2, 3)))
    picks = ["curate.picks.zero_shot=true", "curate.picks.photos=99", "curate.picks.paintings=99"]
    assert "of the 99 photos" in curate(tmp_path / "run", tmp_path / "in", *picks)
    names = {sample["key"]: sample["name"] for sample in samples(tmp_path / "run")}
    picked = read_json(tmp_path / "run/curate/picks.json")["picks"]
    assert {(pick["kind"], names[pick["key"]].rpartition("-")[0]) for pick in picked} == {
        *(("photo", "0-photo"), ("photo", "0-none"), ("photo", "0-title")),
        *(("painting", "1-painting"), ("painting", "1-none"), ("painting", "1-title")),
    }
    assert read_counts(tmp_path / "run", "curate")["picks"]["passed_over"].keys() == {
        "its caption names a drawing or a document",
        "CLIP sees a drawing or a document",
        "its caption and CLIP disagree",
    }
    monkeypatch.delattr(Embedder, "images")  # A second pass has the verdicts of the first.
    (tmp_path / "run/curate/manifest.json").unlink()
    curate(tmp_path / "run", tmp_path / "in", *picks)
    assert read_json(tmp_path / "run/curate/picks.json")["picks"] == picked


@pytest.mark.parametrize(
    ("count", "size", "message"),
    [
        (None, None, "There is no folder"),
        (0, None, "holds no images"),
        (3, (64, 48), "gave 3 usable images"),
        (9, (16, 16), "smaller than curate.min_side"),
    ],
)
def test_a_useless_source_is_named_and_another_may_follow(count, size, message, tmp_path):
    if count is not None:
        fill_folder(tmp_path / "in", count, size)
    assert message in refused(tmp_path / "run", *ONLY, f"curate.source={tmp_path / 'in'}")
    curate(tmp_path / "run", fill_folder(tmp_path / "good", 9), *["--discard-stale"] * bool(count))
    assert len(samples(tmp_path / "run")) == 9


def flaky(server, count, is_down):
    """A table of images whose server gives 503 for those numbers for which it `is_down`."""

    def row(number):
        content = encoded(picture(number))

        def route(request):
            request.reply(503) if is_down(number) else request.reply(200, content)

        return pd12m_row(server, str(number), content, route)

    return publish(server, list(map(row, range(count))))


def test_an_outage_longer_than_the_retries_is_waited_out(server, tmp_path):
    began = []

    def is_down(_):
        if sum(server.hits[f"/{number}"] for number in range(60)) > 20 and not began:
            began.append(time.monotonic())
        return began and time.monotonic() < began[0] + 3

    output = curate(
        tmp_path,
        flaky(server, 60, is_down),
        "curate.download.retries=1",
        "curate.download.threads=4",
    )
    assert "Waiting up to 15 minutes" in output
    assert (len(samples(tmp_path)), skipped(tmp_path)) == (60, {})


def test_a_signal_ends_the_wait_for_a_server(server, tmp_path):
    process = start(tmp_path, *ONLY, f"curate.source={flaky(server, 8, lambda _: True)}")
    wait_for(lambda: server.hits["/0"] > 4)
    process.terminate()
    process.communicate(timeout=60)
    assert process.returncode == 75


def test_a_later_run_fetches_what_failed_for_a_passing_reason_and_nothing_else(server, tmp_path):
    down = {1, 2, 3}
    source = flaky(server, 30, down.__contains__)
    server.routes["/4"] = lambda request: request.reply(404)
    curate(tmp_path, source, "curate.download.retries=0")
    held_out = samples(tmp_path, "heldout.tar")
    for still_down, reasons in (({3}, {"3": "HTTP 503"}), (set(), {})):
        down.intersection_update(still_down)
        curate(tmp_path, source, "curate.download.retries=0")
        assert skipped(tmp_path) == reasons | {"4": "HTTP 404"}
    assert "finished earlier" in curate(tmp_path, source)
    assert [server.hits[f"/{number}"] for number in range(6)] == [1, 2, 2, 3, 1, 1]
    assert (len(samples(tmp_path)), samples(tmp_path, "heldout.tar")) == (29, held_out)
