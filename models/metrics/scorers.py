"""The networks behind the metrics. All take RGB (B, 3, H, W) in [0, 1]."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity, interpolate, normalize
from torchvision.transforms.v2 import functional as transforms
lazy import open_clip
lazy import timm
lazy from torchmetrics.functional.image import lpips
lazy from torchmetrics.functional.image import structural_similarity_index_measure as ssim

from scadapter.models.diffusion.adapter_loading import load_encoder
from scadapter.models.diffusion.adapters import ImageFeatures
from scadapter.models.layers.gram import gram
from scadapter.models.layers.vgg import IMAGENET, Vgg
from scadapter.models.loading.weight_files import fill_from, read_tensors
from scadapter.models.metrics.fid import art_inception
from scadapter.models.metrics.plain import structure_similarity

Files = Mapping[str, Path]  # By their names in a metric's `weights`.


class ImageScorer(nn.Module, ABC):
    """It extracts features from each content and style once, and then scores results by them."""

    def __init__(self, files: Files) -> None:
        super().__init__()

    def content(self, pixels: Tensor) -> ImageFeatures:
        return {"pixels": pixels}

    def style(self, pixels: Tensor) -> ImageFeatures:
        return {}

    def compare_with(self, styles: list[ImageFeatures]) -> None:
        """Take note of all of a grid's styles, batch by batch, before any result is scored."""

    @abstractmethod
    def result(self, pixels: Tensor, content: ImageFeatures, style: ImageFeatures) -> ImageFeatures:
        """A metric's value for each result, or the features from which one is taken later."""


class Ssim(ImageScorer):
    def result(self, pixels: Tensor, content: ImageFeatures, style: ImageFeatures) -> ImageFeatures:
        original = content["pixels"].expand_as(pixels)
        return {"ssim": ssim(pixels, original, data_range=1.0, reduction="none")}  # type: ignore[dict-item]


class Lpips(ImageScorer):
    def __init__(self, files: Files) -> None:
        super().__init__(files)
        # The public class would download AlexNet by itself, to a cache that nodes may not share,
        # and would hand its own heads to torch.load, which refuses their old format.
        self.network = lpips._LPIPS(pretrained=False, net="alex", pnet_rand=True)
        heads = read_tensors(Path(lpips.__file__).with_name("lpips_models") / "alex.pth")
        for key, weight in heads.items():
            self.network.get_parameter(key).data.copy_(weight)
        weights = read_tensors(files["alexnet"])
        trunk = self.network.net
        trunk.load_state_dict(
            {key: weights[f"features.{key.partition('.')[2]}"] for key in trunk.state_dict()}
        )

    def result(self, pixels: Tensor, content: ImageFeatures, style: ImageFeatures) -> ImageFeatures:
        return {"lpips": self.network(pixels, content["pixels"], normalize=True).flatten()}


class Perceptual(ImageScorer):
    def __init__(self, files: Files) -> None:
        super().__init__(files)
        self.vgg = fill_from(Vgg(), files["vgg"])

    def content(self, pixels: Tensor) -> ImageFeatures:
        layers = self.vgg(pixels)
        return _grams(layers) | {"deep": layers[-1]}

    def style(self, pixels: Tensor) -> ImageFeatures:
        return _grams(self.vgg(pixels))

    def result(self, pixels: Tensor, content: ImageFeatures, style: ImageFeatures) -> ImageFeatures:
        own = self.content(pixels)
        deep = _rms(own["deep"] - content["deep"])
        return {
            "gm": _gram_distance(own, style),
            "untouched": _gram_distance(content, style),
            "pd": deep,
        }


class ResNetGrams(ImageScorer):
    """Gram distances by a network that no stage and no teacher trains on, to every style."""

    def __init__(self, files: Files) -> None:
        super().__init__(files)
        network = timm.create_model("resnet18", features_only=True, out_indices=(0, 1, 2, 3))
        self.network = fill_from(network, files["resnet"])
        self._styles: ImageFeatures = {}

    def style(self, pixels: Tensor) -> ImageFeatures:
        return _grams(self.network(transforms.normalize(pixels, **IMAGENET)))

    def compare_with(self, styles: list[ImageFeatures]) -> None:
        self._styles = {key: torch.cat([one[key] for one in styles]) for key in styles[0]}

    def content(self, pixels: Tensor) -> ImageFeatures:
        return self.style(pixels)

    def result(self, pixels: Tensor, content: ImageFeatures, style: ImageFeatures) -> ImageFeatures:
        own = self.style(pixels)
        each = [
            torch.cdist(own[key].flatten(1), grams.flatten(1)) / grams.shape[-1]
            for key, grams in self._styles.items()
        ]
        return {
            "nearest": torch.stack(each).mean(0).argmin(1),
            "resnet_gm": _gram_distance(own, style),
            "resnet_untouched": _gram_distance(content, style),
        }


