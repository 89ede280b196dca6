"""What the painter and its teacher are trained on: random views, drawn on the training device."""

from pathlib import Path

import torch
from PIL import ImageOps
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample

from scadapter.data.imaging.images import find_images, load_image
from scadapter.data.imaging.pixels import to_tensor
from scadapter.data.imaging.variations import vary_style
from scadapter.pipelines.standins import PAINTER
from scadapter.pipelines.standins.pretrain.demo import training_photos
from scadapter.pipelines.standins.pretrain.loop import DEVICE

SIDE, CROP = 128, 64
_STORED = 160


class Pictures:
    """The demo's training photos, and the painter's paintings and studies."""

    def __init__(self) -> None:
        groups = [training_photos(), *(find_images(PAINTER / n) for n in ("paintings", "studies"))]
        self.pixels = torch.cat([_squares(path) for paths in groups for path in paths]).to(DEVICE)
        self.counts = torch.tensor([2 * len(paths) for paths in groups], device=DEVICE)

    def contents(self, count: int, side: int) -> Tensor:
        return self._draw(count, side, (0.75, 0.25, 0), varied=0.3)

    def references(self, count: int, side: int) -> Tensor:
        return self._draw(count, side, (0.25, 0.45, 0.3), varied=0.7)

    @torch.autocast(DEVICE.type, enabled=False)
    def _draw(self, count: int, side: int, shares: tuple[float, ...], varied: float) -> Tensor:
        """Crops of photos, paintings and studies in these `shares`, some of them `varied`.

        A crop of `side` pixels has about the scale at which its picture would fill `SIDE`.
        """
        chances = (torch.tensor(shares, device=DEVICE) / self.counts).repeat_interleave(self.counts)
        zoom, flip, vary, *centre = torch.rand(5, count, device=DEVICE)
        zoom = (1 - 0.4 * zoom**2) * side / SIDE
        placing = torch.zeros(count, 2, 3, device=DEVICE)
        placing[:, 0, 0], placing[:, 1, 1] = zoom * (flip - 0.5).sign(), zoom
        placing[..., 2] = (2 * torch.stack(centre, 1) - 1) * (1 - zoom[:, None])
        grid = affine_grid(placing, [count, 3, side, side], align_corners=False)
        chosen = self.pixels[chances.multinomial(count, replacement=True)]
        crops = grid_sample(chosen, grid, "bicubic", "border", align_corners=False).clamp(0, 1)
        crops = torch.where(vary[:, None, None, None] < varied, vary_style(crops), crops)
        return crops.contiguous(memory_format=torch.channels_last)


def shape_at(step: int, steps: int, crops: int) -> tuple[int, int]:
    """A batch's size and side. Small crops teach more for their cost; whole pictures come last."""
    return (crops // 4, SIDE) if step > 0.8 * steps and step % 2 else (crops, CROP)


def _squares(path: Path) -> Tensor:
    """The squares at both ends of an image."""
    image = load_image(path).image
    ends = (ImageOps.fit(image, (_STORED, _STORED), centering=(end, end)) for end in (0, 1))
    return torch.stack(list(map(to_tensor, ends)))
