"""Each metric's definition, and the only weights with which it may carry its name."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from scadapter.configs.errors import UserError
from scadapter.models.weight_files import WeightFile

SIZE = 512  # The side at which the published figures were taken.
WEIGHTS = {
    "inception": WeightFile(
        "matthias-wright/art_inception/art_inception.pth",
        "5bc1c20380401911d99d528b7b6e4430044b56edd5f7f26467222f3fb7c54e7e",
    ),
    "alexnet": WeightFile(
        "https://download.pytorch.org/models/alexnet-owt-7be5be79.pth",
        "7be5be791159472b1fbf3c69796f7cb30dca7ad8466c2df70058c37116cdee02",
    ),
    "clip": WeightFile("timm/vit_large_patch14_clip_224.openai/open_clip_model.safetensors"),
    "aesthetic": WeightFile(
        "https://raw.githubusercontent.com/christophschuhmann/improved-aesthetic-predictor/"
        "6934dd81792f086e613a121dbce43082cb8be85e/sac+logos+ava1-l14-linearMSE.pth",
        "21dd590f3ccdc646f0d53120778b296013b096a035a2718c9cb0d511bff0f1e0",
    ),
    "vgg": WeightFile(
        "timm/vgg16.tv_in1k/model.safetensors",
        "57b026918159a6bf9faf8405c3a551903768e7138989d9c6224a14227203fad8",
    ),
    "dino": WeightFile(
        "timm/vit_small_patch14_dinov2.lvd142m/model.safetensors",
        "04d27f3400d059fc0cfd7d17dd1909a75bf3ea8fb3eeb48b97cb99e57ee20081",
    ),
}


class Definition(NamedTuple):
    weights: tuple[str, ...]
    method: str


METRICS = {
    "artfid": Definition(("inception", "alexnet"), "(1 + LPIPS) (1 + FID)."),
    "fid": Definition(
        ("inception",),
        "Frechet distance of results and styles, each style repeated for each content, in the "
        "features of an Inception v3 trained on art.",
    ),
    "lpips": Definition(("alexnet",), "LPIPS on AlexNet, between result and content."),
    "aesthetic": Definition(
        ("clip", "aesthetic"), "LAION's improved aesthetic predictor, on the result."
    ),
    "cs": Definition((), "Eq. 12: the cosine of C(result) and C(content)."),
    "ss": Definition((), "Eq. 13: the cosine of S(result) and S(style)."),
    "ssim": Definition((), "SSIM of result and content, in RGB, with an 11 px Gaussian."),
    "gm": Definition(
        ("vgg",),
        "Root mean square difference of the Gram matrices of result and style, averaged over "
        "VGG-16's relu1_2, relu2_2, relu3_2 and relu4_2.",
    ),
    "gm_drop": Definition(
        ("vgg",), "The share by which the results' mean GM is below the untouched contents'."
    ),
    "pd": Definition(
        ("vgg",), "Root mean square difference of result and content at VGG-16's relu4_2."
    ),
    "leak": Definition(
        ("dino",),
        "How much nearer a result is to its reference than the same content's other results "
        "are, in hundredths of DINOv2's cosine, on grey images with equalised tones.",
    ),
}


def locate_weights(
    metrics: Iterable[str], download: bool = True
) -> tuple[dict[str, Path], dict[str, str]]:
    """The files that these metrics need, and for each that cannot be had, the reason."""
    files, failures = {}, {}
    for name in dict.fromkeys(name for metric in metrics for name in METRICS[metric].weights):
        try:
            files[name] = WEIGHTS[name].locate(download)
        except UserError as error:
            failures[name] = str(error).partition("\n")[0]
    return files, failures
