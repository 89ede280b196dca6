"""The built-in metrics, each with the only weights under which it may carry its name.

Reading a recipe imports this file, so the networks are named in lambdas, which import nothing yet.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from scadapter.configs.errors import UserError
from scadapter.configs.extensions import Metric, Statistic
from scadapter.configs.registry import find_metric
from scadapter.models.loading.weight_files import WeightFile
lazy from scadapter.models.metrics import scorers
lazy from scadapter.models.metrics.fid import frechet_distance

if TYPE_CHECKING:
    from torch import Tensor

    from scadapter.models.diffusion.adapters import ImageFeatures

SIZE = 512  # The side at which the published figures were taken.
_INCEPTION = WeightFile(
    "matthias-wright/art_inception/art_inception.pth",
    "5bc1c20380401911d99d528b7b6e4430044b56edd5f7f26467222f3fb7c54e7e",
)
_ALEXNET = WeightFile(
    "https://download.pytorch.org/models/alexnet-owt-7be5be79.pth",
    "7be5be791159472b1fbf3c69796f7cb30dca7ad8466c2df70058c37116cdee02",
)
_CLIP = WeightFile("timm/vit_large_patch14_clip_224.openai/open_clip_model.safetensors")
_AESTHETIC = WeightFile(
    "https://raw.githubusercontent.com/christophschuhmann/improved-aesthetic-predictor/"
    "6934dd81792f086e613a121dbce43082cb8be85e/sac+logos+ava1-l14-linearMSE.pth",
    "21dd590f3ccdc646f0d53120778b296013b096a035a2718c9cb0d511bff0f1e0",
)
_VGG = WeightFile(
    "timm/vgg16.tv_in1k/model.safetensors",
    "57b026918159a6bf9faf8405c3a551903768e7138989d9c6224a14227203fad8",
)
_RESNET = WeightFile(
    "timm/resnet18.a1_in1k/model.safetensors",
    "80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612",
)
_DINO = WeightFile(
    "timm/vit_small_patch14_dinov2.lvd142m/model.safetensors",
    "04d27f3400d059fc0cfd7d17dd1909a75bf3ea8fb3eeb48b97cb99e57ee20081",
)


def grid_mean(values: Tensor) -> Statistic:
    """The mean of `values` (contents, styles) over some of the contents and styles."""
    return lambda rows, columns: values[rows][:, columns].double().mean().item()


def mean_of(key: str) -> Callable[[ImageFeatures, ImageFeatures], Statistic]:
    """The `function` of a metric whose scorer gives each result's value under `key`."""
    return lambda results, styles: grid_mean(results[key])


def _fid(results: ImageFeatures, styles: ImageFeatures) -> Statistic:
    ours, theirs = results["inception"], styles["inception"]
    return lambda rows, columns: frechet_distance(
        ours[rows][:, columns].flatten(0, 1), theirs[columns], len(rows)
    )


def _artfid(results: ImageFeatures, styles: ImageFeatures) -> Statistic:
    lpips, fid = grid_mean(results["lpips"]), _fid(results, styles)
    return lambda *chosen: (1 + lpips(*chosen)) * (1 + fid(*chosen))


def _drop(key: str, untouched: str) -> Callable[[ImageFeatures, ImageFeatures], Statistic]:
    """The share by which the mean of `key` is below that of `untouched`."""

    def function(results: ImageFeatures, styles: ImageFeatures) -> Statistic:
        ours, before = grid_mean(results[key]), grid_mean(results[untouched])
        return lambda *chosen: 1 - ours(*chosen) / base if (base := before(*chosen)) else 0.0

    return function


def _found(results: ImageFeatures, styles: ImageFeatures) -> Statistic:
    nearest = results["nearest"]
    return grid_mean(nearest == nearest.new_tensor(range(nearest.shape[1])))


