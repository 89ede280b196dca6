"""The learning score, the stop on divergence, and what a run says of itself."""

import math
import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from scadapter.configs.loading import load_recipe
from scadapter.data.storage.files import read_json, write_csv
from scadapter.pipelines.evaluation.scores import bootstrap
from scadapter.pipelines.reporting.verdict import judge_run
from scadapter.pipelines.runtime.run_files import list_checkpoints
from scadapter.pipelines.runtime.usage import read_usage
from scadapter.pipelines.stages.adapter import build_module
from scadapter.pipelines.training.callback import TrainingCallback
from scadapter.pipelines.training.validation import reference_gain, validation_losses
from tests.support.runs import QUIET, cli, context_of, refused, run
from tests.support.training import column


def test_the_gain_is_one_less_the_geometric_mean_of_the_ratios():
    figures = reference_gain([math.log(0.5), math.log(0.98)])
    error = 0.7 * math.log(0.98 / 0.5) / 2
    assert figures == pytest.approx({"reference_gain": 0.3, "reference_gain_error": error})


def test_a_shuffled_batch_differs_in_its_references_alone_and_none_has_its_style(smoke):
    module = build_module(context_of(smoke, "adapter"))
    samples = [one for one in module.validation_samples if one.style != "original"]
    right, wrong = (
        load(samples).consistency for load in (module.load_validation, module.load_shuffled)
    )
    for part in ("target", "draws", "content"):
        torch.testing.assert_close(getattr(right, part), getattr(wrong, part), atol=0, rtol=0)
    rows = module.held_out.renderings.rows
    colours = [module.held_out.without_latents(row.sample_id, 0)["colour"] for row in rows]
    for sample, reference in zip(samples, wrong.references, strict=True):
        (shown,) = (
            row for row, one in zip(rows, colours, strict=True) if one.equal(reference["colour"])
        )
        assert shown.style not in (sample.style, "original")
        assert shown.content != sample.content


@pytest.mark.parametrize(
    ("name", "weights"), [("smoke", "style_tokenizer.inner.weight"), ("stydiff", "exits")]
)
def test_an_adapter_that_cannot_see_its_reference_scores_0_and_one_that_can_does_not(
    name, weights, request
):
    module = build_module(context_of(request.getfixturevalue(name), "adapter"))
    gains = []
    with torch.no_grad():
        for size in (0, 1):
            for key, weight in module.adapter.named_parameters():
                if weights in key:
                    weight.copy_(size * torch.randn_like(weight))
            gains.append(validation_losses(module, module.adapter)["reference_gain"])
    assert abs(gains[0]) < 1e-6 < abs(gains[1])


@pytest.mark.parametrize(
    ("gain", "error", "setting", "level", "words"),
    [
        (0.1, 0.01, "seed=0", "good", "uses its style reference"),
        (0.1, 0.04, "seed=0", "bad", "raise adapter.steps"),
        (1e-5, 1e-7, "seed=0", "bad", "ignores its style reference"),
        (0, 0.01, "adapter.learning_rate=10", "bad", "adapter.learning_rate=10"),
        (0.1, 0.01, "adapter.drop_style=1", "bad", "adapter.drop_style=1"),
        (None, None, "seed=0", "open", "was not measured"),
    ],
)
def test_the_verdict_follows_the_score(gain, error, setting, level, words, copied):
    rows = [
        ("step", "loss_vanilla", "reference_gain", "reference_gain_error"),
        (12, 1, gain, error),
    ]
    write_csv(copied / "adapter/metrics.csv", rows)
    verdict = judge_run(load_recipe("smoke", [setting]), copied)
    assert verdict.level == level
    assert words in verdict.reason


def test_an_adapter_that_ignores_its_reference_is_shown_as_such_everywhere(smoke):
    said = run(smoke), cli("status", smoke)[1]
    card, report = (smoke / "export/README.md").read_text(), (smoke / "report.html").read_text()
    for text in (*said, card, report):
        assert "Verdict: bad. The adapter ignores its style reference." in text
        assert "passed the filter: warm 100%, violet 100%" in text
        assert f"({column(smoke, 'val_vanilla')[-1]:.3g} held out)" in text
        assert "Learning score at step 12" in text
    assert "retrieval_content" not in card
    assert "no better than chance" in card
    assert "no better than chance" in report
    assert report.count("<td>higher</td>") == 6


def test_a_run_that_diverges_stops_keeps_its_last_good_checkpoint_and_exports_nothing(
    untrained, monkeypatch
):
    after = TrainingCallback._after_step

    def ruining(callback):
        if callback.step == 6:  # A random UNet's output is bounded, whatever its adapter says.
            callback.module.backbone.unet.conv_out.weight.mul_(10)
        return after(callback)

    monkeypatch.setattr(TrainingCallback, "_after_step", ruining)
    message = refused(untrained, "adapter.steps=12")
    assert "diverged by step 8" in message
    assert "adapter.learning_rate=0.0001: lower it. The checkpoint of step 6 is kept" in message
    assert list(list_checkpoints(untrained / "adapter")) == [4, 6]
    assert not (untrained / "export").exists()
    assert (
        "Verdict: bad. The stage adapter failed. Training diverged" in cli("status", untrained)[1]
    )


def test_a_style_that_does_not_take_is_the_verdicts_cause(tmp_path):
    idle = [
        "styles.violet.lora_scale=0",
        "triplets.keep.min_style=null",
        "styles.paint=null",
        "styles.anime=null",
    ]
    code, output = cli("run", "smoke", "--out", tmp_path, QUIET, *idle)
    assert code == 1
    assert (
        "Verdict: bad. The stage triplets failed. Too few renderings in the style violet" in output
    )


def test_a_pilot_scales_what_it_measured_to_its_full_recipe(copied, tmp_path):
    (tmp_path / "full.yaml").write_text(
        "extends: smoke\nadapter: {steps: 12000}\nloras: {steps: 20}"
    )
    output = run(copied, f"scale_to={tmp_path}/full.yaml")
    factors = read_json(copied / "evaluate/scaling.json")
    assert factors["loras"][0] == pytest.approx(10)
    assert factors["triplets"] == factors["encode"] == [1, 1]
    assert 1 < factors["adapter"][0] < 1000  # Its start does not grow.
    hours = factors["adapter"][0] * read_usage(copied / "adapter").seconds / 3600
    assert re.search(rf"^adapter( +[\d.]+){{3}} +0.00 +{hours:.2f} ", output, re.M)
    assert "full: GPU-hours" in (copied / "report.html").read_text()
    assert "other stages" in refused(copied, "scale_to=stydiff")


def test_metrics_without_a_protocol_are_said_to_be_missing(copied):
    assert "evaluate.metrics are not computed" in run(copied, "evaluate.metrics=[ssim]")
    assert "evaluate.metrics are not computed" in (copied / "report.html").read_text()


@given(st.lists(st.booleans(), min_size=2, max_size=12))
def test_a_shares_interval_lies_within_0_and_1(hits):
    value, (low, high) = bootstrap(
        lambda rows: torch.tensor(hits)[rows].double().mean().item(), len(hits)
    )
    assert 0 <= low <= high <= 1
    assert value == pytest.approx(sum(hits) / len(hits))
