"""Random variations of a painting's style, which turn a few hundred references into thousands."""

import math

import torch
from torch import Tensor
from torchvision.transforms.v2.functional import gaussian_blur

_TO_YIQ = torch.tensor([[0.299, 0.587, 0.114], [0.596, -0.274, -0.322], [0.211, -0.523, 0.312]])


def vary_style(pixels: Tensor, generator: torch.Generator | None = None) -> Tensor:
    """`pixels` (B, 3, H, W) in [0, 1], each with other tones, hues, saturation and sharpness."""

    def between(low: float, high: float) -> Tensor:
        draws = torch.rand(len(pixels), 1, 1, 1, generator=generator)
        return (low + (high - low) * draws).to(pixels.device, non_blocking=True)

    def centred(values: Tensor) -> tuple[Tensor, Tensor]:
        mean = values.mean((2, 3), keepdim=True)
        return values - mean, mean

    to_yiq = _TO_YIQ.to(pixels.device, non_blocking=True)
    light, chroma = torch.einsum("yc,bchw->byhw", to_yiq, pixels).float().split([1, 2], 1)
    detail = light - gaussian_blur(light, [7, 7], [1.3, 1.3]).float()
    light = light + (between(0, 1) ** 2 * 2.5 - 0.4) * detail
    # Tones move in logits, so that dark and light areas keep their detail.
    light, _ = centred((light.clamp(0, 1) * 0.94 + 0.03).logit())
    contrast = between(0.35, 1.7) / (light.std((2, 3), keepdim=True) + 0.1)
    light = (light * contrast + between(-1, 1) + between(-1, 1)).sigmoid()

    chroma, mean = centred(chroma)
    spread = chroma.square().mean((1, 2, 3), keepdim=True).sqrt()
    gain = between(0.01, 0.14) / (spread + 0.015)
    shift = torch.cat([between(-1, 1), between(-1, 1)], 1) * between(0, 0.2)
    first, second = (chroma * gain + mean * between(0, 1.5) + shift).split(1, 1)
    angle = between(-1, 1) ** 3 * math.pi  # Most paintings have natural hues.
    cos, sin = angle.cos(), angle.sin()
    chroma = torch.cat([cos * first - sin * second, sin * first + cos * second], 1)
    chroma = chroma * (4 * light * (1 - light)).sqrt() * (between(0, 1) > 0.05)
    to_rgb = _TO_YIQ.inverse().to(pixels.device, non_blocking=True)
    return torch.einsum("cy,byhw->bchw", to_rgb, torch.cat([light, chroma], 1)).float().clamp(0, 1)
