"""Wide convolutions on small maps, as one matrix product.

On a CPU, oneDNN copies a convolution's weights into a layout of its own in every call. In the
UNet's deep blocks that takes longer than the arithmetic. There it is cheaper to copy the input.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad

_WIDE = 320  # Channels. The weights of narrower layers stay in the processor's cache.


class WideConv2d(nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        if not (input.is_cpu and input.dtype == torch.float32 and _is_plain(self)):
            return super().forward(input)
        cells = input.numel() // (self.in_channels * self.stride[0] * self.stride[1])
        if cells > self.out_channels:  # The patches would be larger than the weights.
            return super().forward(input)
        rows, columns = map(int, self.padding)
        patches = pad(input.permute(0, 2, 3, 1), (0, 0, columns, columns, rows, rows))
        for axis, size, step in zip((1, 2), self.kernel_size, self.stride, strict=True):
            patches = patches.unfold(axis, size, step)
        weight = self.weight.permute(0, 2, 3, 1).flatten(1)  # No copy, as it is channels-last.
        patches = patches.movedim(3, -1).flatten(3).contiguous()
        return linear(patches, weight, self.bias).permute(0, 3, 1, 2)


def tune_convolutions[Network: nn.Module](network: Network) -> Network:
    """Lay out the weights of one of diffusers' networks for speed, in place."""
    for layer in network.modules():
        if type(layer) is nn.Conv2d and layer.out_channels >= _WIDE:
            layer.__class__ = WideConv2d
    return network.to(memory_format=torch.channels_last)


def _is_plain(layer: nn.Conv2d) -> bool:
    """It is asked in each call, as users change the padding of a loaded UNet for seamless tiles."""
    is_padded_plainly = layer.padding_mode == "zeros" and not isinstance(layer.padding, str)
    return is_padded_plainly and layer.groups == 1 and layer.dilation == (1, 1)
