"""An ablation: variants of a recipe by seeds, as runs that share every stage they can."""

import contextlib
import functools
import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import RootModel

from scadapter.configs.documents import did_you_mean, find_document, read_document, validate
from scadapter.configs.errors import UserError
from scadapter.configs.evaluation import WITHOUT_TRAINING
from scadapter.configs.fields import Name
from scadapter.configs.loading import change_recipe
from scadapter.configs.recipe import Recipe
from scadapter.pipelines.commands.status import deletion_lines
from scadapter.pipelines.commands.sweep import folder_name, sweep_variants
from scadapter.pipelines.runner.branching import branch
from scadapter.pipelines.runner.execution import Job
from scadapter.pipelines.runner.folder import check_folder, find_doomed, mark_as_run
from scadapter.pipelines.runner.ownership import delete, own_files, refuse_inputs
from scadapter.pipelines.runner.planning import ADAPTER, EVALUATE, Stage, stages_of
from scadapter.pipelines.runner.staleness import plan_run, refuse_stale, stage_statuses
from scadapter.pipelines.runtime.run_files import wandb_group

log = logging.getLogger(__name__)
FOLDER = "ablation"
MAX_RUNS = 1000


class _Variants(RootModel[dict[Name, dict[str, object] | None]]):
    pass


@dataclass
class Trial:
    """One variant under one seed."""

    variant: str
    recipe: Recipe
    run: Path
    owners: dict[Stage, Trial]  # For each stage that it borrows, the run that makes it.

    def has_finished(self, stages: Sequence[Stage]) -> bool:
        statuses = stage_statuses(self.recipe, self.run, stages)
        return all(one.is_done for one in statuses if one.stage in stages)

    @property
    def stages(self) -> tuple[Stage, ...]:
        return stages_of(self.recipe)

    def claim(self, group: str | None = None) -> None:
        check_folder(self.recipe, self.run)
        mark_as_run(self.run, group)

    def doomed(self, stages: Sequence[Stage]) -> list[Path]:
        """What `--discard-stale` deletes of it. A link is none of its work."""
        statuses = plan_run(self.recipe, self.run, stages, discard_stale=True)
        return [
            one
            for one in find_doomed(self.recipe, self.run, statuses, stages)
            if not one.is_symlink()
        ]

    def link(self, base: Trial, discard_stale: bool) -> None:
        """Borrow what others make, and start its own stages from what of `base` fits.

        The links are relative, so the run's folder may be moved as a whole.
        """
        self.claim(wandb_group(base.run))
        for number, stage in enumerate(self.stages):
            folder, owner = self.run / stage.name, self.owners.get(stage)
            target = owner and Path(os.path.relpath(owner.run / stage.name, self.run))
            if folder.is_symlink() and folder.readlink() != target:
                folder.unlink()
            if target and discard_stale and not folder.is_symlink() and folder.exists():
                status = stage_statuses(self.recipe, self.run, ())[number]
                if status.state == "stale":
                    refuse_inputs(self.recipe, self.run, doomed := own_files(folder, stage.name))
                    delete(self.run, doomed)
            if target:
                with contextlib.suppress(FileExistsError):
                    folder.symlink_to(target)
        if self.run != base.run:
            data = self.stages[: self.stages.index(ADAPTER)]
            if own := [stage for stage in data if stage not in self.owners]:
                branch(self.recipe, base.run, self.run, own)


