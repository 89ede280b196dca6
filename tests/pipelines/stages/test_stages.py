"""`loras`, `triplets`, `encode`, `extractor` and `evaluate`."""

import base64
import io
import re
import shutil

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from sklearn.linear_model import Ridge

from scadapter.configs.locations import local_path
from scadapter.configs.training import ExtractorConfig
from scadapter.data.datasets.reader import unpack
from scadapter.data.datasets.renderings import Rendering, Renderings
from scadapter.data.imaging.filters import FILTERS
from scadapter.data.imaging.pixels import to_image, to_tensor
from scadapter.data.seeds import derive_seed
from scadapter.data.sources.folder import list_folder
from scadapter.data.storage.files import read_json
from scadapter.data.storage.shards import Shards
from scadapter.models.diffusion.sampling import make_control_images
from scadapter.models.scadapter.clip import ClipFeatures
from scadapter.pipelines.runtime.run_files import read_counts
from scadapter.pipelines.stages.extractor import (
    ExtractorModule,
    RegressionData,
    fit_projector,
    make_pairs,
)
from scadapter.pipelines.standins import DEMO, ensure_standins
from scadapter.pipelines.training.loss_scale import LossScale
from tests.support.pictures import distance, fill_folder
from tests.support.runs import TINTS, cli, context_of, modified_times, refused, run

LORA = "pytorch_lora_weights.safetensors"


def records(folder, stage="triplets", group="renderings"):
    shards = Shards(folder / stage)
    return {
        meta["key"]: shards.read(sample_id)
        for sample_id, meta in shards.scan(shards.catalogue(group))
    }


def test_each_style_says_where_its_lora_came_from(smoke):
    styles = read_counts(smoke, "loras")["styles"]
    origins = {name: style["origin"] for name, style in styles.items()}
    assert origins == {"warm": "filter", "violet": "trained", "paint": "trained", "anime": "prompt"}


def test_loras_load_from_a_file_train_on_a_folder_or_fall_back_and_say_so(smoke, tmp_path):
    own = [f"styles.own.examples={fill_folder(tmp_path / 'examples', 3)}"]
    given = [f"styles.given.lora={smoke / 'loras/violet'}", "styles.given.prompt=violet"]
    output = run(tmp_path / "run", "--until", "loras", *own, *given)
    styles = read_counts(tmp_path / "run", "loras")["styles"]
    assert (styles["own"], styles["given"]["origin"]) == (
        {"origin": "trained", "examples": 3},
        "loaded",
    )
    assert "anime: 0 examples found and 2 needed, so its prompt alone" in output


def test_a_lora_for_another_backbone_or_none_at_all_is_refused(smoke_xl, tmp_path):
    save_file({"weight": torch.zeros(1)}, tmp_path / "other.safetensors")
    for path in (smoke_xl / "loras/violet" / LORA, tmp_path / "other.safetensors"):
        given = ["styles.given.prompt=a", f"styles.given.lora={path}", "--discard-stale"]
        assert "is not a LoRA for" in refused(tmp_path / "run", "--until", "loras", *given)
        assert (tmp_path / "run/loras/violet" / LORA).exists()


def test_a_trained_lora_gives_its_look_and_the_rendering_is_diffusers_own(tmp_path):
    settings = ["resolution=64"]
    settings += ["curate.limit=24", "curate.held_out=2", "curate.picks.photos=4", "loras.steps=40"]
    settings += ["triplets.keep.min_style=-9", "triplets.partial_share=0"]
    run(tmp_path / "run", "--until", "triplets", *settings, recipe=TINTS)
    rendered = records(tmp_path / "run")
    key = next(key for key in rendered if key.endswith("violet"))
    original, result = rendered[key.replace("violet", "original")].image(), rendered[key].image()
    wanted = to_image(FILTERS["violet"](to_tensor(original)))
    assert distance(result, wanted) < 0.5 * distance(result, original)

    pipe = diffusers.StableDiffusionControlNetImg2ImgPipeline.from_pretrained(
        DEMO / "backbone", controlnet=diffusers.ControlNetModel.from_pretrained(DEMO / "controlnet")
    ).to(torch.float32)
    pipe.load_lora_weights(tmp_path / "run/loras/violet")
    stock = pipe(
        "sks style",
        original,
        make_control_images(to_tensor(original)[None], "tile"),
        strength=1,
        num_inference_steps=4,
        guidance_scale=1,
        controlnet_conditioning_scale=1.0,
        generator=torch.Generator().manual_seed(derive_seed(0, "render", key)),
    )
    assert distance(result, stock.images[0]) < 3  # Two JPEG encodings lie between them.


