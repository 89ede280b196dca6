import functools
import os
import shutil
import signal

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from scadapter.configs.loading import load_recipe
from scadapter.data.storage.files import read_json
from scadapter.models.stydiff.config import STYDIFF_TERMS
from scadapter.models.stydiff.objective import (
    StyDiffObjective,
    content_loss,
    element_loss,
    style_loss,
)
from scadapter.pipelines.commands.ablation import plan_ablation
from scadapter.pipelines.evaluation.scoring import GridScorer
from scadapter.pipelines.runner import signatures
from scadapter.pipelines.runtime import stopping
from scadapter.pipelines.runtime.run_files import read_counts
from scadapter.pipelines.stages.adapter import build_module
from tests.support import runs, wandb_files
from tests.support.runs import cli, context_of, weight_gap
from tests.support.training import ONLY, TWO_ZERO_RANKS, assert_same_training, column, stopped_at

RECIPE = "stydiff-smoke"
run = functools.partial(runs.run, recipe=RECIPE)


@pytest.fixture
def paired(stydiff, tmp_path):
    """A run that is finished up to `pairs`."""
    later = shutil.ignore_patterns("adapter", "export", "evaluate")
    return shutil.copytree(stydiff, tmp_path / "run", ignore=later)


def trained(folder, *overrides):
    """The module with its trained weights, since its last layers start at zero, and a batch."""
    module = build_module(context_of(folder, "adapter", *overrides))
    module.adapter.load_state_dict(load_file(folder / "adapter/weights.safetensors"))
    return module, module.load(0, range(4))


@pytest.mark.parametrize("term", STYDIFF_TERMS)
def test_each_term_sends_a_gradient_to_every_trained_weight(stydiff, term):
    module, batch = trained(stydiff, "stydiff.texture=1")
    module.sample_losses(module.adapter, batch, True)[term].mean().backward()
    assert [name for name, w in module.named_parameters() if not w.grad.any()] == []
    objective = module.objective
    frozen = (objective.encoder, objective.vdvae, module.backbone.unet, module.backbone.pipe.vae)
    assert all(weight.grad is None for network in frozen for weight in network.parameters())


def test_the_total_weighs_each_term_by_its_own_letter(stydiff):
    weights = {"alpha": 2, "beta": 3, "gamma": 5, "delta": 7, "texture": 11}
    module, batch = trained(stydiff, *(f"stydiff.{key}={value}" for key, value in weights.items()))
    t = module.training_step(batch)
    expected = 2 * t["content"] + 3 * t["style"] + 5 * t["element"] + 7 * t["diffusion"]
    assert_close(t["loss"], expected + 11 * t["texture"])


def by_hand(module, pixels, draws, times, residuals):
    """The noised latents, their share of signal, and what the UNet makes of them."""
    pipe, steps = module.backbone.pipe, (1000 * times).long()
    assert pipe.scheduler.config.prediction_type == "epsilon"
    posterior = pipe.vae.encode(2 * pixels - 1).latent_dist
    latents = posterior.mean + posterior.std * draws["posterior_noise"]
    signal = pipe.scheduler.alphas_cumprod[steps].view(-1, 1, 1, 1)
    noisy = signal.sqrt() * latents * pipe.vae.config.scaling_factor
    noisy = noisy + (1 - signal).sqrt() * draws["noise"]
    text = pipe.encode_prompt([""] * len(pixels), "cpu", 1, False)[0]
    *down, middle = residuals
    added = {"down_block_additional_residuals": down, "mid_block_additional_residual": middle}
    return noisy, signal, pipe.unet(noisy, steps, text, **added).sample


