import open_clip
import pytest
import torch
from torch.testing import assert_close

from scadapter.models.scadapter.clip import Clip
from scadapter.models.scadapter.patches import components, fit_basis


def test_the_statistics_are_of_the_patch_tokens_after_blocks_1_3_and_6_of_one_pass():
    vision = {"image_size": 16, "patch_size": 4, "layers": 12, "width": 8, "head_width": 4}
    model = open_clip.CLIP(4, vision, {"width": 8, "heads": 2, "layers": 1}).eval()
    open_clip.set_model_preprocess_cfg(model, {"size": 16, "mean": [0.5] * 3, "std": [0.2] * 3})
    clip = Clip(model)
    pixels, outputs = torch.rand(3, 3, 16, 16), []
    plain = clip.features(pixels)
    for block in clip._visual.transformer.resblocks:
        block.register_forward_hook(lambda *given: outputs.append(given[2][:3, 1:]))
    features = clip.features(pixels, patches=True)
    assert len(outputs) == 12
    parts = [*(outputs[n].mean(1), outputs[n].std(1, correction=0)) for n in (0, 2, 5)]
    assert_close(features.patches, torch.cat(parts, 1), atol=1e-3, rtol=0)
    assert features.patches.shape[1] == clip.patch_width
    assert_close(features[:2], plain[:2])


def test_the_components_are_centred_keep_what_varies_and_are_scaled_to_the_style_vector():
    torch.manual_seed(0)
    causes, styles = torch.randn(200, 3), 7 * torch.randn(200, 5)
    statistics = 40 + causes @ torch.randn(3, 60) + 0.01 * torch.randn(200, 60)
    found = components(statistics, fit_basis(statistics, styles, 4))
    assert_close(found.mean(0), torch.zeros(4), atol=1e-2, rtol=0)
    assert found.norm().item() == pytest.approx(2 * styles.norm().item(), rel=1e-3)
    centred = causes - causes.mean(0)
    assert_close(found @ torch.linalg.lstsq(found, centred).solution, centred, atol=0.05, rtol=0)


@pytest.mark.parametrize("statistics", [torch.rand(3, 6), torch.ones(3, 6)])
def test_a_few_or_equal_images_still_give_a_basis_of_the_size_that_was_asked_for(statistics):
    basis = fit_basis(statistics, torch.ones(3, 2), 16)
    assert basis.shape == (7, 16)
    assert components(statistics + 0.1, basis).isfinite().all()