@dataclass
class Ablation:
    base: Trial
    trials: list[Trial]  # Those that the table has.
    options: list[str]  # Those of `scadapter ablate` that choose them.

    @property
    def folder(self) -> Path:
        return self.base.run / FOLDER

    def work(self) -> list[tuple[Trial, tuple[Stage, ...]]]:
        """Each run with the stages to take it through, owners before those that borrow."""
        needed: dict[Path, tuple[Trial, set[Stage]]] = {}
        for trial in self.trials:
            for stage in trial.stages:
                owner = trial.owners.get(stage, trial)
                needed.setdefault(owner.run, (owner, set()))[1].add(stage)
        return [
            (owner, tuple(s for s in owner.stages if s in its)) for owner, its in needed.values()
        ]

    def with_freed_first(self) -> list[tuple[Trial, tuple[Stage, ...]]]:
        """`work`, after the stages whose files were deleted and that an unfinished run borrows."""
        wanted: dict[tuple[Path, Stage], Trial] = {}
        for trial in self.trials:
            if not trial.has_finished(trial.stages):
                wanted |= {(owner.run, stage): owner for stage, owner in trial.owners.items()}
        freed = [
            (owner, owner.stages[: owner.stages.index(stage) + 1])
            for (_, stage), owner in wanted.items()
            if stage_statuses(owner.recipe, owner.run, ())[owner.stages.index(stage)].state
            == "freed"
        ]
        return [*freed, *self.work()]

    def describe(self, discard_stale: bool) -> str:
        lines, deletions = [], []
        for trial, stages in self.work():
            lines.append(f"{trial.run}: {', '.join(stage.name for stage in stages)}")
            if not discard_stale:
                statuses = stage_statuses(trial.recipe, trial.run, stages)
                refuse_stale([one for one in statuses if not one.folder.is_symlink()])
            elif not trial.has_finished(stages):
                deletions += deletion_lines(trial.run, trial.doomed(stages))
        return "\n".join(lines + deletions)

    def jobs(self, discard_stale: bool) -> Iterator[Job]:
        """The jobs of the unfinished runs, so that several commands may share the variants out."""
        self.base.claim()  # It holds the table, even if no variant takes a stage from it.
        for trial, stages in self.with_freed_first():
            trial.link(self.base, discard_stale)
            if not trial.has_finished(stages):
                log.info("%s:", trial.run)
                yield Job(trial.recipe, trial.run, stages, None, discard_stale)

    def finished(self) -> Ablation:
        trials = [trial for trial in self.trials if trial.has_finished(trial.stages)]
        if not trials:
            raise UserError(f"No run of {self.folder} is finished with these settings.")
        if len(trials) < len(self.trials):
            log.warning("Only %d of the %d runs are finished.", len(trials), len(self.trials))
        return replace(self, trials=trials)


def plan_ablation(
    recipe: Recipe,
    run: Path,
    file: str | None,
    variants: Sequence[str],
    seeds: int,
    sweeps: Sequence[str] = (),
) -> Ablation:
    """The recipe's own run is the unchanged variant's first seed, so nothing of it is made again.

    Owners are chosen among all of the file's variants, so they do not depend on the selection.
    """
    path = find_document("ablation", file or recipe.method)
    changes = validate(_Variants, read_document(path)).root
    for name in variants:
        if name not in changes:
            raise UserError(
                f"There is no variant {name}. There are: {', '.join(changes)}."
                + did_you_mean(name, changes)
            )
    options = [f"--plan={path.absolute()}", f"--seeds={seeds}", f"--variants={','.join(variants)}"]
    options += [f"--sweep={sweep}" for sweep in sweeps]
    steps: dict[str, list[dict[str, object]]] = {name: [one or {}] for name, one in changes.items()}
    if sweeps:  # Of the recipe itself, unless variants are named.
        steps, variants = (
            sweep_variants({name: steps[name] for name in variants}, sweeps, MAX_RUNS),
            [],
        )
    if not 0 < seeds * len(steps) <= MAX_RUNS:
        raise UserError(f"An ablation has from 1 to {MAX_RUNS:,} runs. Change --seeds.")
    base = Trial("", recipe, run, {})
    makers = [(stage, stage.settings(recipe), base) for stage in base.stages]
    trials = []
    for name, layers in steps.items():
        try:
            varied = functools.reduce(
                lambda r, one: change_recipe(r, one, path.parent), layers, recipe
            )
        except UserError as error:
            if variants and name not in variants:
                continue
            raise UserError(f"The variant {name}{f' of {path}' * (not sweeps)}: {error}") from None
        for number in range(1 if varied.evaluate.baseline in WITHOUT_TRAINING else seeds):
            seed = {"adapter": {"seed": varied.training_seed + number}} if number else {}
            seeded = change_recipe(varied, seed, path.parent)
            folder = run / FOLDER / folder_name(name) / f"seed-{seeded.training_seed}"
            trial = Trial(name, seeded, run if seeded == recipe else folder, {})
            for stage in trial.stages if trial.run != run else ():
                settings = stage.settings(seeded)
                same = (
                    maker for its, theirs, maker in makers if (its, theirs) == (stage, settings)
                )
                if stage is not EVALUATE and (owner := next(same, None)):
                    trial.owners[stage] = owner
                else:
                    makers.append((stage, settings, trial))
            trials.append(trial)
    chosen = [trial for trial in trials if not variants or trial.variant in variants]
    return Ablation(base, chosen, options)
