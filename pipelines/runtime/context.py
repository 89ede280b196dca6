"""All that a stage is given."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from scadapter.configs.recipe import Recipe
from scadapter.data.imaging.buckets import Buckets
from scadapter.data.storage.shards import Shards
from scadapter.pipelines.runtime import stopping
from scadapter.pipelines.runtime.distributed import DistributedContext
from scadapter.pipelines.runtime.progress import Progress
from scadapter.pipelines.runtime.tracking import WandbTracker
lazy from scadapter.data.imaging.views import Views
lazy from scadapter.models.diffusion.backbone import Backbone, load_backbone
lazy from scadapter.models.diffusion.precision import choose_dtype
lazy from scadapter.models.diffusion.weightless import build_backbone


@dataclass
class Context:
    recipe: Recipe
    run: Path
    stage: str
    dist: DistributedContext = field(default_factory=DistributedContext)
    part: tuple[int, int] = (0, 1)  # This process's number among all that share a split stage.
    tracker: WandbTracker = field(default_factory=WandbTracker)
    has_weights: bool = True  # If not, models are built from their configs, for an estimate.

    @property
    def folder(self) -> Path:
        return self.run / self.stage

    @property
    def buckets(self) -> Buckets:
        return Buckets(self.recipe.resolution, self.recipe.max_aspect)

    @property
    def views(self) -> Views:
        """The crops and flips that `encode` caches, and that training takes."""
        settings = self.recipe.encode
        return Views(self.buckets, self.recipe.seed, settings.views, settings.zoom)

    @property
    def workers(self) -> int:
        """The number of loader processes. On a CPU they would only take cores from the model."""
        if self.recipe.trainer.workers is not None:
            return self.recipe.trainer.workers
        return min(8, self.dist.cores - 1) if self.dist.device.type == "cuda" else 0

    def shards(self, stage: str | None = None) -> Shards:
        return Shards(self.run / (stage or self.stage), self.recipe.storage)

    def load_backbone(self) -> Backbone:
        recipe, device = self.recipe, self.dist.device
        dtype = choose_dtype(recipe.trainer.precision, device)
        if self.has_weights:
            backbone = load_backbone(recipe.models, device, dtype)
        else:
            backbone = build_backbone(recipe.models, dtype, recipe.training_controls)
        # `adapter` has settled this. For the little that `loras` trains, a GPU plays safe.
        checkpoints = recipe.trainer.gradient_checkpointing
        if checkpoints or (checkpoints is None and device.type == "cuda"):
            backbone.unet.enable_gradient_checkpointing()
        return backbone

    def progress(self, total: int, done: int, unit: str) -> Progress:
        return Progress(self.folder, self.part, total, done, unit, show=self.dist.is_main_process)

    def pending[Unit](
        self, units: Sequence[Unit], is_done: Callable[[Unit], bool], noun: str
    ) -> Iterator[Unit]:
        """This process's share of the units that are not done, with a bar; stops on a signal."""
        mine = units[self.part[0] :: self.part[1]]
        waiting = [unit for unit in mine if not is_done(unit)]
        with self.progress(len(mine), len(mine) - len(waiting), noun) as progress:
            for unit in waiting:
                stopping.check()
                yield unit
                progress.advance()
