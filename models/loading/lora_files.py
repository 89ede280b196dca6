"""A LoRA file in any common format, as a plain low-rank change for each layer.

Every tensor and every setting must find a use, or the file is refused. A LoRA that is applied in
part draws plausible pictures in the wrong style, which nobody would notice.
"""

import functools
import json
import math
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from peft import LoraConfig
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from scadapter.configs.errors import UserError
from scadapter.models.loading.lora_names import LayerName, index_layers, split_key

_HEADER = "lora_adapter_metadata"  # Where diffusers keeps PEFT's settings.
_SIDE_FILE = "adapter_config.json"  # Where PEFT itself does.
_USED = {"r", "lora_alpha", "alpha", "alpha_pattern", "use_rslora"}
# These steer training, or say what the tensors show anyway.
_WITHOUT_EFFECT = re.compile(
    r"(target|exclude)_modules|layers_(to_transform|pattern)|rank_pattern|.*dropout|use_dora|bias"
    r"|peft_(type|version)|task_type|auto_mapping|base_model_name_or_path|revision|inference_mode"
    r"|modules_to_save|init_weights|use_effective_conv2d|decompose_\w+|runtime_config|eva_config"
)
_KEEPS_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")  # Values of init_lora_weights.
_KINDS = {
    r"oft_": "an OFT",
    r"on_input|ia3_": "an IA3",
    r"\.[ab][12]\.weight": "a GLoRA",
    r"emb_params|string_to_param|bundle_emb|^clip_[lg]$": "a textual inversion",
    r"diff_b|_norm$|lora_B\.bias": "a change of biases or normalisations",
    r"^model\.diffusion_model|^conv_in\.weight": "a whole model",
    r"(double|single|joint)_blocks|^transformer\.": "a LoRA for Flux or SD3",
}


class LowRank(NamedTuple):
    """A layer's weight changes by `up @ down`, with each weight flattened to a matrix."""

    down: Tensor
    up: Tensor


class _UnusableError(Exception):
    """Why the file cannot be applied whole."""


def read_lora(
    file: Path, origin: str, networks: Mapping[str, nn.Module]
) -> dict[LayerName, LowRank]:
    """The changes to the layers of `networks`, which are a pipeline's components by name."""
    try:
        tensors, settings = _read(file)
        layers, parts = index_layers(networks), defaultdict[LayerName, dict[str, Tensor]](dict)
        for key, tensor in tensors.items():
            name, part = split_key(key)
            if not part or name not in layers or part in parts[layers[name]]:
                raise _UnusableError(_why_unknown(key, tensors))
            parts[layers[name]][part] = tensor.float()
        if not parts:
            raise _UnusableError("it holds no tensors")
        return {
            layer: _change(layer, own, networks[layer.network].get_submodule(layer.path), settings)
            for layer, own in parts.items()
        }
    except _UnusableError as error:
        raise UserError(
            f"{origin} is not a LoRA for this backbone: {error}. Use another."
        ) from None


def copy_lora(file: Path, target: Path) -> None:
    """Settings that lie in a file beside it go into the copy's header."""
    if not (settings := _beside(file)):
        file.copy(target)
        return
    try:
        save_file(load_file(file), target, {"format": "pt", _HEADER: settings})
    except SafetensorError:
        raise UserError(f"{file} is damaged. Fetch it again.") from None


def _beside(file: Path) -> str | None:
    side_file = file.with_name(_SIDE_FILE)
    is_its_own = file.stem == "adapter_model" and side_file.exists()
    return side_file.read_text(errors="replace") if is_its_own else None


