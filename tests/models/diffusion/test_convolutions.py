"""A convolution gives the same values, whichever way it is computed."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from scadapter.models.diffusion.convolutions import tune_convolutions

PAIRS = st.tuples(st.integers(1, 3), st.integers(1, 3))


def result_and_gradients(layer, maps):
    result = layer(maps)
    return result, *torch.autograd.grad(result.square().mean(), [maps, *layer.parameters()])


@given(PAIRS, PAIRS, PAIRS, st.tuples(st.integers(1, 3), st.integers(3, 14), st.integers(3, 14)))
def test_values_and_gradients_are_torchs_own(kernel, stride, padding, shape):
    torch.manual_seed(0)
    plain = nn.Conv2d(5, 320, kernel, stride, [side - 1 for side in padding])
    maps = torch.randn(shape[0], 5, *shape[1:], requires_grad=True)
    tuned = tune_convolutions(copy.deepcopy(plain))
    assert_close(result_and_gradients(tuned, maps), result_and_gradients(plain, maps))


@pytest.mark.parametrize(
    ("channels", "side", "options", "is_product"),
    [
        (320, 8, {}, True),
        (320, 32, {}, False),
        (64, 4, {}, False),
        (320, 8, {"groups": 2}, False),
        (320, 8, {"dilation": 2}, False),
        (320, 8, {"padding": "same"}, False),
        (320, 8, {"padding_mode": "circular"}, False),
    ],
)
def test_only_plain_wide_layers_on_small_maps_are_products(channels, side, options, is_product):
    layer = tune_convolutions(nn.Conv2d(4, channels, 3, **options))
    with FlopCounterMode(display=False) as counter:
        layer(torch.ones(1, 4, side, side))
    assert (torch.ops.aten.convolution not in counter.get_flop_counts()["Global"]) == is_product