def test_a_lora_survives_fp16_overflow_and_stops_on_a_non_finite_loss(tmp_path, monkeypatch):
    monkeypatch.setattr(LossScale, "INITIAL", 2.0**40)
    run(tmp_path / "half", "--until", "loras", "trainer.precision=fp16")
    assert all(
        w.isfinite().all() for w in load_file(tmp_path / "half/loras/violet" / LORA).values()
    )
    message = refused(tmp_path / "wild", "loras.learning_rate=1e30", "loras.steps=4")
    assert "A LoRA's loss is not finite" in message
    assert [path.name for path in (tmp_path / "wild/loras").glob("*/style.json")] == ["style.json"]


def test_renderings_do_not_depend_on_batches_workers_or_parts(smoke, tmp_path):
    settings = ["trainer.batch_size=1", "trainer.workers=1"]
    run(tmp_path, "--until", "loras")
    for part in ("1/2", "0/2"):
        run(tmp_path, "--only", "triplets", "--part", part, *settings)
        assert not (tmp_path / "triplets/manifest.json").exists()
    made = modified_times(tmp_path / "triplets/index")
    run(tmp_path, "--only", "triplets")
    assert modified_times(tmp_path / "triplets/index") == made
    ours, theirs = records(tmp_path), records(smoke)
    assert ours.keys() == theirs.keys()
    assert max(distance(ours[key].image(), theirs[key].image()) for key in ours) < 1


def test_a_rendering_records_its_strength_and_names_no_medium(smoke):
    rendered = records(smoke)
    assert {record.meta["strength"] for record in rendered.values()} == {0.4, 0.7, 1}
    assert not any(re.search("painting|image", r.meta["caption"]) for r in rendered.values())
    for key in (key for key in rendered if key.endswith("warm")):
        plain, strength = (
            to_tensor(rendered[key[:-4] + "original"].image()),
            rendered[key].meta["strength"],
        )
        expected = to_image(plain + strength * (FILTERS["warm"](plain) - plain))
        assert distance(rendered[key].image(), expected) < 4


def test_thresholds_that_the_recipe_sets_decide_on_both_sides(untrained):
    metas = [
        record.meta for record in records(untrained).values() if record.meta["style"] == "paint"
    ]
    structure = sorted(meta["structure_score"] for meta in metas)[1]
    gain = sorted(meta["style_score"] / meta["strength"] for meta in metas)[3] - 1e-9
    settings = [f"styles.paint.min_structure={structure}", f"triplets.keep.min_style={gain}"]
    cli("run", untrained, "--only=triplets", "--discard-stale", *settings)
    rejected = read_json(untrained / "triplets/rejected.json")["rejected"]
    verdicts = [rejected.get(meta["key"], "kept") for meta in metas]
    for meta, verdict in zip(metas, verdicts, strict=True):
        styled = "kept" if meta["style_score"] >= gain * meta["strength"] else "no_style"
        assert verdict == ("lost_content" if meta["structure_score"] < structure else styled)
    assert set(verdicts) == {"kept", "no_style", "lost_content"}


def test_other_thresholds_render_and_encode_nothing_again(copied):
    kept = modified_times(copied / "triplets/index") | modified_times(copied / "encode")
    assert "Too few renderings" in refused(
        copied, "styles.paint.min_structure=2", "--discard-stale"
    )
    scores = [r.meta["structure_score"] for k, r in records(copied).items() if k.endswith("paint")]
    run(copied, f"styles.paint.min_structure={sorted(scores)[2]}", "--until", "extractor")
    assert kept.items() <= modified_times(copied).items()
    assert len(read_json(copied / "triplets/rejected.json")["rejected"]) == 2
    assert read_counts(copied, "extractor")["pairs"] == (8 * 5 - 2) * 2


def test_a_reference_is_always_another_image_in_the_full_style(smoke):
    renderings = Renderings(Shards(smoke / "encode"), "renderings")
    for target in renderings.targets:
        references = {renderings.reference(target, draw) for draw in range(100)}
        full = {row for row in renderings.rows if row.style == target.style and row.strength == 1}
        assert references == full - {target}
        triplet = renderings.triplet(target, 0)
        assert triplet.content == renderings.get(target.content, "original").sample_id
        assert triplet.omega == target.strength


def test_the_cache_holds_diffusers_own_posterior(smoke):
    vae = diffusers.AutoencoderKL.from_pretrained(local_path("standin:tiny-sd15/backbone/vae"))
    key, picture = next(iter(records(smoke).items()))
    posterior = vae.encode(to_tensor(picture.image())[None] * 2 - 1).latent_dist
    expected = torch.cat([posterior.mean, posterior.std], 1) * vae.config.scaling_factor
    cached = unpack(records(smoke, "encode")[key])["moments"]
    torch.testing.assert_close(cached[:1].float(), expected, atol=1e-3, rtol=1e-3)
    assert not torch.equal(cached[0], cached[1])