def _read(file: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    try:
        with safe_open(file, "pt") as opened:
            header = (opened.metadata() or {}).get(_HEADER)
        tensors, settings = load_file(file), json.loads(header or _beside(file) or "{}")
    except SafetensorError, ValueError, RecursionError:
        raise _UnusableError("it is damaged, or its settings are") from None
    if not isinstance(settings, dict):
        raise _UnusableError("its settings are not a JSON object")
    defaults = LoraConfig().to_dict()
    for key, value in settings.items():
        name = key.rpartition(".")[2]
        if name == "init_lora_weights":
            if value not in _KEEPS_THE_BASE:
                raise _UnusableError(
                    f"it was begun by {value!s:.40}, which changes the backbone too"
                )
        elif (
            value
            and value != defaults.get(name)
            and name not in _USED
            and not _WITHOUT_EFFECT.fullmatch(name)
        ):
            raise _UnusableError(f"its setting {key:.80} cannot be applied")
    return tensors, settings


def _why_unknown(key: str, tensors: Mapping[str, Tensor]) -> str:
    kind = next(
        (kind for sign, kind in _KINDS.items() if any(re.search(sign, k) for k in tensors)), None
    )
    return f"it is, or holds, {kind}" if kind else f"its tensor {key:.200} fits no layer"


def _change(
    layer: LayerName, parts: dict[str, Tensor], module: Any, settings: dict[str, Any]
) -> LowRank:
    """It takes from `parts` each tensor that it uses."""
    weight = getattr(module, "base_layer", module).weight
    try:
        down, up, rank = _factors(parts)
        alpha, scale = parts.pop("alpha", None), 1.0
        if rank:
            scale = (
                alpha.item() / rank if alpha is not None else _stated_scale(layer, rank, settings)
            )
        change = (
            _full_rank(down * scale)
            if up is None
            else LowRank(down.flatten(1), up.flatten(1) * scale)
        )
        fits = (len(change.up), change.down.shape[1]) == weight.flatten(1).shape
        if not fits or change.up.shape[1] != len(change.down) or not len(change.down):
            raise _UnusableError(f"{layer} has another size, so it was made for another backbone")
        for part in parts.keys() & {"magnitude", "dora_scale"}:
            # PEFT's is always by output. kohya's and LyCORIS' may be by input, and is shaped so.
            magnitude, base = parts.pop(part), weight.detach().to("cpu", torch.float32)
            axis = int(part == "dora_scale" and magnitude.ndim > 1 and len(magnitude) == 1)
            change = _with_magnitude(change, magnitude, axis, base)
    except KeyError as error:
        raise _UnusableError(f"{layer} lacks its {error.args[0]}") from None
    except (
        RuntimeError,
        IndexError,
        TypeError,
        ValueError,
        ArithmeticError,
        AttributeError,
        re.error,
    ):
        raise _UnusableError(f"the tensors or settings of {layer} do not fit together") from None
    if parts:
        raise _UnusableError(f"{layer} has a {min(parts)} that its kind has no use for")
    if not all(factor.isfinite().all() for factor in change):
        raise _UnusableError(f"{layer} has values that are not finite")
    return change


def _factors(parts: dict[str, Tensor]) -> tuple[Tensor, Tensor | None, int]:
    """Down and up, or the whole change and None; and the rank that divides alpha, or 0."""
    if "hada_w1_a" in parts:  # LoHa: the product, element by element, of two low-rank changes.
        rank = len(parts["hada_w1_b"])
        first, second = (_product(parts, f"hada_w{n}", f"hada_t{n}") for n in (1, 2))
        return first * second, None, rank
    if any(name.startswith("lokr_") for name in parts):  # LoKr: a Kronecker product.
        rank = next((len(parts[b]) for b in ("lokr_w2_b", "lokr_w1_b") if b in parts), 0)
        first, second = (
            parts.pop(name) if name in parts else _product(parts, name, name.replace("_w", "_t"))
            for name in ("lokr_w1", "lokr_w2")
        )
        return torch.kron(first.contiguous(), second.flatten(1).contiguous()), None, rank
    if "diff" in parts:
        return parts.pop("diff"), None, 0
    down, up = parts.pop("down"), parts.pop("up")
    if (core := parts.pop("mid", None)) is not None:  # Tucker's form of a convolution.
        down = torch.einsum("ij...,jc->ic...", core, down.flatten(1))
    return down, up, len(down)


def _product(parts: dict[str, Tensor], name: str, core: str) -> Tensor:
    a, b = parts.pop(f"{name}_a"), parts.pop(f"{name}_b")
    if core in parts:
        return torch.einsum("ij...,io,jc->oc...", parts.pop(core), a, b).flatten(1)
    return a @ b.flatten(1)


@functools.lru_cache(16)
def _identity(size: int) -> Tensor:
    """All layers of one size share it."""
    return torch.eye(size)


def _full_rank(change: Tensor) -> LowRank:
    """The identity goes on the smaller side."""
    outputs, inputs = change.flatten(1).shape
    if outputs <= inputs:
        return LowRank(change.flatten(1), _identity(outputs))
    return LowRank(_identity(inputs), change.flatten(1))


def _with_magnitude(change: LowRank, magnitude: Tensor, axis: int, weight: Tensor) -> LowRank:
    """DoRA: the changed weight gives a direction, for each entry along `axis`, and no size."""
    changed = weight + (change.up @ change.down).view_as(weight)
    others = [one for one in range(weight.ndim) if one != axis]
    norms = torch.linalg.vector_norm(changed, dim=others, keepdim=True)
    return _full_rank(changed * magnitude.view_as(norms) / norms - weight)


def _stated_scale(layer: LayerName, rank: int, settings: dict[str, Any]) -> float:
    """As PEFT has it. A file that states no alpha is meant at scale 1."""

    def setting(name: str) -> Any:
        return settings.get(f"{layer.network}.{name}", settings.get(name))

    alpha = next((one for one in map(setting, ("lora_alpha", "alpha")) if one is not None), None)
    for pattern, own in (setting("alpha_pattern") or {}).items():
        if not re.fullmatch(r"\^?[\w.]+", pattern):  # Any expression could take for ever.
            raise _UnusableError(f"its alpha_pattern has {pattern:.80}, which is no layer's name")
        if re.fullmatch(rf"(.*\.)?({pattern})", layer.path):
            alpha = own
            break
    return 1.0 if alpha is None else alpha / (math.sqrt(rank) if setting("use_rslora") else rank)
