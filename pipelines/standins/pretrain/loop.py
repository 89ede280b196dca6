"""The training loop of every stand-in. It resumes from its checkpoint."""

import random
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn
from tqdm import trange

from scadapter.data.seeds import derive_seed
from scadapter.data.storage.files import atomic

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
_SAVE_EVERY = 200


def optimise(
    networks: Sequence[nn.Module],
    loss: Callable[[int], Tensor],
    steps: int,
    rate: float,
    checkpoint: Path,
    device: torch.device = DEVICE,
) -> None:
    """Muon on the matrices and kernels, which converges in fewer steps, and AdamW on the rest."""
    model = nn.ModuleList(networks).to(device).to(memory_format=torch.channels_last)
    matrices: dict[nn.Parameter, Tensor] = {}
    others = []
    for name, weight in model.named_parameters():
        if weight.ndim > 1 and min(weight.shape[:2]) >= 16 and "embeddings" not in name:
            matrices[weight] = _as_matrix(weight.detach())
        else:
            others.append(weight)
    optimisers = [
        torch.optim.Muon(matrices.values(), rate, 0.02, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, rate, betas=(0.9, 0.99), weight_decay=0, fused=True),
    ]
    stateful: list[nn.Module | torch.optim.Optimizer] = [model, *optimisers]
    start = 0
    if checkpoint.exists():
        start, *states = torch.load(checkpoint, device, weights_only=True)
        for part, state in zip(stateful, states, strict=True):
            part.load_state_dict(state)
    for step, share in schedule(checkpoint.stem, start, steps):
        random.seed(seed := derive_seed(checkpoint.stem, step))
        torch.manual_seed(seed)
        with torch.autocast(device.type, torch.bfloat16):
            value = loss(step)
        value.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for weight, matrix in matrices.items():
            matrix.grad = None if weight.grad is None else _as_matrix(weight.grad)
        for optimiser in optimisers:
            optimiser.param_groups[0]["lr"] = rate * share
            optimiser.step()
        model.zero_grad()
        if (step + 1) % _SAVE_EVERY == 0 or step + 1 == steps:
            if not value.isfinite():
                raise FloatingPointError(f"The loss is not finite by step {step + 1}.")
            with atomic(checkpoint) as partial:
                torch.save([step + 1, *(part.state_dict() for part in stateful)], partial)
    model.requires_grad_(False)


def schedule(name: str, start: int, steps: int) -> Iterator[tuple[int, float]]:
    """Each step with its share of the learning rate, which falls to 0 over the second half."""
    for step in trange(start, steps, desc=name, mininterval=10):
        yield step, min(1, (step + 1) / 50, 2 - 2 * step / steps)


def for_saving[Network: nn.Module](network: Network) -> Network:
    return network.to("cpu", torch.float16).to(memory_format=torch.contiguous_format)


def _as_matrix(weight: Tensor) -> Tensor:
    """A 2-D view of a channels-last kernel, since Muon takes matrices only."""
    return weight.movedim(1, -1).flatten(1)
