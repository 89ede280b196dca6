"""All that a stage is given."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from scadapter.configs.recipe import Recipe
from scadapter.data.buckets import Buckets
from scadapter.data.shards import Shards
from scadapter.pipelines.running import stopping
from scadapter.pipelines.running.progress import Progress
from scadapter.pipelines.running.team import Team
from scadapter.pipelines.running.tracking import Tracker
lazy from scadapter.models.backbone import Backbone, load_backbone
lazy from scadapter.models.precision import choose_dtype


@dataclass
class Context:
    recipe: Recipe
    run: Path
    stage: str
    team: Team = field(default_factory=Team)
    part: tuple[int, int] = (0, 1)  # This process's number among all that share a split stage.
    tracker: Tracker = field(default_factory=Tracker)

    @property
    def folder(self) -> Path:
        return self.run / self.stage

    @property
    def buckets(self) -> Buckets:
        return Buckets(self.recipe.resolution, self.recipe.max_aspect)

    @property
    def workers(self) -> int:
        """On a CPU, loader processes would only take cores from the model."""
        if self.recipe.trainer.workers is not None:
            return self.recipe.trainer.workers
        return min(8, self.team.cores - 1) if self.team.device.type == "cuda" else 0

    def shards(self, stage: str | None = None) -> Shards:
        return Shards(self.run / (stage or self.stage), self.recipe.storage)

    def load_backbone(self) -> Backbone:
        device, settings = self.team.device, self.recipe.trainer
        backbone = load_backbone(
            self.recipe.models, device, choose_dtype(settings.precision, device)
        )
        if settings.gradient_checkpointing:
            backbone.unet.enable_gradient_checkpointing()
        return backbone

    def progress(self, total: int, done: int, unit: str) -> Progress:
        return Progress(self.folder, self.part, total, done, unit, show=self.team.leads)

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