@torch.no_grad()
def test_eq_8_rebuilds_one_of_the_pair_from_its_recoloured_copy(stydiff):
    module, batch = trained(stydiff)
    assert set(batch.rebuilds_style.tolist()) == {False, True}
    target = torch.where(batch.rebuilds_style.view(-1, 1, 1, 1), batch.style, batch.content)
    assert (target - batch.recoloured).abs().mean((1, 2, 3)).min() > 0.02
    encode, draws = module.encoder, batch.target_draws
    residuals = module.adapter(encode(batch.recoloured, True, False), encode(target, False, True))
    noise = by_hand(module, target, draws, draws["time"], residuals)[2]
    expected = (noise - draws["noise"]).square().mean((1, 2, 3))
    ours = module.sample_losses(module.adapter, batch, True)["diffusion"]
    assert_close(ours, expected, atol=1e-6, rtol=0)


@torch.no_grad()
def test_x_output_is_the_decoded_prediction_of_the_clean_latents(stydiff, monkeypatch):
    module, batch = trained(stydiff, "stydiff.min_noise=0.5")
    encode, vae = module.encoder, module.backbone.pipe.vae
    residuals = module.adapter(encode(batch.content, True, False), encode(batch.style, False, True))
    times = 0.5 + 0.5 * batch.draws["time"]
    noisy, signal, noise = by_hand(module, batch.content, batch.draws, times, residuals)
    clean = (noisy - (1 - signal).sqrt() * noise) / signal.sqrt()
    expected = vae.decode(clean / vae.config.scaling_factor).sample / 2 + 0.5
    monkeypatch.setattr(StyDiffObjective, "on_latents", lambda _, output, __: {"content": output})
    output = module.sample_losses(module.adapter, batch, True)["content"]
    assert_close(output, expected, atol=1e-4, rtol=0)


@torch.no_grad()
def test_eq_6_7_and_9_each_compare_the_output_with_the_right_image(stydiff):
    module, batch = trained(stydiff)
    objective, output = module.objective, batch.recoloured
    ours, content, style = (
        objective.vdvae.two_scales(pixels, batch.draws["corners"], objective.settings.layers)
        for pixels in (output, batch.content, batch.style)
    )
    expected = {
        "content": content_loss(ours, content),
        "style": style_loss(ours, style),
        "element": element_loss(ours, content, style),
    }
    assert_close(objective.on_latents(output, batch), expected, atol=0, rtol=1e-4)


@torch.no_grad()
def test_training_starts_from_the_plain_backbone(stydiff):
    module = build_module(context_of(stydiff, "adapter"))
    described = module.encoder(module.load(0, range(1)).content, True, True)
    assert not any(residual.any() for residual in module.adapter(described, described))


def test_it_resumes_exactly(stydiff, paired, monkeypatch):
    stopped_at(paired, 5, monkeypatch, recipe=RECIPE)
    run(paired, *ONLY)
    assert weight_gap(paired, stydiff) == 0
    assert_same_training(paired, stydiff)


def test_a_validation_that_is_cut_short_is_not_replaced_by_an_older_one(
    stydiff, paired, monkeypatch
):
    stopped_at(paired, 12, monkeypatch, recipe=RECIPE, code=0)
    assert weight_gap(paired, stydiff) == 0
    assert "val_style" in read_counts(stydiff, "adapter").keys() - read_counts(paired, "adapter")


def test_the_doctor_knows_its_cost_and_finds_a_vdvae_that_is_none(tmp_path):
    code, output = cli("doctor", RECIPE, "--out", tmp_path / "run")
    assert (code, "about 2.73 GFLOP" in output) == (0, True), output
    (tmp_path / "model.th").write_text("<html>Please log in</html>")
    code, output = cli(
        "doctor", RECIPE, "--out", tmp_path / "run", f"models.vdvae={tmp_path}/model.th"
    )
    assert (code, "model.th is damaged" in output) == (1, True), output


def test_it_goes_on_under_two_deepspeed_ranks(stydiff, paired, monkeypatch):
    stopped_at(paired, 3, monkeypatch, recipe=RECIPE)
    run(paired, *ONLY, *TWO_ZERO_RANKS, "trainer.batch_size=1")
    assert_same_training(paired, stydiff)


