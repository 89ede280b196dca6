"""What a ControlNet is shown of the content image."""

import cv2
import numpy as np
import torch
from torch import Tensor

from scadapter.configs.schema import Control

_CANNY_THRESHOLDS = (100, 200)


def make_hints(pixels: Tensor, control: Control) -> Tensor:
    """(B, 3, H, W) in [0, 1]: the image itself for Tile, white edges on black for Canny."""
    if control == "tile":
        return pixels
    arrays = (pixels * 255).round().byte().permute(0, 2, 3, 1).contiguous().cpu().numpy()
    edges = np.stack([cv2.Canny(array, *_CANNY_THRESHOLDS) for array in arrays])
    return (torch.from_numpy(edges) / 255)[:, None].expand_as(pixels)
