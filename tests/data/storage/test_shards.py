import json

import pytest
import webdataset

from scadapter.configs.errors import UserError
from scadapter.configs.operations import StorageConfig
from scadapter.data.imaging.buckets import Buckets
from scadapter.data.storage.files import atomic, write_csv
from scadapter.data.storage.shards import Record, SampleId, Shards

NAMES = [f"train-{number}" for number in range(4)]


def record(key):
    meta = {"key": key, "caption": f"é {key}", "width": 8, "height": 8}
    return Record(meta, "jpg", key.encode() * 3000)


def fill(shards):
    for name in NAMES:
        shards.write(name, (record(f"{name}-{row}") for row in range(3)))
    shards.write_catalogue({"train": NAMES}, Buckets(8, 1))
    return shards


def test_a_shard_is_plain_webdataset_and_gives_random_access(tmp_path):
    shards = fill(Shards(tmp_path))
    samples = list(webdataset.WebDataset(str(tmp_path / "train-1.tar"), shardshuffle=False))
    assert [sample["__key__"] for sample in samples] == ["train-1-0", "train-1-1", "train-1-2"]
    meta, _, payload = shards.read(SampleId("train-1", 2))
    assert (json.loads(samples[2]["json"]), samples[2]["jpg"]) == (meta, payload)
    assert samples[2]["txt"].decode() == "é train-1-2"
    assert shards.count("train") == 12


def test_a_cut_shard_is_named_before_any_sample_is_read(tmp_path):
    shards, path = fill(Shards(tmp_path)), tmp_path / "train-2.tar"
    path.write_bytes(path.read_bytes()[:-10240])
    assert not shards.is_written("train-2")
    with pytest.raises(UserError, match=r"train-2.tar is cut"):
        shards.catalogue("train")


def test_a_changed_byte_is_noticed(tmp_path):
    shards, path = fill(Shards(tmp_path)), tmp_path / "train-2.tar"
    path.write_bytes(path.read_bytes().replace(b"-1train", b"-!train", 1))
    with pytest.raises(UserError, match=r"train-2.tar is damaged"):
        shards.read(SampleId("train-2", 1))


def test_a_failed_write_leaves_the_earlier_file_and_no_litter(tmp_path):
    (tmp_path / "a").write_text("earlier")
    with pytest.raises(ZeroDivisionError), atomic(tmp_path / "a") as partial:
        partial.write_text("half")
        partial.write_text(str(1 / 0))
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


def test_text_in_a_csv_is_never_a_formula(tmp_path):
    write_csv(tmp_path / "a.csv", [("=cmd()", "a,b", -1)])
    assert (tmp_path / "a.csv").read_text() == '\'=cmd(),"a,b",-1\n'


@pytest.fixture
def remote(tmp_path, server):
    """Shards that were uploaded, and are then read over HTTP through a cache that holds two."""
    fill(Shards(tmp_path / "run/stage", StorageConfig(url=str(tmp_path / "bucket"))))
    assert not list((tmp_path / "run").rglob("*.tar"))
    server.serve_folder(tmp_path / "bucket", "stage/*.tar")
    size = max(map(len, server.routes.values()))
    storage = StorageConfig(
        url=server.url, cache=str(tmp_path / "cache"), cache_gigabytes=2.5e-9 * size
    )
    return Shards(tmp_path / "run/stage", storage)


def test_remote_shards_stream_through_a_bounded_cache(remote, server, tmp_path):
    for name in [NAMES[0], NAMES[1], NAMES[0], NAMES[2], NAMES[0], NAMES[3]]:
        for row in range(3):
            assert remote.read(SampleId(name, row)) == record(f"{name}-{row}")
        assert len(list((tmp_path / "cache").rglob("*.tar"))) <= 2
    assert list(server.hits.values()) == [1] * 4  # The one in constant use was never evicted.


def test_a_cache_too_small_for_the_window_is_refused(remote):
    remote.check_window("train", 1)
    with pytest.raises(UserError, match="Raise storage"):
        remote.check_window("train", 2)
    with pytest.raises(UserError, match="Raise storage"):
        remote.check_window("train", 1, remote)


def test_runs_may_share_storage_and_remember_where_it_is(tmp_path):
    for run in ("a", "b"):
        Shards(tmp_path / run / "stage", StorageConfig(url=f"{tmp_path}/bucket")).write(
            "train", [record(run)]
        )
    for run in ("a", "b"):
        shards = Shards(tmp_path / run / "stage", StorageConfig(cache=f"{tmp_path}/cache"))
        assert shards.is_written("train")
        assert shards.read(SampleId("train", 0)) == record(run)


def test_a_cut_remote_shard_is_named_and_not_cached(remote, server, tmp_path, monkeypatch):
    monkeypatch.setattr("scadapter.data.storage.urls.time.sleep", lambda _: None)
    server.routes |= {path: tar[:-10240] for path, tar in server.routes.items()}
    with pytest.raises(UserError, match=r"train-1-.*tar: it is cut or damaged"):
        remote.read(SampleId("train-1", 0))
    assert not list((tmp_path / "cache").rglob("*.tar"))