class Edges(ImageScorer):
    def result(self, pixels: Tensor, content: ImageFeatures, style: ImageFeatures) -> ImageFeatures:
        return {"edges": structure_similarity(pixels, content["pixels"])}


class _Embedding(ImageScorer):
    """Styles and results go through one network, and are compared as sets."""

    def style(self, pixels: Tensor) -> ImageFeatures:
        return {type(self).__name__.lower(): self(pixels)}

    def result(self, pixels: Tensor, content: ImageFeatures, style: ImageFeatures) -> ImageFeatures:
        return self.style(pixels)


class Inception(_Embedding):
    def __init__(self, files: Files) -> None:
        super().__init__(files)
        self.network = art_inception(read_tensors(files["inception"]))

    def forward(self, pixels: Tensor) -> Tensor:
        return self.network(pixels)


class Dino(_Embedding):
    """Colour and tone are taken away first, since those are meant to come from the reference."""

    def __init__(self, files: Files) -> None:
        super().__init__(files)
        self.network = timm.create_model("vit_small_patch14_dinov2", dynamic_img_size=True)
        self.network.load_state_dict(read_tensors(files["dino"]))

    def forward(self, pixels: Tensor) -> Tensor:
        side = min(224, 14 * round(pixels.shape[-1] / 14))
        grey = transforms.equalize(transforms.rgb_to_grayscale(pixels))
        grey = interpolate(grey, (side, side), mode="bilinear", antialias=True)
        features = self.network(transforms.normalize(grey.expand(-1, 3, -1, -1), **IMAGENET))
        return normalize(features, dim=-1)


class Aesthetic(ImageScorer):
    ENCODER = "ViT-L-14-quickgelu"

    def __init__(self, files: Files) -> None:
        super().__init__(files)
        clip = open_clip.create_model(self.ENCODER, str(files["clip"]))
        self.visual, self.preprocess = clip.visual, open_clip.get_model_preprocess_cfg(clip)
        weights = read_tensors(files["aesthetic"])
        # Five linear layers with nothing between them but dropout, which the numbers skip.
        self.layers = nn.Sequential()
        for number in (0, 2, 4, 6, 7):
            outputs, inputs = weights[f"layers.{number}.weight"].shape
            self.layers.add_module(str(number), nn.Linear(inputs, outputs))
        self.layers.load_state_dict({k.removeprefix("layers."): v for k, v in weights.items()})

    def result(self, pixels: Tensor, content: ImageFeatures, style: ImageFeatures) -> ImageFeatures:
        settings: dict[str, Any] = self.preprocess
        pixels = interpolate(pixels, settings["size"], mode="bicubic", antialias=True).clamp(0, 1)
        embedding = self.visual(transforms.normalize(pixels, settings["mean"], settings["std"]))
        return {"aesthetic": self.layers(normalize(embedding, dim=-1)).flatten()}


class ExtractorSimilarity(ImageScorer):
    """CS and SS come from an adapter's own extractors, so they are no independent evidence."""

    def __init__(self, files: Files) -> None:
        super().__init__(files)
        self.encoder = load_encoder(files["adapter"])

    def content(self, pixels: Tensor) -> ImageFeatures:
        return self.encoder(pixels, True, False)

    def style(self, pixels: Tensor) -> ImageFeatures:
        return self.encoder(pixels, False, True)

    def result(self, pixels: Tensor, content: ImageFeatures, style: ImageFeatures) -> ImageFeatures:
        own = self.encoder(pixels, True, True)
        return {
            "cs": cosine_similarity(own["content"], content["content"]),
            "ss": cosine_similarity(own["style"], style["style"]),
        }


def leak(results: Tensor, styles: Tensor) -> Tensor:
    """Each result's leak, from unit vectors (contents, styles, width) and (styles, width).

    What a method does to all its results, such as blurring them, cancels out.
    """
    others = (results.sum(1, keepdim=True) - results) / (len(styles) - 1)
    return 100 * ((results - others) * styles).sum(-1)


def _grams(layers: list[Tensor]) -> ImageFeatures:
    return {f"gram{depth}": gram(maps) for depth, maps in enumerate(layers)}


def _gram_distance(grams: ImageFeatures, style: ImageFeatures) -> Tensor:
    return torch.stack([_rms(grams[key] - style[key]) for key in style]).mean(0)


def _rms(values: Tensor) -> Tensor:
    return values.square().flatten(1).mean(1).sqrt()
