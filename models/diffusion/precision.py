"""The number format of the frozen diffusion model. Trained weights and CLIP stay in fp32."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def choose_precision(precision: str, device: torch.device) -> str:
    if precision != "auto":
        return precision
    if device.type != "cuda":
        return "fp32"
    return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"


def choose_dtype(precision: str, device: torch.device) -> torch.dtype:
    return _DTYPES[choose_precision(precision, device)]


@contextmanager
def tensor_cores(device: torch.device) -> Iterator[None]:
    """Let a GPU multiply fp32 matrices in TF32, as by default it convolves them."""
    if device.type != "cuda":
        yield
        return
    products = torch.backends.cuda.matmul
    earlier, products.fp32_precision = products.fp32_precision, "tf32"
    try:
        yield
    finally:
        products.fp32_precision = earlier
