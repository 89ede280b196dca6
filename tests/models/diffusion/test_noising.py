import torch
from hypothesis import given
from hypothesis import strategies as st

from scadapter.models.diffusion.backbone import ControlInput
from scadapter.models.diffusion.noising import NoisedBatch

SIDES, PLACES = st.integers(1, 9), st.floats(0, 1, exclude_max=True)


@given(SIDES, SIDES, PLACES, PLACES)
def test_a_crop_takes_the_same_window_of_latents_noise_and_control(height, width, down, across):
    cells = torch.arange(height * width * 1.0).view(1, 1, height, width)
    pixels = cells.repeat_interleave(8, 2).repeat_interleave(8, 3)
    frame = torch.tensor([[900, 700, 5, 3, 8 * height, 8 * width]])
    whole = NoisedBatch(cells, -cells, None, None, frame, ControlInput("canny", pixels, 1))
    crop = whole.cropped((down, across), 8)
    top, left = divmod(int(crop.latents[0, 0, 0, 0]), width)
    rows, columns = (height + 1) // 2, (width + 1) // 2
    assert torch.equal(crop.latents, cells[..., top : top + rows, left : left + columns])
    assert crop.latents.shape[2:] == (rows, columns)
    assert torch.equal(crop.noise, -crop.latents)
    assert torch.equal(crop.control.images[..., 7::8, 7::8], crop.latents)
    assert crop.time_ids.tolist() == [[900, 700, 5 + 8 * top, 3 + 8 * left, 8 * rows, 8 * columns]]
    assert whole.time_ids[0, 2] == 5
