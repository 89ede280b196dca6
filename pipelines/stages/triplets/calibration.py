"""The filter's two thresholds, measured for each style so that they suit any CLIP and source."""

import math
from typing import NamedTuple

import numpy as np
import torch

from scadapter.models.metrics.plain import edge_maps

_LEAST_WINS = 0.6  # Low, since a style that is mostly its palette leaves its LoRA little to add.
_TIE = 1e-3  # Batches round differently.
_UNRELATED_QUANTILE = 0.99
_RIDGE = 0.3  # Of the mean variance.
_FOLDS = 10
_LEAST_SEPARATION, _SIGNIFICANCE = 0.4, 0.01


def structure_threshold(renderings: torch.Tensor, contents: torch.Tensor) -> float:
    """The score that a rendering seldom reaches against another one's content.

    Both arguments are pixels (N, 3, H, W), in the same order.
    """
    scores = (edge_maps(renderings) @ edge_maps(contents).T).numpy()
    unrelated = scores[~np.eye(len(scores), dtype=bool)]
    return round(float(np.quantile(unrelated, _UNRELATED_QUANTILE, method="higher")), 4)


class Shifts(NamedTuple):
    """How far CLIP's embedding moved from each content to its rendering."""

    vectors: np.ndarray  # (N, embedding)
    contents: np.ndarray  # (N,): a whole number that stands for each one's content.
    strengths: np.ndarray  # (N,)


class StyleVerdicts(NamedTuple):
    took_style: np.ndarray  # (N,), bool
    # At the best threshold, the share of full-strength renderings that pass, less that of controls.
    separation: float
    wins: float  # The share of renderings that went further than their palette-only twin.


def filter_by_style(
    renderings: Shifts, controls: Shifts, palette_only: Shifts, direction: np.ndarray
) -> StyleVerdicts:
    """Which renderings moved further along a style's `direction` than the renderer alone moves.

    The threshold is the one that best tells the renderings from the `controls`, which were made
    without the style. If none does that well, the style is weak or absent, and only a rendering at
    full strength that beats every control passes.

    The palette alone may set renderings apart from the controls. So some have a twin in
    `palette_only`, with the same start and noise. Unless they mostly beat those, the LoRA and the
    prompt do nothing, and none passes.
    """
    is_full = renderings.strengths == 1
    if not is_full.any():
        return StyleVerdicts(is_full, 0.0, 0.0)
    scores, candidates, twins = _scores([renderings, controls, palette_only], controls, direction)
    score_of = dict(zip(renderings.contents.tolist(), scores, strict=True))
    rivals = np.array([score_of[content] for content in palette_only.contents.tolist()])
    wins = float((rivals > twins + _TIE).mean())
    gaps = _share_above(scores[is_full], candidates) - _share_above(candidates, candidates)
    # What chance alone would give, by the Kolmogorov-Smirnov test.
    chance = math.sqrt(-math.log(_SIGNIFICANCE) / 2 * (1 / is_full.sum() + 1 / len(candidates)))
    least = np.where(is_full, candidates.max(), np.inf)
    if gaps.max() >= max(_LEAST_SEPARATION, chance):
        best, plain = candidates[gaps.argmax()], np.median(candidates)
        least = plain + renderings.strengths * (best - plain)  # A partial one goes part of the way.
    took_style = (scores > least) & (wins >= _LEAST_WINS)
    return StyleVerdicts(took_style, round(float(gaps.max()), 3), round(wins, 3))


def _scores(groups: list[Shifts], controls: Shifts, direction: np.ndarray) -> list[np.ndarray]:
    """For each group, how far each of its pictures moved along the direction.

    As in Fisher's discriminant, the direction is first turned away from what varies among the
    controls anyway, such as blur. It is fitted without the content that it scores: otherwise the
    controls would look more alike than they are, and any rendering would stand out.
    """
    centre = controls.vectors.mean(0)
    scores = [np.zeros(len(group.vectors)) for group in groups]
    for fold in range(_FOLDS):
        others = controls.vectors[controls.contents % _FOLDS != fold] - centre
        scatter = others.T @ others
        ridge = _RIDGE * np.trace(scatter) / len(scatter) or 1.0
        turned = np.linalg.solve(scatter + ridge * np.eye(len(scatter)), direction)
        for group, values in zip(groups, scores, strict=True):
            rows = group.contents % _FOLDS == fold
            values[rows] = (group.vectors[rows] - centre) @ turned / (turned @ direction or 1.0)
    return scores


def _share_above(values: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    return (values > thresholds[:, None]).mean(1)
