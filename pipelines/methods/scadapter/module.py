"""SCAdapter's Lightning module: its batches, from the cache or from pixels, and their losses."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from lightning.pytorch.utilities import move_data_to_device
from safetensors.torch import load_file
from torch import Tensor

from scadapter.configs.recipe import Recipe
from scadapter.configs.triplets import ORIGINAL
from scadapter.data.datasets.controls import ControlReader
from scadapter.data.datasets.dropout import Dropout
from scadapter.data.datasets.reader import SampleReader, Tensors
from scadapter.data.datasets.renderings import Rendering, Renderings
from scadapter.data.datasets.schedule import Schedule
from scadapter.data.datasets.triplets import (
    LatentShape,
    TripletBatch,
    TripletDataset,
)
from scadapter.data.seeds import derive_rng
from scadapter.data.storage.shards import HELD_OUT, TRAIN
from scadapter.models.diffusion.backbone import ControlInput
from scadapter.models.diffusion.noising import NoisedBatch
from scadapter.models.diffusion.sampling import find_edges, make_control_images
from scadapter.models.inference.input_images import InputImage
from scadapter.models.inference.requests import Request
from scadapter.models.scadapter.adapter import Condition, PromptAdapter
from scadapter.models.scadapter.extractors import Extractors
from scadapter.models.scadapter.loading import clip_architecture, starting_adapter
from scadapter.models.scadapter.objective import SCAdapterObjective
from scadapter.pipelines.runtime.context import Context
from scadapter.pipelines.runtime.encoders import FrozenEncoders
from scadapter.pipelines.runtime.run_files import PROJECTORS
from scadapter.pipelines.runtime.stage_outputs import read_withheld, training_renderings
from scadapter.pipelines.training.module import MethodModule

_VALIDATED = 128  # The most samples for each term.


class MicroBatch(NamedTuple):
    """One device's samples for one forward and backward pass, by the term that takes them."""

    vanilla: TripletBatch | None = None
    consistency: TripletBatch | None = None
    crop: tuple[float, float] | None = None

    @property
    def by_term(self) -> dict[str, TripletBatch]:
        parts = {"vanilla": self.vanilla, "consistency": self.consistency}
        return {term: batch for term, batch in parts.items() if batch}

    @property
    def keys(self) -> list[str]:
        return [*batch.keys for batch in self.by_term.values()]


def read_extractors(context: Context) -> Extractors:
    weights = load_file(context.run / "extractor" / PROJECTORS)
    return Extractors(source=context.recipe.extractor.content, **weights)


def _blank_extractors(recipe: Recipe, patch_width: int) -> Extractors:
    embedding, vision = clip_architecture(recipe.models.location("clip"))
    width, count = vision.get("width", embedding), recipe.extractor.patch_statistics
    projector = torch.full((width, embedding), 1 / width)
    basis = torch.zeros(patch_width + 1, count) if count else None
    return Extractors(projector, torch.zeros_like(projector), recipe.extractor.content, basis)


def _is_live(context: Context) -> bool:
    return context.has_weights and context.recipe.adapter.features == "live"


def _control_reader(context: Context) -> ControlReader:
    images, styled = (
        SampleReader(context.shards(s), context.views) for s in ("curate", "triplets")
    )
    if (control := context.recipe.triplets.sampling.control) != "canny":
        return ControlReader(images, styled, partial(make_control_images, control=control))
    cache = None if _is_live(context) else context.shards("encode")
    return ControlReader(images, styled, find_edges, cache)