def test_a_vae_that_gives_nan_is_refused_where_it_arises(tmp_path):
    ensure_standins(["standin:tiny-sd15"])
    vae = shutil.copytree(local_path("standin:tiny-sd15/backbone/vae"), tmp_path / "vae")
    weights = load_file(vae / "diffusion_pytorch_model.safetensors")
    weights["quant_conv.bias"] *= torch.nan
    save_file(weights, vae / "diffusion_pytorch_model.safetensors")
    filters_only = [f"styles.{name}=null" for name in ("violet", "paint", "anime")]
    assert "VAE gave non-finite" in refused(tmp_path / "run", f"models.vae={vae}", *filters_only)


def test_the_target_is_the_mean_over_full_strength_variants():
    rows = [("a", "x", 1), ("a", "y", 1), ("a", "z", 0.4), ("b", "x", 1)]
    renderings = object.__new__(Renderings)
    renderings.rows, renderings.contents = [Rendering(None, *row, "") for row in rows], ["a", "b"]
    colour = torch.tensor([1.0, 3.0, 100.0, 7.0]).view(4, 1, 1)
    pairs = make_pairs(renderings, ClipFeatures(colour, -colour), torch.tensor([[10.0]]))
    assert pairs.target.flatten().tolist() == [20, 20, 20, 70]
    assert pairs.grey.flatten().tolist() == [-1, -3, -100, -7]


def test_ridge_matches_scikit_learn_and_descent_approaches_it(smoke):
    torch.manual_seed(0)
    grey, pretrained = 3 * torch.randn(400, 10), torch.randn(10, 6)
    target = grey @ (pretrained + 0.3 * torch.randn(10, 6)) + torch.randn(400, 6)
    pairs = RegressionData(grey, target, torch.arange(400) % 5 == 0)

    def fit(**settings):
        module = ExtractorModule(
            pretrained, ExtractorConfig(ridge=(1000, 0.2), batch_size=50, **settings)
        )
        tuned = fit_projector(context_of(smoke, "extractor"), module, pairs)
        assert module.ridge == 0.2
        return tuned

    solved = fit()
    ridge = Ridge(alpha=0.2 * grey.square().mean().item() * 400, fit_intercept=False)
    change = ridge.fit(grey.double(), (target - grey @ pretrained).double()).coef_.T
    np.testing.assert_allclose(solved - pretrained, change, atol=1e-5)
    gaps = [(fit(solver="descent", epochs=n, learning_rate=0.01) - solved).norm() for n in (3, 50)]
    assert gaps[1] < 0.01 * (solved - pretrained).norm() < gaps[0]


def test_the_report_is_self_contained_and_keeps_text_as_text(copied):
    hostile = "wandb.project=</pre><script>alert(1)</script>"
    (copied / "evaluate/manifest.json").unlink()
    run(copied, hostile)
    page = (copied / "report.html").read_text()
    assert "<script" not in page
    assert "&lt;script&gt;alert(1)" in page
    assert "not the paper" in page
    sources = re.findall(r'src="([^"]*)"', page)
    pictures = [Image.open(io.BytesIO(base64.b64decode(one.partition(",")[2]))) for one in sources]
    assert [picture.format for picture in pictures] == ["JPEG", "JPEG", "PNG", "JPEG"]
    scores = read_json(copied / "evaluate/metrics.json")
    assert scores["right_look"]["n"] == 10
    assert all(score.keys() >= {"value", "n", "method"} for score in scores.values())


@pytest.mark.parametrize(("recipe", "count"), [("demo-long", 16), ("demo", 6)])
def test_the_demos_backbone_never_saw_a_held_out_photo_and_all_are_credited(
    recipe, count, tmp_path
):
    run(
        tmp_path,
        "--only",
        "curate",
        "models.clip=standin:tiny-clip",
        "curate.picks.zero_shot=false",
        recipe=recipe,
    )
    held_out = {record.meta["name"] for record in records(tmp_path, "curate", "heldout").values()}
    photos = {row["name"] for row in list_folder(DEMO / "photos")}
    assert len(held_out) == count
    assert held_out <= photos - set(read_json(DEMO / "trained_on.json"))
    assert photos == {
        line.partition(",")[0] for line in (DEMO / "credits.csv").read_text().splitlines()[1:]
    }
