"""`scadapter evaluate`, and the protocols of a run."""

import hashlib
import shutil

import pytest
import torch
from sklearn.metrics import calinski_harabasz_score, silhouette_score

from scadapter import SCAdapterPipeline
from scadapter.configs.loading import load_recipe
from scadapter.data.imaging.pixels import to_tensor
from scadapter.data.storage.files import read_json, write_json
from scadapter.pipelines.evaluation import scoring
from scadapter.pipelines.evaluation.scoring import square
from scadapter.pipelines.reporting.paper import paper_figures
from tests.support.pictures import fill_folder, picture
from tests.support.runs import cli, error_of, modified_times, refused, run


@pytest.fixture
def folders(tmp_path, monkeypatch):
    """Each result is its content in `copies`, and its style in `thefts`."""
    monkeypatch.chdir(tmp_path)
    contents, styles = {"2": picture(1), "10": picture(2)}, {n: picture(ord(n)) for n in "abc"}
    files = {f"content/{name}": image for name, image in contents.items()}
    files |= {f"style/{name}": image for name, image in styles.items()}
    for one, content in contents.items():
        for other, style in styles.items():
            files |= {
                f"copies/{one}_stylized_{other}": content,
                f"thefts/{one}_stylized_{other}": style,
            }
    for name, image in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        image.save(f"{name}.png")
    return lambda name, *more: [
        *("evaluate", "--content=content", "--style=style", f"--stylized={name}"),
        *(f"--out={name}.json", "--size=80", *more),
    ]


def test_copies_score_perfectly_on_content_and_thefts_on_style(
    folders, random_metrics, metric_files, smoke, tmp_path
):
    scores = {}
    for name in ("copies", "thefts"):
        assert cli(*folders(name, f"--adapter={smoke / 'export'}"))[0] == 0
        scores[name] = read_json(tmp_path / f"{name}.json")
    copies, thefts = ({k: one["value"] for k, one in scores[name].items()} for name in scores)
    assert [copies[k] for k in ("lpips", "pd", "ssim", "cs")] == pytest.approx(
        [0, 0, 1, 1], abs=1e-3
    )
    assert [thefts[k] for k in ("fid", "gm", "ss")] == pytest.approx([0, 0, 1], abs=1e-3)
    assert min(copies["fid"], copies["gm"], thefts["lpips"], thefts["pd"]) > 0.01
    assert [thefts[k] for k in ("found", "resnet_gm_drop", "resnet_gm")] == pytest.approx(
        [1, 1, 0], abs=1e-3
    )
    assert [copies[k] for k in ("found", "resnet_gm_drop", "edges")] == pytest.approx(
        [1 / 3, 0, 1], abs=1e-3
    )
    for values in (copies, thefts):
        assert values["artfid"] == pytest.approx((1 + values["fid"]) * (1 + values["lpips"]))
    gm = scores["copies"]["gm"]
    assert (gm["n"], gm["protocol"]) == (6, "2 contents x 3 styles at 80 px")
    assert gm["interval"][0] < gm["value"] < gm["interval"][1]
    assert list(gm["weights"].values()) == [
        hashlib.sha256(metric_files["vgg"].read_bytes()).hexdigest()
    ]


def test_a_metric_without_its_weights_is_not_computed_and_says_why(folders, tmp_path):
    code, output = cli(*folders("copies"))
    scores = read_json(tmp_path / "copies.json")
    assert (code, [name for name, one in scores.items() if one["value"] is not None]) == (
        0,
        ["ssim", "edges"],
    )
    assert "art_inception" in scores["artfid"]["not_computed"]
    assert "--adapter" in scores["cs"]["not_computed"]
    assert output.count("not computed") == 13


def test_files_are_paired_by_name_and_a_missing_or_extra_one_is_an_error(folders, tmp_path):
    (tmp_path / "copies/2_stylized_a.png").unlink()
    picture(1).save("copies/2_stylized_z.png")
    message = error_of(*folders("copies", "--metrics=ssim"))
    assert "1 missing, such as 2_stylized_a; 1 extra, such as 2_stylized_z.png" in message
    assert not (tmp_path / "copies.json").exists()
    (tmp_path / "copies/2_stylized_z.png").rename("copies/2_stylized_a.PNG")
    (tmp_path / "copies/log.txt").touch()
    assert "1.000" in cli(*folders("copies", "--metrics=SSIM"))[1]
    picture(1).save("copies/2_stylized_a.jpg")
    assert "1 extra" in error_of(*folders("copies"))
    assert "Did you mean lpips" in error_of(*folders("thefts", "--metrics=lpip"))


def test_it_takes_what_stylize_wrote_with_its_sheet(folders, smoke):
    cli(
        "stylize", "--adapter", smoke / "export", "--content=content", "--style=style", "--out=ours"
    )
    assert cli(*folders("ours", "--metrics=ssim"))[0] == 0


