"""The methods that a recipe may name."""

from typing import Annotated, Literal, NamedTuple

from pydantic import AfterValidator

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