FID = Metric(
    meaning="Frechet distance of results and styles, each style repeated for each content, in the "
    "features of an Inception v3 trained on art.",
    better="lower",
    scorers=(lambda files: scorers.Inception(files),),
    function=_fid,
    weights={"inception": _INCEPTION},
    min_size=75,
    min_styles=2,
)
LPIPS = Metric(
    meaning="LPIPS on AlexNet, between result and content.",
    better="lower",
    scorers=(lambda files: scorers.Lpips(files),),
    function=mean_of("lpips"),
    weights={"alexnet": _ALEXNET},
    min_size=32,
)
ARTFID = replace(
    FID,
    meaning="(1 + LPIPS) (1 + FID).",
    scorers=FID.scorers + LPIPS.scorers,
    function=_artfid,
    weights={**FID.weights, **LPIPS.weights},
)
AESTHETIC = Metric(
    meaning="LAION's improved aesthetic predictor, on the result.",
    better="higher",
    scorers=(lambda files: scorers.Aesthetic(files),),
    function=mean_of("aesthetic"),
    weights={"clip": _CLIP, "aesthetic": _AESTHETIC},
)
CS = Metric(
    meaning="Eq. 12: the cosine of C(result) and C(content).",
    better="higher",
    scorers=(lambda files: scorers.ExtractorSimilarity(files),),
    function=mean_of("cs"),
    uses_extractors=True,
)
SS = replace(CS, meaning="Eq. 13: the cosine of S(result) and S(style).", function=mean_of("ss"))
SSIM = Metric(
    meaning="SSIM of result and content, in RGB, with an 11 px Gaussian.",
    better="higher",
    scorers=(lambda files: scorers.Ssim(files),),
    function=mean_of("ssim"),
)
GM = Metric(
    meaning="Root mean square difference of the Gram matrices of result and style, averaged over "
    "VGG-16's relu1_2, relu2_2, relu3_2 and relu4_2.",
    better="lower",
    scorers=(lambda files: scorers.Perceptual(files),),
    function=mean_of("gm"),
    weights={"vgg": _VGG},
)
GM_DROP = replace(
    GM,
    meaning="The share by which the results' mean GM is below the untouched contents'.",
    better="higher",
    function=_drop("gm", "untouched"),
)
RESNET_GM = Metric(
    meaning="GM at the stem and the first three stages of ResNet-18, on which nothing trains.",
    better="lower",
    scorers=(lambda files: scorers.ResNetGrams(files),),
    function=mean_of("resnet_gm"),
    weights={"resnet": _RESNET},
)
RESNET_GM_DROP = replace(
    RESNET_GM,
    meaning="The share by which the results' mean ResNet GM is below the untouched contents'.",
    better="higher",
    function=_drop("resnet_gm", "resnet_untouched"),
)
FOUND = replace(
    RESNET_GM,
    meaning="The share of results that lie nearest their own reference, by ResNet GM, of all the "
    "references. Chance is one over their number.",
    better="higher",
    function=_found,
    chance=lambda styles: 1 / styles,
    min_styles=2,
)
EDGES = Metric(
    meaning="Correlation of the edge maps of result and content. Noise scores 0.",
    better="higher",
    scorers=(lambda files: scorers.Edges(files),),
    function=mean_of("edges"),
)
PD = replace(
    GM,
    meaning="Root mean square difference of result and content at VGG-16's relu4_2.",
    function=mean_of("pd"),
)
LEAK = Metric(
    meaning="How much nearer a result is to its reference than the same content's other results "
    "are, in hundredths of DINOv2's cosine, on grey images with equalised tones.",
    better="lower",
    scorers=(lambda files: scorers.Dino(files),),
    function=lambda results, styles: grid_mean(scorers.leak(results["dino"], styles["dino"])),
    weights={"dino": _DINO},
    min_styles=2,
)


def locate_weights(
    metrics: Iterable[str], download: bool = True
) -> tuple[dict[WeightFile, Path], dict[str, str]]:
    """The files that these metrics need, and for each metric that lacks one, the reason."""
    needs = {name: find_metric(name).weights.values() for name in metrics}
    paths, failures = {}, dict[str, str]()
    for file in dict.fromkeys([*files for files in needs.values()]):
        try:
            paths[file] = file.locate(download)
        except UserError as error:
            lacking = [name for name in needs if file in needs[name]]
            failures = dict.fromkeys(lacking, str(error).partition("\n")[0]) | failures
    return paths, failures