def test_a_runs_protocols_are_made_in_parts_resumed_scored_and_reported(
    folders, random_metrics, copied, tmp_path
):
    for number in range(2):
        fill_folder(tmp_path / "classes" / f"$\\{number}<b>", 3 + number)
    settings = [f"evaluate.artistic.{role}={role}" for role in ("content", "style")]
    settings += ["evaluate.clusters=classes", "evaluate.metrics=[gm,ss,fid]", "--only=evaluate"]
    run(copied, *settings, "--part=1/2", "--discard-stale")
    made = modified_times(copied / "evaluate/artistic")
    assert len(made) == 3
    run(copied, *settings)
    assert made.items() < modified_times(copied / "evaluate/artistic").items()
    scores = read_json(copied / "evaluate/metrics.json")
    shutil.copytree(copied / "evaluate/artistic", "ours")
    cli(*folders("ours", "--metrics=gm", "--size=32"))
    assert scores["artistic/gm"]["value"] == read_json(tmp_path / "ours.json")["gm"]["value"]
    assert "at least 75 px" in scores["artistic/fid"]["not_computed"]
    assert scores["timing/seconds"]["value"] > 0
    encoder = SCAdapterPipeline.from_pretrained(copied / "export").image_encoder
    pixels = torch.stack(
        [to_tensor(square(path, 32)) for path in sorted(tmp_path.glob("classes/*/*"))]
    )
    styles, labels = (
        torch.nn.functional.normalize(encoder(pixels, False, True)["style"]),
        [0] * 3 + [1] * 4,
    )
    expected = (
        silhouette_score(styles, labels, metric="cosine"),
        calinski_harabasz_score(styles, labels),
    )
    ours = [scores[f"clusters/{name}"]["value"] for name in ("silhouette", "calinski_harabasz")]
    assert ours == pytest.approx(expected, rel=1e-3)
    page = (copied / "report.html").read_text()
    assert all(text in page for text in ("Artistic transfer", "Style clusters", "not computed"))
    assert "the paper's</th>" not in page
    picture(9).save("style/a.png")
    assert "evaluate.artistic.style: its files have changed" in refused(copied, *settings)


def test_a_protocols_missing_folder_is_named_before_training(tmp_path):
    folders = ["evaluate.photo.content=/no/such", "evaluate.photo.style=/no/such"]
    assert "evaluate.photo: There is no file or folder" in refused(tmp_path, *folders)
    assert not (tmp_path / "curate").exists()


def test_the_papers_figure_stands_only_beside_one_taken_the_same_way(smoke, tmp_path):
    write_json(tmp_path / "unet/config.json", {"cross_attention_dim": 768})
    scores = {
        "artistic/artfid": {"protocol": "artistic: 20 contents x 40 styles at 512 px"},
        "photo/fid": {"protocol": "photo: 20 contents x 23 styles at 512 px"},
        "timing/seconds": {"protocol": "timing: one pair at 512 px on NVIDIA H100"},
    }

    def figures(*overrides):
        return paper_figures(
            load_recipe("sd15", [f"models.backbone={tmp_path}", *overrides]), scores
        )

    assert figures() == {"artistic/artfid": 28.707}
    assert figures("adapter.network.style_attention=separate") == {"artistic/artfid": 28.887}
    assert figures("evaluate.baseline=styleid") == {"artistic/artfid": 28.801}
    assert figures("adapter.rendering_share=0.5") == figures("evaluate.preset=default") == {}
    assert figures("method=ip-adapter") == paper_figures(load_recipe("smoke"), scores) == {}


def test_found_looks_among_all_styles_however_they_are_batched(
    folders, random_metrics, tmp_path, monkeypatch
):
    monkeypatch.setattr(scoring, "_BATCH_PIXELS", 1)
    picture(ord("a")).save("thefts/2_stylized_c.png")
    assert cli(*folders("thefts", "--metrics=found"))[0] == 0
    assert read_json(tmp_path / "thefts.json")["found"]["value"] == pytest.approx(5 / 6)


def test_a_protocols_scores_have_those_of_the_colour_transfer_baseline_beside_them(
    folders, tmp_path
):
    given = ["evaluate.artistic.content=content", "evaluate.artistic.style=style"]
    given += ["evaluate.metrics=[ssim]", "adapter.steps=1"]
    run(tmp_path / "run", *given)
    ours = read_json(tmp_path / "run/evaluate/metrics.json")["artistic/ssim"]
    assert "plain colour transfer" in (tmp_path / "run/report.html").read_text()
    run(tmp_path / "run", *given, "evaluate.baseline=colour-transfer", "--discard-stale")
    plain = read_json(tmp_path / "run/evaluate/metrics.json")["artistic/ssim"]
    assert ours["colour_transfer"] == pytest.approx(plain["value"], abs=2e-3)  # Those had 8 bits.
    assert abs(ours["value"] - plain["value"]) > 0.05
