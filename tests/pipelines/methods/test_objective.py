"""Eq. 9 to 11 on a real training batch, against a calculation from the cache and the weights."""

import torch
from safetensors.torch import load_file
from torch.testing import assert_close
from torch.utils.data import default_collate

from scadapter.models.scadapter.attention import ImagePrompt
from scadapter.pipelines.stages.adapter import build_module
from tests.support.runs import context_of

FREQUENT_DROPS = "adapter.drop_content=0.3", "adapter.drop_style=0.3"


def is_telling(batch):
    """It has both terms, a partial strength, and samples with and without each drop."""
    if not batch.consistency:
        return False
    drops = [
        part.draws[f"drop_{role}"]
        for part in batch.by_term.values()
        for role in ("content", "style")
    ]
    partial = (batch.consistency.omega < 1) & ~batch.consistency.draws["drop_style"]
    return partial.any() and all(0 < one.sum() < len(one) for one in drops)


def by_hand(module, run, batch, content, reference, omega):
    """The mean of |noise - UNet(z_t, t, prompt, C(I_C), CSAdaIN(S(I_S), S(I_C)))|^2."""
    adapter, pipe, draws = module.adapter, module.backbone.pipe, batch.draws
    projectors = load_file(run / "extractor/projectors.safetensors")

    def c(image):
        return image["grey"] @ projectors["tuned"]

    def style_tokens(image):
        s = image["colour"] @ projectors["pretrained"] - c(image)  # Eq. 1
        tokens = adapter.style_tokenizer(s * ~draws["drop_style"][:, None])
        std = (tokens.var(1, correction=0, keepdim=True) + 1e-5).sqrt()
        return tokens, tokens.mean(1, keepdim=True), std

    (s1, mean1, std1), (_, mean2, std2) = style_tokens(reference), style_tokens(content)
    w = omega.view(-1, 1, 1)
    blended = (w * std1 + (1 - w) * std2) * (s1 - mean1) / std1 + w * mean1 + (1 - w) * mean2
    content_tokens = adapter.content_tokenizer(c(content) * ~draws["drop_content"][:, None])
    prompt = ImagePrompt(adapter.content(content_tokens), adapter.style(blended))

    mean, std = batch.target["moments"].float().chunk(2, 1)
    steps = (1000 * draws["time"]).long()
    signal = pipe.scheduler.alphas_cumprod[steps].view(-1, 1, 1, 1)
    noisy = signal.sqrt() * (mean + std * draws["posterior_noise"])
    noisy = noisy + (1 - signal).sqrt() * draws["noise"]
    text = pipe.text_encoder(batch.prompts.ids[0])[0]
    predicted = pipe.unet(noisy, steps, text, cross_attention_kwargs={"image_prompt": prompt})
    return (predicted.sample - draws["noise"]).square().mean()


@torch.no_grad()
def test_eq_9_to_11_on_a_training_batch(smoke):
    module = build_module(context_of(smoke, "adapter", "adapter.steps=500", *FREQUENT_DROPS))
    module.adapter.load_state_dict(load_file(smoke / "adapter/weights.safetensors"))
    batch = next(filter(is_telling, (module.load(step, range(4)) for step in range(500))))
    vanilla, triplet = batch.vanilla, batch.consistency
    image, references = (
        vanilla.target,
        default_collate(
            [{key: one[key] for key in ("colour", "grey")} for one in triplet.references]
        ),
    )
    eq_9 = by_hand(module, smoke, vanilla, image, image, torch.ones(4))
    eq_10 = by_hand(module, smoke, triplet, triplet.content, references, triplet.omega)

    ours = module.training_step(batch)
    assert_close(ours["vanilla"], eq_9, atol=1e-6, rtol=0)
    assert_close(ours["consistency"], eq_10, atol=1e-6, rtol=0)
    assert_close(ours["loss"], eq_9 + 0.1 * eq_10, atol=1e-6, rtol=0)
    alone = module.training_step(batch._replace(consistency=None))
    assert_close(alone["loss"], eq_9, atol=1e-6, rtol=0)
