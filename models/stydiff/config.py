"""The section `stydiff` of a recipe."""

from typing import Literal, Self

from pydantic import model_validator

from scadapter.configs.fields import BaseConfig, Count, NonNegative, Share

STYDIFF_TERMS = ("content", "style", "element", "diffusion", "texture")


class StyDiffConfig(BaseConfig):
    fusion: Literal["adain", "gram"] = "adain"
    width: Count = 320  # Of the conditioning module.
    alpha: NonNegative = 1.0  # The weight of the content term (Eq. 6),
    beta: NonNegative = 1.0  # of the style term (Eq. 7),
    gamma: NonNegative = 1.0  # of the element term (Eq. 9),
    delta: NonNegative = 1.0  # and of the diffusion term (Eq. 8).
    texture: NonNegative = 0.0  # Ours: the style term again, on the encoder's maps.
    style_loss: Literal["statistics", "aligned"] = "statistics"  # `aligned` is Eq. 7 as printed.
    layers: Count = 31  # Of the VDVAE, from the coarsest.
    min_noise: Share = 0.4  # X_output is predicted from at least this far along the schedule.

    @model_validator(mode="after")
    def _has_a_term(self) -> Self:
        if not any(self.weights.values()):
            raise ValueError("needs one of its weights to be above 0")
        return self

    @property
    def weights(self) -> dict[str, float]:
        values = (self.alpha, self.beta, self.gamma, self.delta, self.texture)
        return dict(zip(STYDIFF_TERMS, values, strict=True))