class SCAdapterModule(MethodModule):
    terms = ("vanilla", "consistency")
    reference_term = "consistency"

    def __init__(self, context: Context, has_data: bool = True) -> None:
        recipe, backbone = context.recipe, context.load_backbone()
        if not context.has_weights:
            cold = recipe.adapter.model_copy(update={"init": None})
            recipe = recipe.model_copy(update={"adapter": cold})
        encoders = FrozenEncoders(recipe, backbone.device)
        if has_data:
            extractors = read_extractors(context)
        else:
            takes_patches = _is_live(context) and encoders.has_patches
            extractors = _blank_extractors(
                recipe, encoders.clip.patch_width if takes_patches else 1
            )
        adapter, extractors = self.build_networks(recipe, backbone.unet, extractors)
        super().__init__(context, backbone, adapter)
        self.encoders = encoders
        extractors = extractors.to(backbone.device)
        self.objective = SCAdapterObjective(backbone, extractors, self.settings.consistency_weight)
        if has_data:
            self._open_data()

    def _open_data(self) -> None:
        context, recipe, settings, backbone = (
            self.context,
            self.context.recipe,
            self.settings,
            self.backbone,
        )
        # Live and cached training differ only in which stage's shards are read.
        stages = ("curate", "triplets") if settings.features == "live" else ("encode", "encode")
        images, styled = (SampleReader(context.shards(stage), context.views) for stage in stages)
        renderings = training_renderings(context, styled.shards)
        self.batches = TripletDataset(
            *(images, styled, renderings, LatentShape(*backbone.latent_shape)),
            *(Dropout.in_training(settings), recipe.style_words, backbone.tokenize),
            _control_reader(context) if settings.controlnet else None,
        )
        takes_source = settings.features == "cached" and settings.rendering_share < 1
        if settings.controlnet and takes_source:  # It reads the pixels too.
            window = settings.shuffle_window * len(recipe.curate.weights)
            images.shards.check_window(TRAIN, window, context.shards("curate"))
        withheld = read_withheld(context.folder).images["curate"]
        self.schedule = Schedule(
            *(images.shards, withheld, renderings, context.buckets, settings),
            *(recipe.training_seed, list(recipe.curate.weights.values())),
        )
        held_out = Renderings(styled.shards, HELD_OUT)
        self.held_out = replace(self.batches, renderings=held_out, dropout=Dropout())
        order = derive_rng(recipe.seed, "validation").permutation(len(held_out.targets))
        self.originals = [row for row in held_out.rows if row.style == ORIGINAL][:_VALIDATED]
        self.validation_samples = self.originals + [held_out.targets[n] for n in order[:_VALIDATED]]

    @staticmethod
    def build_networks(
        recipe: Recipe, unet: Any, extractors: Extractors
    ) -> tuple[PromptAdapter, Extractors]:
        """The adapter that training starts from, and the extractors that feed it."""
        settings, embedding = recipe.adapter, extractors.tuned.shape[1]
        start = settings.network, settings.init, recipe.extractor.patch_statistics
        return starting_adapter(unet, embedding, *start), extractors

    def load(self, step: int, slots: range) -> MicroBatch:
        vanilla, triplets, crop = self.schedule.samples(step, slots)
        seeds = [(self.context.recipe.training_seed, step, slot) for slot in slots]
        consistency = self.batches.consistency(triplets, seeds) if triplets else None
        return MicroBatch(self.batches.vanilla(vanilla, seeds), consistency, crop)

    def validation_group(self, sample: Rendering) -> object:
        return sample.style == ORIGINAL, sample.size

    def load_validation(self, samples: list[Rendering]) -> MicroBatch:
        seeds = [(self.context.recipe.seed, row.content, row.style) for row in samples]
        if samples[0].style == ORIGINAL:
            return MicroBatch(vanilla=self.held_out.vanilla(samples, seeds))
        return MicroBatch(consistency=self.held_out.consistency(samples, seeds))

    def load_shuffled(self, samples: list[Rendering]) -> MicroBatch | None:
        if not (batch := self.load_validation(samples).consistency):
            return None
        rows = self.held_out.renderings.rows

        def wrong_reference(target: Rendering) -> Tensors:
            others = [row for row in rows if row.content != target.content]
            others = [row for row in others if row.style != target.style or row.reference]
            rng = derive_rng(self.context.recipe.seed, "shuffled", target.content, target.style)
            # Where there is a choice, not an untouched image, which is never a right reference.
            others = [row for row in others if row.style != ORIGINAL] or others
            other = others[rng.integers(len(others))]
            return self.held_out.without_latents(other.reference or other.sample_id, 0)

        return MicroBatch(
            consistency=batch._replace(references=list(map(wrong_reference, samples)))
        )

    def load_blank(self, size: int) -> MicroBatch:
        side, width = self.context.recipe.resolution, len(self.objective.extractors.tuned)
        latents = LatentShape(*self.backbone.latent_shape)
        features = {"colour": torch.ones(size, width), "grey": torch.ones(size, width)}
        features["patches"] = torch.zeros(size, 1)
        if _is_live(self.context):
            features = {"pixels": torch.rand(size, 3, side, side)}
        draws = latents.blank(size, side)
        target = features | {"frame": draws["frame"], "moments": draws["noise"].repeat(1, 2, 1, 1)}
        draws |= dict.fromkeys(("drop_content", "drop_style"), torch.zeros(size, dtype=torch.bool))
        control = torch.zeros(size, 3, side, side) if self.settings.controlnet else None
        vanilla = TripletBatch([], self.backbone.blank_tokens(size), target, draws, control=control)
        references = [{key: value[row] for key, value in features.items()} for row in range(size)]
        has_triplets = self.settings.consistency_weight and self.settings.consistency_probability
        triplets = vanilla._replace(content=features, references=references)
        return MicroBatch(vanilla, triplets if has_triplets else None)

    def sample_losses(self, adapter: Any, batch: MicroBatch, training: bool) -> dict[str, Tensor]:
        return {term: self._loss(adapter, one, batch.crop) for term, one in batch.by_term.items()}

    def _loss(
        self, adapter: PromptAdapter, batch: TripletBatch, crop: tuple[float, float] | None = None
    ) -> Tensor:
        encoders, draws = self.encoders, batch.draws | {"frame": batch.target["frame"]}
        moments, text = encoders.moments(batch.target), self.backbone.encode_tokens(batch.prompts)
        weighting = self.settings.noise_shift, self.settings.snr_gamma
        noised = NoisedBatch.drawn(self.backbone, moments, draws, text, *weighting)
        if batch.control is not None:
            sampling = self.context.recipe.triplets.sampling
            seen = batch.control.float().expand(-1, 3, -1, -1)
            control = ControlInput(sampling.control, seen, sampling.control_scale)
            noised = noised._replace(control=control)
        if crop:
            noised = noised.cropped(crop, self.backbone.latent_shape[1])
        drops = draws["drop_content"], draws["drop_style"]
        if not (batch.content and batch.references):
            return self.objective.vanilla(adapter, encoders.features(batch.target), noised, drops)
        images = encoders.features(batch.content), encoders.features_of_each(batch.references)
        return self.objective.consistency(adapter, *images, batch.omega, noised, drops)

    def total(self, losses: dict[str, Tensor]) -> Tensor:
        return self.objective.joint(**losses)

    def grid_images(self) -> tuple[list[InputImage], dict[str, InputImage]]:
        def image(row: Rendering) -> InputImage:  # The cache has its source's shard names and rows.
            record = self.context.shards("triplets").read(row.sample_id)
            return InputImage(record.image(), self.context.recipe.resolution)

        contents = self.originals[:-1][: self.settings.sample_images]
        self._grid_rows = {image(row): row for row in self._references()}
        return list(map(image, contents)), {row.style: one for one, row in self._grid_rows.items()}

    def grid_conditioning(self, adapter: Any, row: int, requests: list[Request]) -> dict[str, Any]:
        """The features come from the cache, so that training need not load CLIP."""
        rows = self.originals[row], *(self._grid_rows[one.styles[0]] for one in requests)
        read = [self.batches.styled.read(one.sample_id, 0)[0] for one in rows]
        content, *references = move_data_to_device(read, self.backbone.device)
        images = (
            self.encoders.features_of_each([content]),
            self.encoders.features_of_each(references),
        )
        condition = Condition.of(self.objective.extractors, *images)
        guided = self.context.recipe.sampling.guidance > 1
        return adapter(condition.for_guidance() if guided else condition).as_kwargs()

    def _references(self) -> list[Rendering]:
        held_out, styles = self.held_out.renderings, self.context.recipe.style_names[1:]
        rows = (held_out.get(held_out.contents[-1], style) for style in styles)
        references = [row._replace(sample_id=row.reference or row.sample_id) for row in rows]
        return references[: self.settings.sample_images]
