"""Each metric against an independent answer."""

import hashlib
import itertools

import numpy as np
import open_clip
import pytest
import scipy.linalg
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from torchmetrics.functional.image import lpips
from torchvision.transforms.functional import normalize

from scadapter.configs.errors import UserError
from scadapter.data.imaging.pixels import to_tensor
from scadapter.models.loading.weight_files import WeightFile, read_tensors
from scadapter.models.metrics import scorers
from scadapter.models.metrics.catalogue import grid_mean
from scadapter.models.metrics.fid import art_inception, frechet_distance
from scadapter.pipelines.evaluation.scores import bootstrap
from tests.support import metric_weights
from tests.support.pictures import picture

FIRST, SECOND = (to_tensor(picture(seed, (64, 64)))[None] for seed in (1, 2))


def judged(judge, result, content, style):
    judge.eval()
    with torch.no_grad():
        return judge.result(result, judge.content(content), judge.style(style))


@given(st.integers(0, 999), st.integers(1, 12), st.integers(1, 3))
def test_fid_agrees_with_the_matrix_root(seed, width, repeats):
    rng = np.random.default_rng(seed)
    a, b = (
        rng.normal(size=(n, width)) @ rng.normal(size=(width, width)) + n / 50 for n in (90, 40)
    )
    one, two = (np.atleast_2d(np.cov(rows.T)) for rows in (a, np.tile(b, (repeats, 1))))
    root = scipy.linalg.sqrtm(one @ two).real
    expected = np.square(a.mean(0) - b.mean(0)).sum() + np.trace(one + two - 2 * root)
    ours = frechet_distance(torch.from_numpy(a), torch.from_numpy(b), repeats)
    assert ours == pytest.approx(expected, rel=1e-6)


@given(st.integers(0, 999), st.integers(2, 9), st.sampled_from([0.0, 1e-6, 1.0, 1e4]))
def test_fid_is_finite_and_not_negative_on_singular_covariances(seed, count, scale):
    rows = scale * torch.randn(count, 64, generator=torch.Generator().manual_seed(seed))
    assert 0 <= frechet_distance(rows.repeat(3, 1), rows, 3) <= 1e-10 * scale**2
    # For one distribution and twice its values: |mean|^2 + the trace of the covariance.
    expected = rows.double().mean(0).square().sum() + rows.double().var(0).sum()
    assert frechet_distance(2 * rows, rows) == pytest.approx(expected.item(), rel=1e-6)


def test_the_art_inception_loads_strictly(metric_files):
    weights = read_tensors(metric_files["inception"])
    real = {"Conv2d_1a_3x3.conv.weight", "Mixed_7c.branch_pool.bn.running_var", "fc2.bias"}
    assert {*real, "AuxLogits1.conv0.conv.weight", "AuxLogits2.fc.weight"} <= weights.keys()
    assert art_inception(weights)(torch.rand(1, 3, 80, 80)).shape == (1, 2048)
    art_inception({key: value for key, value in weights.items() if "fc" not in key})
    with pytest.raises(RuntimeError, match="Unexpected key"):
        art_inception(weights | {"fc.weight": torch.zeros(1)})
    del weights["Mixed_6a.branch3x3.conv.weight"]
    with pytest.raises(RuntimeError, match="Missing key"):
        art_inception(weights)


def test_lpips_is_torchmetrics_own_on_the_same_trunk(metric_files, monkeypatch):
    ours = judged(scorers.Lpips(metric_files), FIRST, SECOND, SECOND)["lpips"]
    trunk = lpips._get_tv_model_features("alexnet")
    weights = read_tensors(metric_files["alexnet"])
    trunk.load_state_dict({key.removeprefix("features."): value for key, value in weights.items()})
    monkeypatch.setattr(lpips, "_get_tv_model_features", lambda *_: trunk)
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")  # For torchmetrics' own heads.
    theirs = lpips.learned_perceptual_image_patch_similarity(2 * FIRST - 1, 2 * SECOND - 1)
    assert ours.item() == pytest.approx(theirs.item(), rel=1e-5)
    assert ours > 0


