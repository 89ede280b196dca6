"""Fine-tune the grayscale CLIP projector, which gives the content and style extractors."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import lightning
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save
from torch import Tensor

from scadapter.configs.errors import UserError
from scadapter.configs.export import WEIGHTS as EXPORT_WEIGHTS
from scadapter.configs.export import read_config
from scadapter.configs.training import ExtractorConfig
from scadapter.configs.triplets import ORIGINAL
from scadapter.data.datasets.reader import unpack
from scadapter.data.datasets.renderings import Renderings
from scadapter.data.grouping import in_batches
from scadapter.data.seeds import derive_rng
from scadapter.data.storage.files import write_bytes
from scadapter.data.storage.shards import HELD_OUT, TRAIN, SampleId, Shards
from scadapter.models.loading import export
from scadapter.models.loading.weight_files import loading
from scadapter.models.metrics.plain import retrieval_rate, silhouette
from scadapter.models.scadapter.clip import ClipFeatures
from scadapter.models.scadapter.extractors import BASIS, Extractors
from scadapter.models.scadapter.extractors import PROJECTOR as EXPORTED
from scadapter.models.scadapter.patches import fit_basis
from scadapter.models.scadapter.projector import NormalEquations, projector_loss
from scadapter.pipelines.runtime import stopping
from scadapter.pipelines.runtime.context import Context
from scadapter.pipelines.runtime.run_files import PROJECTOR, PROJECTORS
from scadapter.pipelines.runtime.stage_outputs import read_media, read_withheld, training_renderings
from scadapter.pipelines.runtime.trainers import BatchLoader, Trainer

_TUNING_SHARE = 5  # One content in this many is set aside to choose the ridge weight.
_BASIS_IMAGES = 10_000
_DISTRACTORS = 5000  # At most, in the gallery of the retrieval score.


class RegressionData(NamedTuple):
    grey: Tensor  # (N, width)
    target: Tensor  # (N, embedding)
    set_aside: Tensor  # (N,), bool

    def rows(self, index: Tensor) -> RegressionData:
        return RegressionData(*(part[index] for part in self))


def finish(context: Context) -> dict[str, Any]:
    cache = context.shards("encode")
    pretrained = load_file(context.run / "encode" / PROJECTOR)["pretrained"]
    extractors, counts = _inherited(context, pretrained) or _fitted(context, cache, pretrained)
    tensors = {key: one for key, one in extractors._asdict().items() if isinstance(one, Tensor)}
    write_bytes(context.folder / PROJECTORS, save(tensors))
    held_out = Renderings(cache, HELD_OUT)
    features = _read_features(context, cache, [row.sample_id for row in held_out.rows])
    centres = _centres(features)
    others = _distractors(context, cache)
    gallery = len(held_out.contents) + len(others.colour)
    return counts | {"gallery": gallery, "held_out": score(extractors, held_out, centres, others)}


def _distractors(context: Context, cache: Shards) -> ClipFeatures:
    """Source images that the projector was not fitted on. A small gallery is too easy."""
    sample_ids: list[SampleId] = []
    if context.recipe.encode.training_set:
        without = read_media(context.run).keys() | read_withheld(context.folder).keys_in("curate")
        samples = cache.scan(cache.catalogue(TRAIN))
        others = (sample_id for sample_id, meta in samples if meta["key"] not in without)
        sample_ids = list(itertools.islice(others, _DISTRACTORS))
    return _centres(_read_features(context, cache, sample_ids))


def _centres(features: ClipFeatures) -> ClipFeatures:
    return ClipFeatures(features.colour[:, 0], features.grey[:, 0])


def _inherited(context: Context, pretrained: Tensor) -> tuple[Extractors, dict[str, Any]] | None:
    """The projector of the export in `adapter.init`, whose adapter has learnt that C and S."""
    init = context.recipe.adapter.init
    if not init or not (folder := export.locate_start(init)).is_dir():
        return None
    config, settings = read_config(folder), context.recipe.extractor
    theirs = {"content": config.content_source, "patch_statistics": config.patch_statistics}
    for key, value in theirs.items():
        if value != getattr(settings, key):
            raise UserError(f"adapter.init has other extractors. Set extractor.{key}={value}.")
    with loading(init), safe_open(folder / EXPORT_WEIGHTS, "pt") as file:
        tuned = file.get_tensor(EXPORTED)
        basis = file.get_tensor(BASIS) if settings.patch_statistics else None
    if tuned.shape != pretrained.shape:
        raise UserError(f"adapter.init, {init}, is for another encoder than models.clip.")
    return Extractors(pretrained, tuned, settings.content, basis), {"solver": "adapter.init"}


def _fitted(
    context: Context, cache: Shards, pretrained: Tensor
) -> tuple[Extractors, dict[str, Any]]:
    settings, renderings = context.recipe.extractor, training_renderings(context, cache)
    features = _read_features(context, cache, [row.sample_id for row in renderings.rows])
    if settings.content == "colour":
        features = features._replace(grey=features.colour)
    pairs = make_pairs(renderings, features, pretrained)
    module = ExtractorModule(pretrained, settings)
    tuned = fit_projector(context, module, pairs)
    extractors = Extractors(pretrained, tuned, settings.content)
    if settings.patch_statistics:
        extractors = _with_basis(context, cache, renderings, extractors)
    return extractors, {
        "pairs": len(pairs.grey),
        "solver": settings.solver,
        "ridge": module.ridge,
        "error_before": module.moments.error(pretrained),
        "error_after": module.moments.error(tuned),
    }


def _with_basis(
    context: Context, cache: Shards, renderings: Renderings, extractors: Extractors
) -> Extractors:
    """Fit the patch statistics' components to a sample of the images that serve as references."""
    references = [row.reference or row.sample_id for row in renderings.rows]
    chosen = derive_rng(context.recipe.seed, "basis").permutation(len(references))[:_BASIS_IMAGES]
    records = [unpack(cache.read(one)) for one in sorted(references[n] for n in chosen)]
    colour, grey, patches = (
        torch.stack([record[key][-1] for record in records]).float() for key in ClipFeatures._fields
    )
    styles = extractors.style(ClipFeatures(colour, grey))
    count = context.recipe.extractor.patch_statistics
    return extractors._replace(basis=fit_basis(patches, styles, count))


