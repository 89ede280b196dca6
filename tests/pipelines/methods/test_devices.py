"""Training where the device is not the CPU. torch's `meta` device has shapes and no values."""

import contextlib

import pytest
import torch
from lightning.pytorch.utilities import move_data_to_device

from scadapter.pipelines.runtime.distributed import DistributedContext
from scadapter.pipelines.stages.adapter import build_module
from tests.support.runs import context_of

META = torch.device("meta")


@pytest.mark.parametrize("name", ["smoke", "stydiff"])
def test_a_method_is_built_and_takes_a_step_on_its_device(name, request, monkeypatch):
    context = context_of(request.getfixturevalue(name), "adapter")
    monkeypatch.setattr(DistributedContext, "device", META)
    monkeypatch.setattr(torch, "autocast", lambda *_: contextlib.nullcontext())  # `meta` has none.
    module = build_module(context).to(META)
    module.training_step(move_data_to_device(module.load(0, range(2)), META))["loss"].backward()
    assert {weight.grad.device for weight in module.parameters()} == {META}
