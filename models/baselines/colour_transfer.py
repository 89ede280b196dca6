"""Plain colour transfer: all that a reference's palette can give, with no network."""

from torch import Tensor

from scadapter.models.layers.palette import mean_palette, towards_palette

_RIDGE = 1e-4


def transfer_colours(content: Tensor, style: Tensor) -> Tensor:
    """`content` (3, H, W), with the mean and the covariance of the `style`'s RGB."""
    return towards_palette(content[None], mean_palette([style]), 1.0, _RIDGE)[0]
