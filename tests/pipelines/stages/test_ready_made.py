"""`triplets.source`. Content n is photo n, style m is photo 30 + m, and a target is their blend."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from scadapter.configs.errors import UserError
from scadapter.data.datasets.renderings import Renderings
from scadapter.data.imaging.images import find_images
from scadapter.data.sources.triplets import list_triplets
from scadapter.data.storage.files import read_json
from scadapter.data.storage.shards import HELD_OUT, RENDERINGS
from scadapter.pipelines.evaluation.scoring import square
from scadapter.pipelines.runtime.run_files import read_counts
from scadapter.pipelines.stages.adapter import build_module
from scadapter.pipelines.standins import DEMO
from tests.support.pictures import distance
from tests.support.runs import cli, context_of, refused, run

PHOTOS = [square(path, 48) for path in find_images(DEMO / "photos")[1::2][:33]]
ROWS = [
    (f"content/{n}.png", f"style/s.{m}.png", f"OmniStyle/{n}.png&&s.{m}.png.jpg")
    for n in range(10)
    for m in range(3)
]


@pytest.fixture
def source(tmp_path):
    for number, names in enumerate(ROWS):
        content, style = PHOTOS[number // 3], PHOTOS[30 + number % 3]
        for name, image in zip(
            names, (content, style, Image.blend(content, style, 0.3)), strict=True
        ):
            (tmp_path / "set" / name).parent.mkdir(parents=True, exist_ok=True)
            image.save(tmp_path / "set" / name, quality=95)
    return tmp_path / "set"


def test_a_folder_and_tables_as_people_save_them_list_the_same(source):
    lines = ["Content;Style;Target", "", *(";".join(row).replace("/", "\\") for row in ROWS * 2)]
    (source / "list.csv").write_text("\r\n".join(lines), "utf-8-sig")
    pq.write_table(
        pa.table(list(zip(*ROWS, strict=True)), ["content", "Style", "target"]),
        source / "list.parquet",
    )
    for name in ("", "list.csv", "list.parquet"):
        folder, triplets = list_triplets(str(source / name))
        assert (folder, sorted(one[:3] for one in triplets)) == (source, sorted(ROWS))


def test_three_folders_may_share_their_names_and_what_is_missing_is_named(tmp_path):
    for name in ("Contents/a.jpg", "styles/a.png", "target/a.webp"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).touch()
    assert list_triplets(str(tmp_path))[1] == [
        ("Contents/a.jpg", "styles/a.png", "target/a.webp", "")
    ]
    (tmp_path / "target/b.png").touch()
    with pytest.raises(UserError, match=r"b\.png needs one image in .*content"):
        list_triplets(str(tmp_path))
    (tmp_path / "list.csv").write_text("content,style,target\na,,c")
    with pytest.raises(UserError, match="row 1: `style` should hold"):
        list_triplets(str(tmp_path / "list.csv"))


def test_a_run_trains_on_the_given_triplets_and_holds_out_whole_contents(source, tmp_path):
    (source / ROWS[4][2]).write_text("damaged")
    out, given = tmp_path / "run", f"triplets.source={source}"
    assert "30 ready-made" in cli("doctor", "smoke", "--out", out, given)[1]
    run(out, given)
    assert not list((out / "loras").glob("*/style.json"))
    shards = context_of(out, "triplets").shards()
    table, held_out = (Renderings(shards, group) for group in (RENDERINGS, HELD_OUT))
    assert (len(table.contents), len(held_out.contents)) == (7, 3)
    assert not {*table.contents} & {*held_out.contents}
    counts = read_counts(out, "triplets")
    assert len(table.targets) == counts["ready_made"] == 21 - sum(counts["skipped"].values())
    for row in table.targets:
        content, style, target = (shards.read(one).image() for one in table.triplet(row, 0)[:3])
        assert distance(Image.blend(content, style, 0.3), target) < 5 < distance(content, target)
    assert "triplets came ready-made, from `.../set`" in (out / "export/README.md").read_text()
    assert read_json(out / "evaluate/metrics.json")["right_look"]["n"] == 4
    PHOTOS[20].save(source / ROWS[0][2])
    assert "triplets.source: its files have changed" in refused(out, given)


def test_no_triplet_with_a_protocols_image_is_trained_on(source, tmp_path):
    for role, image in {"content": PHOTOS[25], "style": PHOTOS[30]}.items():
        (tmp_path / role).mkdir()
        image.resize((64, 64)).save(tmp_path / role / "a.jpg")
    protocol = [f"evaluate.artistic.{role}={tmp_path / role}" for role in ("content", "style")]
    given = f"triplets.source={source}", "adapter.steps=1", "evaluate.metrics=[ssim]"
    run(tmp_path / "early", *given, *protocol)
    module = build_module(context_of(tmp_path / "early", "adapter"))
    assert len(module.batches.renderings.targets) == 7 * 2
    run(tmp_path / "late", "--until=export", *given)
    assert "trained on 1 of its protocols' images" in refused(tmp_path / "late", *given, *protocol)


def test_after_a_repair_only_the_shards_of_the_repaired_triplets_are_made_again(source, tmp_path):
    out, damaged = tmp_path / "run", [source / row[2] for row in ROWS[:3]]
    given = f"triplets.source={source}", "--until=triplets", "triplets.shard_size=3"
    given += ("curate.max_failure_rate=0",)
    for path in damaged:
        path.write_text("damaged")
    assert "Fix those" in refused(out, *given)
    before = {path: path.stat().st_mtime_ns for path in out.glob("triplets/*.tar")}
    for path in damaged:
        PHOTOS[0].save(path)
    run(out, *given)
    assert read_counts(out, "triplets") == {"ready_made": 21, "held_out": 3, "skipped": {}}
    assert sum(path.stat().st_mtime_ns != time for path, time in before.items()) == 3 < len(before)


def test_a_target_may_name_one_of_two_files_that_share_a_stem(tmp_path):
    names = "content/cat.png", "style/x.jpg", "out/cat.png&&x.jpg.png"
    for name in (*names, "content/cat.jpg", "out/a&&b/preview.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert list_triplets(str(tmp_path))[1] == [(*names, "")]


def test_triplets_that_mostly_fail_stop_the_run(source, tmp_path):
    given = f"triplets.source={source}", "--until=triplets"
    for _, _, target in ROWS:
        PHOTOS[0].resize((96, 48)).save(source / target)
    assert "another shape than its content" in refused(tmp_path / "run", *given)
    assert "has 10 contents, and 11 are needed" in refused(
        tmp_path / "b", *given, "curate.held_out=9"
    )
