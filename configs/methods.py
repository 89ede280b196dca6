"""The methods that a recipe may name, and the settings that belong to one of them alone."""

from typing import Annotated, Literal, NamedTuple, Self

from pydantic import AfterValidator, model_validator

from scadapter.configs.fields import Count, NonNegative, Section, Share

STYDIFF_TERMS = ("content", "style", "element", "diffusion", "texture")
Data = Literal["triplets", "pairs"]


class Method(NamedTuple):
    title: str
    data: Data  # What it trains on, which decides the stages of its runs.
    needs: tuple[str, ...]  # Its keys of `models` beside the backbone, the image encoder first.


METHODS = {
    "scadapter": Method("SCAdapter", "triplets", ("clip",)),
    "ip-adapter": Method("IP-Adapter baseline", "triplets", ("clip",)),
    "stydiff": Method("StyDiff", "pairs", ("encoder", "vdvae")),
}


def _known(name: str) -> str:
    if name not in METHODS:
        raise ValueError(f"should be one of {', '.join(METHODS)}")
    return name


MethodName = Annotated[str, AfterValidator(_known)]


class StyDiff(Section):
    fusion: Literal["adain", "gram"] = "adain"
    width: Count = 320  # Of the conditioning module.
    alpha: NonNegative = 1.0  # The weight of the content term (Eq. 6),
    beta: NonNegative = 1.0  # of the style term (Eq. 7),
    gamma: NonNegative = 1.0  # of the element term (Eq. 9),
    delta: NonNegative = 1.0  # and of the diffusion term (Eq. 8).
    texture: NonNegative = 0.0  # Ours: the style term again, on the encoder's maps.
    style_loss: Literal["statistics", "aligned"] = "statistics"  # `aligned` is Eq. 7 as printed.
    layers: Count = 31  # Of the VDVAE, from the coarsest.
    min_noise: Share = (
        0.4  # X_output is predicted from this far along the noise schedule, or further.
    )

    @model_validator(mode="after")
    def _has_a_term(self) -> Self:
        if not any(self.weights.values()):
            raise ValueError("needs one of its weights to be above 0")
        return self

    @property
    def weights(self) -> dict[str, float]:
        values = (self.alpha, self.beta, self.gamma, self.delta, self.texture)
        return dict(zip(STYDIFF_TERMS, values, strict=True))
