"""Plain colour transfer: all that a reference's palette can give, with no network."""

from torch import Tensor

from scadapter.models.layers.palette import towards_palette

_RIDGE = 1e-4


def transfer_colours(content: Tensor, palette: Tensor) -> Tensor:
    """`content` (3, H, W), with the mean and covariance of a style's `palette`."""
    return towards_palette(content[None], palette, 1.0, _RIDGE)[0]
