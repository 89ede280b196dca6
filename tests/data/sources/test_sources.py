"""Listing and planning sources. tests/pipelines/test_curate.py takes them through the stage."""

import tempfile
from collections import Counter
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from scadapter.configs.errors import UserError
from scadapter.configs.sources import CurateConfig, DownloadConfig
from scadapter.data.imaging.images import BadSampleError
from scadapter.data.sources.download import Downloader
from scadapter.data.sources.folder import list_folder
from scadapter.data.sources.plan import as_batches, write_plan
from scadapter.data.sources.source import find_source
from scadapter.data.sources.table import list_table

CAPTIONS = {"a.v1.jpg": "A cat, asleep; ünïcode", "sub/b.PNG": 'The "dog"'}
CSV = 'file_name,text\na.v1.jpg,"A cat, asleep; ünïcode"\nsub/b.PNG,"The ""dog"""\n'
JSONL = (
    '{"file_name": "a.v1.jpg", "text": "A cat, asleep; ünïcode"}\n'
    '{"file_name": "sub/b.PNG", "text": "The \\"dog\\""}\n'
)


def captions(folder, files):
    (folder / "sub").mkdir()
    for name, content in (dict.fromkeys(CAPTIONS, b"") | files).items():
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return {row["name"]: row.get("caption", "").strip() for row in list_folder(folder)}


@pytest.mark.parametrize(
    "files",
    [
        {"metadata.csv": CSV},
        {"metadata.csv": "\ufeff" + CSV.replace("\n", "\r\n")},
        {"metadata.csv": CSV.replace("e,t", "e;t").replace('g,"', 'g;"').replace('G,"', 'G;"')},
        {"Metadata.CSV": CSV.replace("file_name,text", "File Name, Caption ")},
        {"metadata.csv": "My captions\n\n" + CSV.replace("\n", ",\n,,\n\n")},
        {"metadata.csv": CSV.replace("sub/", ".\\sub\\")},
        {"metadata.jsonl": "\ufeff" + JSONL.replace("\n", "\r\n\r\n")},
        {"a.v1.txt": "\ufeff" + CAPTIONS["a.v1.jpg"] + "\r\n", "sub/b.TXT": CAPTIONS["sub/b.PNG"]},
    ],
)
def test_captions_as_people_save_them(files, tmp_path):
    assert captions(tmp_path, files) == CAPTIONS


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"metadata.csv": CSV.encode("cp1252")}, "not UTF-8"),
        ({"a.v1.txt": "é".encode("utf-16")}, "a.v1.txt is not UTF-8"),
        ({"metadata.csv": CSV.replace('"', "")}, "line 2: more cells than headers"),
        ({"metadata.csv": CSV.replace('ïcode"', "ïcode")}, "line 3"),
        ({"metadata.csv": CSV.replace("file_name", "picture")}, "no column named file_name"),
        ({"metadata.csv": CSV.replace("text", "words")}, "no column named caption"),
        ({"metadata.csv": "file_name,text,license\nx.jpg,a,b\n"}, "names an image that is there"),
        ({"metadata.csv": CSV + "a.v1.jpg,another\n"}, "describes a.v1.jpg twice"),
        ({"metadata.jsonl": JSONL + "{oops\n"}, "line 3"),
    ],
)
def test_an_ambiguous_caption_file_names_the_cause(files, message, tmp_path):
    with pytest.raises(UserError, match=message):
        captions(tmp_path, files)


@settings(max_examples=15)
@given(
    st.lists(st.tuples(st.integers(0, 63), st.booleans()), max_size=80),
    st.none() | st.integers(1, 30),
    st.integers(1, 9),
)
def test_the_plan_has_the_smallest_keys_that_pass_each_once(rows, limit, shard_size):
    options = CurateConfig(source="/", limit=limit, shard_size=shard_size, exclude_words=("map",))
    listed = [{"key": key << 58, "caption": "Old MAPS" if bad else "maple"} for key, bad in rows]
    batches = (batch for i in range(0, len(rows), 7) for batch in as_batches(listed[i : i + 7]))
    with tempfile.TemporaryDirectory() as folder:
        write_plan(batches, options, Path(folder) / "plan.parquet")
        plan = pq.ParquetFile(Path(folder) / "plan.parquet")
        groups = [plan.read_row_group(n)["key"].to_pylist() for n in range(plan.num_row_groups)]
    expected = sorted({key << 58 for key, bad in rows if not bad})[:limit]
    assert groups == [expected[i : i + shard_size] for i in range(0, len(expected), shard_size)]


def test_rows_are_chosen_on_their_metadata(tmp_path):
    rows = {
        "good": (600, 400, "image/jpeg"),
        "unknown": (None, None, None),
        "small": (600, 100, "image/jpeg"),
        "narrow": (300, 1000, "image/png"),
        "film": (600, 400, "video/mp4"),
    }
    columns = dict(
        zip(("WIDTH", "HEIGHT", "mime_type"), zip(*rows.values(), strict=True), strict=True)
    )
    pq.write_table(
        pa.table({"URL": list(rows), "TEXT": list(rows), **columns}), tmp_path / "a.parquet"
    )
    (batch,) = list_table([str(tmp_path / "a.parquet")], CurateConfig(source="/"), Counter())
    assert batch["name"].to_pylist() == [b"good", b"unknown"]


def test_a_thousands_point_in_a_size_is_not_guessed(tmp_path):
    (tmp_path / "a.csv").write_text("url;caption;width;height\na;b;1.200;800.0\n")
    with pytest.raises(UserError, match=r"whole numbers.*1\.200"):
        list(list_table([str(tmp_path / "a.csv")], CurateConfig(source="/"), Counter()))


def test_patterns_and_folders_name_their_files(tmp_path):
    for name in ("00.tar", "01.tar", "00.parquet", "cover.jpg"):
        (tmp_path / name).touch()
    tars = [f"{tmp_path}/00.tar", f"{tmp_path}/01.tar"]
    for location in ("", "/*.tar", "/{00..01}.tar"):
        assert vars(find_source(CurateConfig(source=f"{tmp_path}{location}"))) == {
            "kind": "mirror",
            "files": tars,
        }
    for location, message in {
        "/{02..04}.tar": "it is not there",
        "/*.csv": "No file matches",
        "/{0..99999999999}.tar": "more than 100,000",
    }.items():
        with pytest.raises(UserError, match=message):
            find_source(CurateConfig(source=f"{tmp_path}{location}"))


def test_retry_after_is_honoured_within_a_bound(server, monkeypatch):
    waits, answers = [], iter(["7", "86400", "soon"])
    monkeypatch.setattr("scadapter.data.storage.urls.time.sleep", waits.append)
    server.routes["/a"] = lambda request: request.reply(
        429, b"", {"Retry-After": next(answers, "1")}
    )
    with pytest.raises(BadSampleError, match="HTTP 429"):
        Downloader(DownloadConfig(retries=3, outage_minutes=0)).get(f"{server.url}/a")
    assert (sum(waits), server.hits["/a"]) == (7 + 120 + 1, 4)


def test_a_url_is_never_a_local_file(tmp_path):
    (tmp_path / "a.jpg").write_bytes(b"private")
    for url in (f"file://{tmp_path}/a.jpg", f"{tmp_path}/a.jpg"):
        with pytest.raises(BadSampleError, match="not a usable HTTP URL"):
            Downloader(DownloadConfig()).get(url)