def test_workers_and_checkpointing_change_nothing(stydiff, paired):
    run(paired, *ONLY, "trainer.workers=1", "trainer.gradient_checkpointing=true")
    assert_same_training(paired, stydiff)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_follows_fp32(stydiff, paired, precision):
    run(paired, *ONLY, "adapter.steps=3", f"trainer.precision={precision}")
    for name in ("loss_diffusion", "loss_element"):
        assert column(paired, name) == pytest.approx(column(stydiff, name)[:3], rel=0.1)


def test_the_compiled_unet_is_one_graph_with_eagers_gradients(stydiff):
    gradients = []
    for compiles in (False, True):
        module, batch = trained(stydiff, "trainer.gradient_checkpointing=true")
        if compiles:
            module.backbone.compile_training(backend="aot_eager")
        module.training_step(batch)["loss"].backward()
        gradients.append([weight.grad for weight in module.parameters()])
    assert_close(*gradients, atol=1e-6, rtol=1e-3)


def test_sdxl_a_controlnet_and_wandb_need_only_their_settings(paired):
    models = [
        "models.backbone=standin:tiny-sdxl/backbone",
        "models.tile=standin:tiny-sdxl/controlnet",
    ]
    sampling = ["sampling.control=tile", "sampling.guidance=2"]
    run(paired, *models, *sampling, "adapter.steps=2", "wandb.mode=offline")
    assert read_json(paired / "evaluate/metrics.json")["test/ssim"]["n"] == 4
    (attempt,) = wandb_files.attempts(paired)["adapter"]
    logged = {key for row in wandb_files.history(attempt) for key in row}
    assert logged >= {"loss_content", "loss_style", "loss_element", "loss_diffusion", "val_style"}


def test_the_papers_ablations_share_their_images(tmp_path):
    ablation = plan_ablation(load_recipe("stydiff"), tmp_path, None, [], 1)
    made = [stage.name for _, stages in ablation.work() for stage in stages]
    assert (made.count("curate"), made.count("pairs")) == (1, 1)
    weights = {t.variant: tuple(t.recipe.options.weights.values()) for t in ablation.trials}
    assert weights["full"] == (1, 1, 1, 1, 0)
    for number, term in enumerate(STYDIFF_TERMS[:4]):
        assert weights[f"no-{term}"] == tuple(n not in (number, 4) for n in range(5))


def test_variants_train_other_weights_and_end_in_one_table(paired, monkeypatch):
    reads, read = [], signatures._read_source
    monkeypatch.setattr(signatures, "_read_source", lambda given: reads.append(1) or read(given))
    variants = ["full", "gram", "no-diffusion", "texture", "adain"]
    settings = ["adapter.steps=2", "--seeds=1", f"--variants={','.join(variants)}"]
    code, output = cli("ablate", RECIPE, "--out", paired, *settings)
    assert code == 0, output
    assert all(f"| {variant} | 1 |" in output for variant in variants)
    assert "timing/seconds" in output
    assert len(reads) == 1
    for variant in variants[1:4]:
        assert weight_gap(paired, paired / "ablation" / variant / "seed-0") > 1e-6
    (attempt,) = wandb_files.attempts(paired)["ablation"]
    assert any(key.startswith("ablation") for row in wandb_files.history(attempt) for key in row)


def test_scoring_goes_on_from_the_content_at_which_it_was_stopped(stydiff, tmp_path, monkeypatch):
    folder, looked, look = shutil.copytree(stydiff, tmp_path / "run"), [], GridScorer._extract_row
    (folder / "evaluate/manifest.json").unlink()

    def signalling(scorer, content, *others):
        looked.append(content)
        if len(looked) == 1:
            os.kill(os.getpid(), signal.SIGUSR1)
        return look(scorer, content, *others)

    monkeypatch.setattr(GridScorer, "_extract_row", signalling)
    assert cli("run", RECIPE, "--out", folder, runs.QUIET)[0] == stopping.EXIT_CODE
    run(folder)
    assert len(looked) == 2 * len(set(looked)) == 4  # Once more each, for colour transfer.
    ours, straight = (
        read_json(f / "evaluate/metrics.json")["test/ssim"] for f in (folder, stydiff)
    )
    assert ours == straight
    assert not (folder / "evaluate/scored").exists()
