"""How a run is going, in plain words, from its files alone."""

import statistics
from pathlib import Path
from typing import Literal, NamedTuple

from scadapter.configs.recipe import Recipe
from scadapter.pipelines.runtime.run_files import (
    ERROR,
    GAIN,
    GAIN_ERROR,
    MANIFEST,
    METRICS,
    read_counts,
    read_metrics,
)

# A gain counts if it is this many standard errors above 0, and no smaller than rounding could be.
_ERRORS, _LEAST_GAIN = 3, 0.002
_LAST_ROWS = 5


class Verdict(NamedTuple):
    level: Literal["good", "bad", "open"]
    reason: str
    figures: list[str]  # A sentence each for the filter, the losses and the learning score.

    @property
    def headline(self) -> str:
        return f"Verdict: {self.level}. {self.reason}"


def judge_run(recipe: Recipe, run: Path) -> Verdict:
    verdict = judge_adapter(recipe, run)
    if failed := next((stage for stage in recipe.stages if (run / stage / ERROR).exists()), None):
        cause = (run / failed / ERROR).read_text().partition(". ")[0].partition("\n")[0]
        return Verdict("bad", f"The stage {failed} failed. {cause.rstrip('.')}.", verdict.figures)
    return verdict


def judge_adapter(recipe: Recipe, run: Path, step: int | None = None) -> Verdict:
    """The verdict on training alone, up to `step`. It has no error's text, so may be published."""
    rows = read_metrics(run / "adapter" / METRICS)
    rows = [row for row in rows if row["step"] <= (step or recipe.adapter.steps)]
    scored = next((row for row in reversed(rows) if GAIN in row), None)
    figures = [*_pass_rates(recipe, run), *_losses(rows), *map(_gain, filter(None, [scored]))]
    is_trained, settings = bool(step) or (run / "adapter" / MANIFEST).exists(), recipe.adapter
    if settings.drop_style == 1:
        cause = "adapter.drop_style=1 hides every reference from training, so it learns no style."
        return Verdict("bad", f"{cause} Lower it.", figures)
    if not scored:
        when = "was not measured" if is_trained else "is measured at the first validation"
        return Verdict("open", f"Whether the adapter uses its reference {when}.", figures)
    if scored[GAIN] >= max(_ERRORS * scored[GAIN_ERROR], _LEAST_GAIN):
        return Verdict("good", "The adapter uses its style reference.", figures)
    if not is_trained:
        return Verdict("open", "The adapter does not use its style reference yet.", figures)
    return Verdict("bad", f"The adapter ignores its style reference. {_likely(recipe)}", figures)


def _likely(recipe: Recipe) -> str:
    settings = recipe.adapter
    if settings.drop_style > 0.5:
        return f"The likely cause is adapter.drop_style={settings.drop_style:g}: lower it."
    if settings.learning_rate > 0.01:
        return f"The likely cause is adapter.learning_rate={settings.learning_rate:g}: lower it."
    if (
        recipe.data == "triplets"
        and not settings.consistency_weight * settings.consistency_probability
    ):
        return "The consistency term is off, so it has seen no triplet."
    return "It may have learnt too little: raise adapter.steps, or adapter.learning_rate."


def _pass_rates(recipe: Recipe, run: Path) -> list[str]:
    if not recipe.styles or not (run / "triplets" / MANIFEST).exists():
        return []
    counts, rates = read_counts(run, "triplets")["styles"], []
    for name in filter(counts.__contains__, recipe.styles):
        kept, *dropped = (counts[name][key] for key in ("kept", "lost_content", "no_style"))
        rates.append(f"{name} {kept / (kept + sum(dropped)):.0%}")
    return [f"Renderings that passed the filter: {', '.join(rates)}."]


def _losses(rows: list[dict[str, float]]) -> list[str]:
    described = []
    for name in dict.fromkeys(name for row in rows for name in row if name.startswith("loss_")):
        term, values = name.removeprefix("loss_"), [row[name] for row in rows if name in row]
        held_out = [row[f"val_{term}"] for row in rows if f"val_{term}" in row]
        text = f"{term} {statistics.fmean(values[-_LAST_ROWS:]):.3g}"
        described.append(f"{text} ({held_out[-1]:.3g} held out)" if held_out else text)
    return [f"Loss at step {rows[-1]['step']:,.0f}: {', '.join(described)}."] if rows else []


def _gain(row: dict[str, float]) -> str:
    return (
        f"Learning score at step {row['step']:,.0f}: the right reference lowers the held-out "
        f"loss by {row[GAIN]:z.1%} (standard error {row[GAIN_ERROR]:.1%}), against a shuffled one."
    )