def make_pairs(
    renderings: Renderings, features: ClipFeatures, pretrained: Tensor
) -> RegressionData:
    """Each view of each rendering, against its content's mean embedding over the full styles."""
    numbers = {content: number for number, content in enumerate(renderings.contents)}
    owner = torch.tensor([numbers[row.content] for row in renderings.rows])
    full = torch.tensor([row.strength == 1 for row in renderings.rows])
    sums = features.colour.new_zeros(len(numbers), *features.colour.shape[1:])
    sums.index_add_(0, owner[full], features.colour[full])
    targets = (sums / owner[full].bincount()[:, None, None]) @ pretrained
    set_aside = (owner % _TUNING_SHARE == 0).repeat_interleave(targets.shape[1])
    return RegressionData(features.grey.flatten(0, 1), targets[owner].flatten(0, 1), set_aside)


class ExtractorModule(lightning.LightningModule):
    """The first epoch sums the moments and chooses the ridge weight.

    The `ridge` solver then has the optimum at once; `descent` walks to it in further epochs.
    """

    pretrained: Tensor

    def __init__(self, pretrained: Tensor, settings: ExtractorConfig) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.settings, self.ridge = settings, settings.ridge[0]
        self.register_buffer("pretrained", pretrained)
        self.projector = torch.nn.Parameter(pretrained.clone())
        self._fitted, self._set_aside = (
            NormalEquations(*pretrained.shape),
            NormalEquations(*pretrained.shape),
        )
        self.moments = self._fitted
        self._pull = 0.0

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam([self.projector], self.settings.learning_rate)

    def training_step(self, pairs: RegressionData, index: int) -> None:
        stopping.check()
        if self.current_epoch == 0:
            self._fitted.add(*pairs.rows(~pairs.set_aside)[:2])
            self._set_aside.add(*pairs.rows(pairs.set_aside)[:2])
            return
        (optimiser,) = self.trainer.optimizers
        epochs = self.current_epoch - 1 + index / self.trainer.num_training_batches
        decay = 1 - epochs / self.settings.epochs
        optimiser.param_groups[0]["lr"] = self.settings.learning_rate * decay
        optimiser.zero_grad()
        loss = projector_loss(pairs.grey, pairs.target, self.projector, self.pretrained, self._pull)
        self.manual_backward(loss)
        optimiser.step()

    def on_train_epoch_end(self) -> None:
        if self.current_epoch > 0:
            return
        self.ridge = min(
            self.settings.ridge,
            key=lambda ridge: self._set_aside.error(self._fitted.solve(self.pretrained, ridge)),
        )
        self.moments = self._fitted + self._set_aside
        self._pull = self.ridge * self.moments.energy
        if self.settings.solver == "ridge":
            self.projector.data = self.moments.solve(self.pretrained, self.ridge).contiguous()


def fit_projector(context: Context, module: ExtractorModule, pairs: RegressionData) -> Tensor:
    settings = module.settings
    order = derive_rng(context.recipe.seed, "extractor").permutation(len(pairs.grey))
    batches = torch.from_numpy(order).split(settings.batch_size)
    epochs = 1 + settings.epochs if settings.solver == "descent" else 1
    Trainer(context.dist.device, max_epochs=epochs).fit(
        module, BatchLoader(context, batches, pairs.rows)
    )
    return module.projector.detach().cpu()


def score(
    extractors: Extractors,
    renderings: Renderings,
    features: ClipFeatures,
    distractors: ClipFeatures,
) -> dict[str, float]:
    """Whether S tells styles apart, and C finds a restyled image, better than CLIP does."""
    styles = sorted({row.style for row in renderings.rows})
    labels = torch.tensor([styles.index(row.style) for row in renderings.rows])
    plain = labels == styles.index(ORIGINAL)
    answers = torch.tensor([renderings.contents.index(row.content) for row in renderings.rows])

    def retrieval(embed: Callable[[ClipFeatures], Tensor]) -> float:
        vectors = embed(features)
        gallery = torch.cat([vectors[plain], embed(distractors)])
        return retrieval_rate(vectors[~plain], gallery, answers[~plain])

    return {
        "silhouette_clip": silhouette(extractors.embedding(features), labels),
        "silhouette_style": silhouette(extractors.style(features), labels),
        "retrieval_clip": retrieval(extractors.embedding),
        "retrieval_content": retrieval(extractors.content),
    }


def _read_features(context: Context, cache: Shards, sample_ids: list[SampleId]) -> ClipFeatures:
    """The cached features (samples, views, width), which are read in their shards' order."""

    def read(sample_id: SampleId) -> Tensor:
        record = unpack(cache.read(sample_id))
        return torch.stack([record["colour"], record["grey"]])

    def load(numbers: list[int]) -> tuple[list[int], Tensor]:
        return numbers, torch.stack([read(sample_ids[number]) for number in numbers])

    order = sorted(range(len(sample_ids)), key=sample_ids.__getitem__)
    features = torch.empty(
        len(sample_ids), *read(SampleId(next(iter(cache.catalogue(HELD_OUT))), 0)).shape
    )
    for numbers, values in BatchLoader(context, in_batches(order, 256), load):
        stopping.check()
        features[numbers] = values
    return ClipFeatures(*features.unbind(1))
