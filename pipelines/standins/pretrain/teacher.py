"""Training the painter's teacher, on VGG-16's statistics and on those of small patches."""

from pathlib import Path

import torch
from safetensors.torch import save
from torch import Tensor
from torch.nn.functional import avg_pool2d, conv2d, cosine_similarity, normalize

from scadapter.data.storage.files import write_bytes
from scadapter.models.layers.adain import channel_statistics
from scadapter.models.layers.gram import gram
from scadapter.models.layers.vgg import Vgg
from scadapter.models.loading.weight_files import fill_from
from scadapter.models.metrics.catalogue import GM
from scadapter.models.teachers.network import Teacher
from scadapter.pipelines.standins import PAINTER
from scadapter.pipelines.standins.pretrain.loop import DEVICE, for_saving, optimise
from scadapter.pipelines.standins.pretrain.pictures import Pictures

FILE = "teacher.safetensors"
STEPS, BATCH, SIDE = 2400, 8, 72
CONTENT_WEIGHT = 0.6


def load_vgg() -> Vgg:
    vgg = fill_from(Vgg(), GM.weights["vgg"].locate())
    return vgg.to(DEVICE).to(memory_format=torch.channels_last)


def relative_gap(ours: Tensor, theirs: Tensor) -> Tensor:
    """The distance of each pair, against a size halfway between that of its own and the mean."""
    sizes = theirs.float().flatten(1).norm(dim=1)
    return ((ours - theirs).float().flatten(1).norm(dim=1) / sizes.lerp(sizes.mean(), 0.5)).mean()


def texture_loss(ours: list[Tensor], theirs: list[Tensor]) -> Tensor:
    """The gap in Gram matrices and in channel statistics, over the layers of VGG-16."""
    pairs = zip(ours, theirs, strict=True)
    gaps = [relative_gap(f(a), f(b)) for a, b in pairs for f in (gram, channel_statistics)]
    return torch.stack(gaps).mean()


def patch_loss(ours: Tensor, theirs: Tensor) -> Tensor:
    """The sliced Wasserstein distance of colours, and of patches at three scales.

    It reads pixels, so a faint pattern that only VGG responds to cannot satisfy it.
    """

    def gap(filters: Tensor, pooling: int) -> Tensor:
        filters = normalize(filters.flatten(1)).view(filters.shape)
        responses = conv2d(avg_pool2d(both, pooling), filters, stride=3 if pooling == 1 else 2)
        return relative_gap(*responses.flatten(2).float().sort().values.chunk(2))

    both = torch.cat([ours, theirs]) - 0.5
    gaps = [2 * gap(torch.randn(16, 3, 1, 1, device=DEVICE), 2)]
    for pooling in (1, 2, 4):
        filters = torch.randn(24, 3, 4, 4, device=DEVICE) + torch.randn(24, 1, 4, 4, device=DEVICE)
        gaps.append(gap(filters - filters.mean((2, 3), keepdim=True), pooling))
    return torch.stack(gaps).mean()


def content_loss(ours: Tensor, theirs: Tensor) -> Tensor:
    """One less the correlation of the outlines, in which tone and contrast do not count."""

    def outlines(pixels: Tensor, pooling: int) -> Tensor:
        small = avg_pool2d(pixels.mean(1, keepdim=True), pooling)
        return (small - avg_pool2d(small, 5, 1, 2, count_include_pad=False)).flatten(1)

    alike = [cosine_similarity(outlines(ours, n), outlines(theirs, n), eps=0.1) for n in (2, 4)]
    return 1 - torch.stack(alike).mean()


def write_teacher(out: Path, checkpoints: Path) -> None:
    teacher, pictures, vgg = Teacher("zeros"), Pictures(), load_vgg()

    @torch.compile(dynamic=False)
    def paint(contents: Tensor, references: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        results = teacher(contents, teacher.describe(references), noise)
        return results, texture_loss(vgg(results), vgg(references))

    def loss(_: int) -> Tensor:
        contents, references = pictures.contents(BATCH, SIDE), pictures.references(BATCH, SIDE)
        noise = torch.randn(teacher.noise_shape(contents), device=DEVICE)
        results, texture = paint(contents, references, noise)
        style = texture + 0.5 * patch_loss(results, references)
        return style + CONTENT_WEIGHT * content_loss(results, contents)

    optimise([teacher], loss, STEPS, 4e-3, checkpoints / "teacher.pt")
    write_bytes(out / PAINTER.name / FILE, save(for_saving(teacher).state_dict()))
