"""SCAdapter's Lightning module: the joint objective (Eq. 11)."""

from dataclasses import replace
from typing import Any, NamedTuple, Self

from PIL import Image
from torch import Tensor

from scadapter.configs.recipe import Recipe
from scadapter.data.batches import Batch, Batches, LatentShape
from scadapter.data.cache import Reader
from scadapter.data.dropout import Dropout
from scadapter.data.renderings import Renderings
from scadapter.data.schedule import Schedule
from scadapter.data.shards import HELD_OUT
from scadapter.models.adapter import PromptAdapter
from scadapter.models.extractors import PROJECTOR
from scadapter.models.losses import joint_loss
from scadapter.models.warm_start import starting_adapter
from scadapter.pipelines.encoders import Encoders
from scadapter.pipelines.methods.scadapter_objective import Frozen
from scadapter.pipelines.methods.scadapter_validation import Validation
from scadapter.pipelines.running.context import Context
from scadapter.pipelines.running.split import read_withheld
from scadapter.pipelines.stages.encode import run_views
from scadapter.pipelines.stages.extractor import read_extractors
from scadapter.pipelines.stages.screening import training_renderings
from scadapter.pipelines.training.module import MethodModule


class Pass(NamedTuple):
    """One device's samples for one forward and backward pass."""

    vanilla: Batch
    consistency: Batch | None

    @property
    def keys(self) -> list[str]:
        return [key for batch in self if batch for key in batch.keys]


class Module(MethodModule):
    TERMS = ("vanilla", "consistency")
    adapter: PromptAdapter

    def __init__(self, context: Context, frozen: Frozen, adapter: PromptAdapter) -> None:
        super().__init__(context, frozen.backbone, adapter)
        self.frozen, self.batches = frozen, _batches(context, frozen)
        self.schedule = Schedule(
            self.batches.images.shards,
            read_withheld(context.folder).images["curate"],
            self.batches.renderings,
            context.buckets,
            self.settings,
            context.recipe.training_seed,
        )
        held_out = replace(
            self.batches,
            renderings=Renderings(self.batches.styled.shards, HELD_OUT),
            dropout=Dropout(),
        )
        self.validation = Validation(context, frozen, held_out)

    @classmethod
    def build(cls, context: Context) -> Self:
        recipe, backbone = context.recipe, context.load_backbone()
        extractors, encoders = read_extractors(context), Encoders(recipe.models, backbone.device)
        frozen = Frozen(backbone, encoders, extractors, recipe.adapter.noise_shift)
        return cls(
            context, frozen, cls.first_adapter(recipe, backbone.unet, extractors.tuned.shape[1])
        )

    @staticmethod
    def first_adapter(recipe: Recipe, unet: Any, embedding: int) -> PromptAdapter:
        return starting_adapter(unet, embedding, recipe.adapter.network, recipe.adapter.init)

    @classmethod
    def exported(
        cls, context: Context, weights: dict[str, Tensor]
    ) -> tuple[dict[str, Tensor], dict[str, Any]]:
        extractors, network = read_extractors(context), context.recipe.adapter.network
        if "style_tokenizer.inner.bias" in weights:  # A warm start may have widened it.
            hidden = len(weights["style_tokenizer.inner.bias"])
            network = network.model_copy(update={"hidden_size": hidden})
        config = {"network": network, "content_source": extractors.source}
        return weights | {PROJECTOR: extractors.tuned}, config

    def load(self, step: int, slots: range) -> Pass:
        vanilla, triplets = self.schedule.samples(step, slots)
        seeds = [(self.context.recipe.training_seed, step, slot) for slot in slots]
        consistency = self.batches.consistency(triplets, seeds) if triplets else None
        return Pass(self.batches.vanilla(vanilla, seeds), consistency)

    def losses(self, batch: Pass) -> dict[str, Tensor]:
        parts = {term: part for term, part in batch._asdict().items() if part}
        return {term: self.frozen.loss(self.adapter, part).mean() for term, part in parts.items()}

    def total(self, losses: dict[str, Tensor]) -> Tensor:
        weight = self.settings.consistency_weight
        return joint_loss(losses["vanilla"], losses.get("consistency"), weight)

    def validation_losses(self, adapter: PromptAdapter) -> dict[str, float]:
        return self.validation.losses(adapter)

    def sample_sheet(self, adapter: PromptAdapter) -> Image.Image | None:
        return self.validation.draw_grid(adapter)


def _batches(context: Context, frozen: Frozen) -> Batches:
    """Live and cached training differ only in which stage's shards are read."""
    settings, views = context.recipe.adapter, run_views(context)
    stages = ("curate", "triplets") if settings.features == "live" else ("encode", "encode")
    images, styled = (Reader(context.shards(stage), views) for stage in stages)
    renderings = training_renderings(context, styled.shards)
    shape = LatentShape(*frozen.backbone.latent_shape)
    dropout, words = Dropout.in_training(settings), context.recipe.style_words
    return Batches(images, styled, renderings, shape, dropout, words, frozen.backbone.tokenize)
