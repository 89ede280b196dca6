"""The paper's equations against calculations by hand."""

import math

import numpy as np
import pytest
import torch
from diffusers.models.attention_processor import Attention
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import instance_norm
from torch.testing import assert_close

from scadapter.configs.training import NetworkConfig
from scadapter.configs.triplets import TripletsConfig
from scadapter.models.metrics.plain import nearest_style, retrieval_rate, structure_similarity
from scadapter.models.scadapter.adapter import Condition, SCAdapter
from scadapter.models.scadapter.attention import (
    ImagePrompt,
    ImagePromptProcessor,
    KeyValue,
    kvs_attention,
)
from scadapter.models.scadapter.clip import ClipFeatures
from scadapter.models.scadapter.csadain import csadain
from scadapter.models.scadapter.extractors import Extractors
from scadapter.pipelines.standins.architectures import tiny_sd15

seeds, shares = st.integers(0, 1000), st.floats(0, 1)


def normal(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def test_eq_1_subtracts_the_grey_content_from_the_colour_embedding():
    extractors = Extractors(torch.tensor([[1.0], [2.0]]), torch.tensor([[3.0], [-1.0]]))
    features = ClipFeatures(colour=torch.tensor([[4.0, 5.0]]), grey=torch.tensor([[2.0, 1.0]]))
    assert (extractors.content(features).item(), extractors.style(features).item()) == (5, 14 - 5)


@pytest.mark.parametrize(
    ("omega", "expected"),
    [
        (0.75, [[-0.25, 8.5], [3.25, 1.5]]),  # Means 1.5 and 5; deviations 1.75 and 3.5.
        # Means 0.2 and 2.4; deviations 3.7 and 2.2. A quarter of the way through the fade, the
        # second channel's normalised tokens are -0.5 and 0.5.
        (0.1, [[-3.5, 1.3], [3.9, 3.5]]),
    ],
)
def test_eq_2_to_4_by_hand_as_the_adapter_applies_them(omega, expected):
    reference = torch.tensor([[1.0, 10.0], [3.0, 2.0]])  # Means 2 and 6; deviations 1 and 4.
    own = torch.tensor([[-4.0, 0.0], [4.0, 4.0]])  # Means 0 and 2; deviations 4 and 2.
    adapter = SCAdapter(tiny_sd15().unet, 2, NetworkConfig())
    adapter.style_tokenizer = adapter.style = torch.nn.Identity()  # Tokens in, and tokens out.
    styles = own[None], reference[None, None], torch.ones(1, 1), torch.tensor([omega])
    result = adapter(Condition(torch.zeros(1, 2), *styles)).style
    assert_close(result[0], torch.tensor(expected), atol=1e-4, rtol=0)


@given(seeds)
def test_omega_1_gives_the_references_tokens_and_omega_0_the_contents(seed):
    reference, own = normal(seed, 1, 1, 8, 3), 2 * normal(seed + 1, 1, 8, 3) + 1
    assert_close(csadain(reference, torch.ones(1, 1), own, torch.ones(1)), reference[0])
    assert_close(csadain(reference, torch.ones(1, 1), own, torch.zeros(1)), own)


@given(seeds)
def test_the_fade_leaves_the_weakest_trained_strength_as_eq_2_has_it(seed):
    reference, own = normal(seed, 1, 1, 8, 3), normal(seed + 1, 1, 8, 3)
    weakest = torch.tensor([min(TripletsConfig().partial_strengths)])
    result = csadain(reference, torch.ones(1, 1), own, weakest)
    assert_close(instance_norm(result.mT), instance_norm(reference[0].mT), atol=1e-3, rtol=0)


@given(seeds, shares, shares)
def test_the_order_of_references_does_not_matter(seed, weight, omega):
    references, own = normal(seed, 1, 2, 4, 3), normal(seed + 1, 1, 4, 3)
    weights, omega = torch.tensor([[weight, 1 - weight]]), torch.tensor([omega])
    swapped = csadain(references.flip(1), weights.flip(1), own, omega)
    assert_close(csadain(references, weights, own, omega), swapped)


@pytest.mark.parametrize("strength", [1.0, 0.5, 3.0])
def test_kvs_is_one_softmax_whose_style_share_the_strength_multiplies(strength):
    text = KeyValue(torch.tensor([[[0.0]]]), torch.tensor([[[10.0]]]))
    style = KeyValue(torch.tensor([[[math.log(3)]]]), torch.tensor([[[2.0]]]))
    result = kvs_attention(torch.ones(1, 1, 1), text, style, 1, strength)
    assert result.item() == pytest.approx((10 + 3 * strength * 2) / (1 + 3 * strength))


@pytest.mark.parametrize("role", ["style", "content"])
def test_eq_5_to_8_and_the_content_branch_against_numpy(role):
    torch.manual_seed(0)
    layer = Attention(
        6, cross_attention_dim=5, heads=2, dim_head=3, processor=ImagePromptProcessor("it")
    )
    z, prompt, tokens = normal(1, 7, 6), normal(2, 4, 5), normal(3, 2, 5)
    new_k, new_v = normal(4, 5, 6), normal(5, 5, 6)
    pair = {"it": KeyValue((tokens @ new_k)[None], (tokens @ new_v)[None])}
    image_prompt = ImagePrompt({}, pair) if role == "style" else ImagePrompt(pair, {})
    result = layer(z[None], prompt[None], image_prompt=image_prompt)

    def attention(q, k, v):
        heads = []
        for head in (slice(0, 3), slice(3, 6)):
            weights = np.exp(q[:, head] @ k[:, head].T / np.sqrt(3))
            heads.append(weights / weights.sum(1, keepdims=True) @ v[:, head])
        return np.hstack(heads)

    w = {name: value.numpy().T for name, value in layer.state_dict().items()}
    q, k, v = z.numpy() @ w["to_q.weight"], *(prompt.numpy() @ w[f"to_{x}.weight"] for x in "kv")
    image_k, image_v = (tokens @ new_k).numpy(), (tokens @ new_v).numpy()
    if role == "style":
        mixed = attention(q, np.vstack([k, image_k]), np.vstack([v, image_v]))
    else:
        mixed = attention(q, k, v) + attention(q, image_k, image_v)
    expected = mixed @ w["to_out.0.weight"] + w["to_out.0.bias"]
    np.testing.assert_allclose(result[0].detach(), expected, atol=1e-5)


def test_structure_ignores_tone_and_notices_another_scene():
    scene, other = (
        torch.nn.functional.interpolate(normal(seed, 1, 3, *[side] * 2).sigmoid(), size=(64, 64))
        for seed, side in ((0, 6), (1, 9))
    )
    assert structure_similarity(scene, 0.7 - 0.3 * scene) > 0.999
    assert structure_similarity(scene, other).abs() < 0.3


def test_the_nearest_look_and_retrieval_can_miss():
    looks = torch.tensor([0.1, 0.5, 0.9]).view(3, 1, 1, 1).expand(3, 3, 2, 2)
    assert nearest_style(torch.full((3, 2, 2), 0.6), looks) == 1
    queries = torch.tensor([[5.0, 1.0], [2.0, 1.0]])
    assert retrieval_rate(queries, torch.eye(2), torch.tensor([0, 1])) == 0.5
