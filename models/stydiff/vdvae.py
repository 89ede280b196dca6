"""A very deep VAE (arXiv 2011.10650), whose latents are StyDiff's features in Eq. 6, 7 and 9.

Its attributes have the names of the keys in OpenAI's checkpoints.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, gelu, interpolate

_MEAN, _STD = 115.92961967, 69.37404  # Of ImageNet 64's pixels, from 0 to 255.


class Architecture(NamedTuple):
    """The defaults are the ImageNet 64 model's.

    `8x7` is 7 blocks on maps of side 8, `8d2` one that then halves the side, and `8m4` one that
    first takes in the map of side 4.
    """

    encoder: str = "64x11,64d2,32x20,32d2,16x9,16d2,8x8,8d2,4x7,4d4,1x5"
    decoder: str = "1x2,4m1,4x3,8m4,8x7,16m8,16x15,32m16,32x31,64m32,64x12"
    width: int = 512
    bottleneck: int = 128
    latent_channels: int = 16
    outputs: int = 100  # The parameters of a pixel's distribution.


class Layer(NamedTuple):
    """The first two are (B, 2 x latent channels, side, side): means, then log deviations."""

    posterior: Tensor
    prior: Tensor
    state: Tensor


def _blocks(plan: str) -> list[tuple[int, int | None]]:
    """Each block's side, and the number after its `d` or `m`."""
    blocks: list[tuple[int, int | None]] = []
    for side, kind, number in re.findall(r"(\d+)([xdm])(\d+)", plan):
        blocks += [(int(side), None)] * int(number) if kind == "x" else [(int(side), int(number))]
    return blocks


class Bottleneck(nn.Sequential):
    def __init__(self, inputs: int, middle: int, outputs: int, side: int) -> None:
        super().__init__()
        kernel = 3 if side > 2 else 1
        self.c1 = nn.Conv2d(inputs, middle, 1)
        self.c2 = nn.Conv2d(middle, middle, kernel, padding="same")
        self.c3 = nn.Conv2d(middle, middle, kernel, padding="same")
        self.c4 = nn.Conv2d(middle, outputs, 1)

    def forward(self, values: Tensor) -> Tensor:
        for convolution in self:
            values = convolution(gelu(values))
        return values


class BottomUp(nn.Module):
    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        self.plan, width = _blocks(shape.encoder), shape.width
        self.in_conv = nn.Conv2d(3, width, 3, padding="same")
        self.enc_blocks = nn.ModuleList(
            Bottleneck(width, shape.bottleneck, width, side) for side, _ in self.plan
        )

    def forward(self, values: Tensor) -> dict[int, Tensor]:
        """The last map of each side."""
        values = self.in_conv(values)
        maps = {values.shape[-1]: values}
        for block, (_, shrink) in zip(self.enc_blocks, self.plan, strict=True):
            values = values + block(values)
            values = avg_pool2d(values, shrink) if shrink else values
            maps[values.shape[-1]] = values
        return maps


class LatentBlock(nn.Module):
    def __init__(self, shape: Architecture, side: int) -> None:
        super().__init__()
        width, middle, latent = shape.width, shape.bottleneck, shape.latent_channels
        self.enc = Bottleneck(2 * width, middle, 2 * latent, side)
        self.prior = Bottleneck(width, middle, 2 * latent + width, side)
        self.z_proj = nn.Conv2d(latent, width, 1)
        self.resnet = Bottleneck(width, middle, width, side)

    def forward(self, state: Tensor, seen: Tensor, noisy: bool) -> Layer:
        posterior = self.enc(torch.cat([state, seen], 1))
        prior, update = self.prior(state).split([posterior.shape[1], state.shape[1]], 1)
        latent, log_std = posterior.chunk(2, 1)
        if noisy:
            latent = latent + log_std.exp() * torch.randn_like(latent)
        state = state + update + self.z_proj(latent)
        return Layer(posterior, prior, state + self.resnet(state))


class TopDown(nn.Module):
    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        self.plan, width = _blocks(shape.decoder), shape.width
        self.sides = sorted({side for side, _ in self.plan})
        self.dec_blocks = nn.ModuleList(LatentBlock(shape, side) for side, _ in self.plan)
        self.bias_xs = nn.ParameterList(torch.zeros(1, width, side, side) for side in self.sides)
        self.gain = nn.Parameter(torch.ones(1, width, 1, 1))
        self.bias = nn.Parameter(torch.zeros(1, width, 1, 1))
        self.out_net = nn.ModuleDict({"out_conv": nn.Conv2d(width, shape.outputs, 1)})

    def forward(self, maps: dict[int, Tensor], noisy: bool) -> Iterator[Layer]:
        """Yield the layers from the coarsest to the finest, each computed when it is asked for."""
        states = dict(zip(self.sides, self.bias_xs, strict=True))
        for block, (side, coarser) in zip(self.dec_blocks, self.plan, strict=True):
            state = states[side].expand_as(maps[side])
            if coarser:
                state = state + interpolate(states[coarser], side)
            layer = block(state, maps[side], noisy)
            states[side] = layer.state
            yield layer

    def output(self, state: Tensor) -> Tensor:
        return self.out_net["out_conv"](state * self.gain + self.bias)


class Vdvae(nn.Module):
    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        self.encoder, self.decoder = BottomUp(shape), TopDown(shape)

    def layers(self, pixels: Tensor, noisy: bool = False) -> Iterator[Layer]:
        """The layers for RGB in [0, 1], of any size. Unless `noisy`, each latent is its mean."""
        side = self.decoder.sides[-1]
        small = interpolate(pixels, (side, side), mode="bilinear", antialias=True)
        values = ((255 * small - _MEAN) / _STD).to(self.decoder.gain.dtype)
        return self.decoder(self.encoder(values.to(memory_format=torch.channels_last)), noisy)

    def forward(self, pixels: Tensor, count: int) -> list[Tensor]:
        """The posterior means of the first `count` layers, in fp32 and with gradients."""
        first = zip(range(count), self.layers(pixels), strict=False)
        return [layer.posterior.chunk(2, 1)[0].float() for _, layer in first]

    def two_scales(self, pixels: Tensor, corners: Tensor, count: int) -> list[Tensor]:
        """`count` layers of the whole picture, and then as many of crops at full scale.

        Shrunk to the network's size, a large picture holds no brushwork. `corners` (B, crops, 2)
        places each crop, from 0 to 1 along both axes. A layer holds its crops side by side. No more
        crops are taken than fit into the picture.
        """
        side, (batch, _, *size) = self.decoder.sides[-1], pixels.shape
        whole = self(pixels, count)
        if min(size) <= side:
            return whole
        corners = corners[:, : (size[0] // side) * (size[1] // side)]
        steps = torch.arange(side, device=pixels.device)
        rows, columns = (
            (corners[..., axis, None] * (size[axis] - side + 1)).long() + steps for axis in (0, 1)
        )
        images = torch.arange(batch, device=pixels.device).view(-1, 1, 1, 1)
        crops = pixels.movedim(1, -1)[images, rows[..., None], columns[..., None, :]]
        layers = self(crops.flatten(0, 1).movedim(-1, 1), count)
        return whole + [torch.cat(one.unflatten(0, (batch, -1)).unbind(1), -1) for one in layers]