def test_gm_and_pd_by_hand(metric_files):
    layers = metric_weights.vgg()
    weights = load_file(metric_files["vgg"])
    layers.load_state_dict({key.removeprefix("features."): value for key, value in weights.items()})

    def features(pixels, depth):
        pixels = normalize(pixels, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
        return layers[:depth](pixels)[0].flatten(1).detach().numpy()

    grams = []
    for depth in (4, 9, 14, 21):
        a, b = features(FIRST, depth), features(SECOND, depth)
        grams.append(np.linalg.norm(a @ a.T - b @ b.T) / a.size)
    judge = scorers.Perceptual(metric_files)
    to_style, to_content = judged(judge, FIRST, FIRST, SECOND), judged(judge, FIRST, SECOND, FIRST)
    assert (to_style["gm"].item(), to_style["pd"].item()) == (
        pytest.approx(np.mean(grams), 1e-4),
        0,
    )
    distance = np.sqrt(np.square(a - b).mean())
    assert (to_content["gm"].item(), to_content["pd"].item()) == (0, pytest.approx(distance, 1e-4))


def test_the_aesthetic_score_is_five_linear_layers_on_the_unit_embedding(tmp_path, monkeypatch):
    vision = {"image_size": 64, "patch_size": 16, "layers": 1, "width": 8, "head_width": 4}
    text = {"context_length": 4, "vocab_size": 9, "width": 8, "heads": 2, "layers": 1}
    config = {"embed_dim": 6, "vision_cfg": vision, "text_cfg": text}
    monkeypatch.setitem(open_clip.factory._MODEL_CONFIGS, scorers.Aesthetic.ENCODER, config)
    clip = open_clip.CLIP(**config).eval()
    save_file(clip.state_dict(), tmp_path / "clip.safetensors")
    sizes = [6, 7, 5, 4, 3, 1]
    layers = [torch.nn.Linear(*pair) for pair in itertools.pairwise(sizes)]
    head = {}
    for number, layer in zip((0, 2, 4, 6, 7), layers, strict=True):
        head |= layer.state_dict(prefix=f"layers.{number}.")
    torch.save(head, tmp_path / "head.pth")
    judge = scorers.Aesthetic(
        {"clip": tmp_path / "clip.safetensors", "aesthetic": tmp_path / "head.pth"}
    )
    pixels = normalize(FIRST, open_clip.OPENAI_DATASET_MEAN, open_clip.OPENAI_DATASET_STD)
    expected = torch.nn.Sequential(*layers)(clip.encode_image(pixels, normalize=True))
    assert_close(judged(judge, FIRST, FIRST, FIRST)["aesthetic"], expected[0].detach())


def test_leak_is_0_for_results_that_ignore_the_reference_and_100_for_copies_of_it():
    styles = torch.eye(4)
    ignoring = torch.nn.functional.normalize(torch.rand(2, 1, 4), dim=-1).expand(2, 4, 4)
    assert_close(scorers.leak(ignoring, styles), torch.zeros(2, 4), atol=1e-4, rtol=0)
    assert_close(scorers.leak(styles.expand(2, 4, 4), styles), torch.full((2, 4), 100.0))


def test_an_interval_is_as_wide_as_the_styles_differ_however_many_contents_share_them():
    by_style = torch.randn(40, generator=torch.Generator().manual_seed(0))
    value, (low, high) = bootstrap(grid_mean(by_style.expand(20, 40)), 20, 40)
    assert low < value < high
    assert high - low == pytest.approx(2 * 1.96 * by_style.std().item() / 40**0.5, rel=0.15)


def test_weights_are_downloaded_once_and_never_taken_for_others(server, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    server.routes = {"/right.pth": b"right", "/wrong.pth": b"wrong"}
    digest = hashlib.sha256(b"right").hexdigest()
    right = WeightFile(f"{server.url}/right.pth", digest)
    assert right.locate().read_bytes() == right.locate().read_bytes() == b"right"
    assert server.hits["/right.pth"] == 1
    with pytest.raises(UserError, match="checksum is wrong"):
        WeightFile(f"{server.url}/wrong.pth", digest).locate()
    right.locate().write_bytes(b"swapped")
    with pytest.raises(UserError, match="SHA-256 differs"):
        right.locate()
