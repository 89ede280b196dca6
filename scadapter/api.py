"""`scadapter.run`: the command `scadapter run`, for notebooks and scripts."""

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from scadapter.commands import execute_jobs, locate_recipe, locate_run, set_up_logging
from scadapter.configs.errors import UserError
from scadapter.configs.loading import load_recipe
from scadapter.configs.recipe import Recipe
from scadapter.data.storage.files import read_json
from scadapter.pipelines.reporting.verdict import Verdict, judge_run
from scadapter.pipelines.runner.execution import Job, RanksFailedError
from scadapter.pipelines.runner.planning import select_stages
from scadapter.pipelines.runtime import stopping
from scadapter.pipelines.runtime.run_files import ERROR, MANIFEST

type PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Run:
    """A run's folder, as it is now."""

    folder: Path
    recipe: Recipe

    @property
    def export(self) -> Path | None:
        """The folder for `SCAdapterPipeline.from_pretrained`, once there is one."""
        return self.folder / "export" if (self.folder / "export" / MANIFEST).exists() else None

    @property
    def scores(self) -> dict[str, float | None]:
        """Each score's value. `evaluate/metrics.json` has their intervals and methods."""
        path = self.folder / "evaluate" / "metrics.json"
        return (
            {name: one["value"] for name, one in read_json(path).items()} if path.exists() else {}
        )

    @property
    def verdict(self) -> Verdict:
        return judge_run(self.recipe, self.folder)


def run(
    recipe: PathLike,
    out: PathLike | None = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    only: str | None = None,
    until: str | None = None,
    from_run: PathLike | None = None,
    discard_stale: bool = False,
) -> Run:
    """Run a recipe here: skip what is finished, and resume what is not.

    A mistake raises `UserError`. Ctrl-C saves, and raises `KeyboardInterrupt`; another signal
    saves, and raises `StoppedError`.

    Args:
        recipe: A built-in name, a YAML file, or a run's folder.
        out: The run's folder. Default: `runs/<recipe>`.
        overrides: Settings by their dotted keys, as in `{"adapter.steps": 500}`.
        only: Run this stage alone.
        until: Stop after this stage.
        from_run: A run whose work a new one takes, as far as it fits.
        discard_stale: Delete and redo what was made under other settings.
    """
    if only and until:
        raise UserError("Give `only` or `until`, and not both.")
    if not logging.getLogger("scadapter").handlers:
        set_up_logging()
    name = locate_recipe(os.fspath(Path(recipe).absolute() if isinstance(recipe, Path) else recipe))
    settings, folder = load_recipe(name, [overrides or {}]), locate_run(name, out)
    origin = Path(from_run).expanduser().absolute() if from_run else None
    job = Job(settings, folder, select_stages(settings, only, until), None, discard_stale, origin)
    with stopping.listening():
        try:
            execute_jobs([job])
        except RanksFailedError:
            errors = (folder / stage / ERROR for stage in settings.stages)
            causes = (path.read_text() for path in errors if path.exists())
            raise UserError(next(causes, "A process failed. Its message is above.")) from None
        except stopping.StoppedError:
            if stopping.by_user():
                raise KeyboardInterrupt from None
            raise
    return Run(folder, settings)
