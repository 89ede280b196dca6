"""`curate` on tables of URLs."""

import hashlib
import io
import signal
import threading
import time

import pyarrow as pa
import pyarrow.parquet as pq

from scadapter.data.imaging.images import decode_image
from scadapter.pipelines.runtime.run_files import read_counts
from tests.support.curating import ONLY, curate, samples, skipped
from tests.support.pictures import (
    distance,
    encoded,
    picture,
)
from tests.support.runs import refused, run, start, wait_for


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


def test_a_missing_table_is_named(server, tmp_path):
    source = publish(server, [pd12m_row(server, str(n), b"") for n in range(2)])
    message = refused(tmp_path, *ONLY, f"curate.source={source.replace('001', '002')}")
    assert "pd12m.002.parquet: it is not there" in message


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
