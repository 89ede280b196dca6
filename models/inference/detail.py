"""The `photo` preset's last step: a result's colour and light, on the content's own pixels."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import avg_pool2d

_WINDOW = 1 / 16  # Of the short side.
_FLAT = 2e-3  # A window with less variance than this is only shifted, so its grain is kept.


def keep_detail(content: Image.Image, small: Tensor, result: Tensor) -> Image.Image:
    """`small` (3, H, W) is the `content` as it was worked on, and `result` what became of it.

    The change is fitted as a gain and an offset in each window, as by a guided filter (He et al.,
    2010). Those are smooth, so they can be enlarged to the content's size without loss.
    """
    reach = max(1, round(min(small.shape[-2:]) * _WINDOW / 2))

    def mean(values: Tensor) -> Tensor:
        for size, padding in (((2 * reach + 1, 1), (reach, 0)), ((1, 2 * reach + 1), (0, reach))):
            values = avg_pool2d(values, size, 1, padding, count_include_pad=False)
        return values

    change = result - small
    level, shift = mean(small), mean(change)
    gain = (mean(small * change) - level * shift) / (mean(small**2) - level**2 + _FLAT)
    fitted = zip(content.split(), 1 + mean(gain), mean(shift - gain * level), strict=True)
    return Image.merge("RGB", [_apply(*channel) for channel in fitted])


def _apply(channel: Image.Image, gain: Tensor, offset: Tensor) -> Image.Image:
    def enlarged(values: Tensor) -> Tensor:
        image = Image.fromarray(values.contiguous().numpy())
        return torch.from_numpy(np.array(image.resize(channel.size, Image.Resampling.BILINEAR)))

    values = enlarged(gain).mul_(torch.from_numpy(np.array(channel))).add_(enlarged(offset * 255))
    return Image.fromarray(values.round_().clamp_(0, 255).byte().numpy())
