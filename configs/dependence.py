"""The one rule for what a stage depends on.

Each setting is annotated with `Affects`, or takes the annotation of its section. It names the first
stage whose result the setting changes. That stage depends on the setting, and so do all later ones.
"""

from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

STAGES = (
    "curate", "pairs", "loras", "triplets", "encode", "extractor", "adapter", "export", "evaluate",
)  # fmt: skip


@dataclass(frozen=True)
class Affects:
    first: str | None  # None for a setting that only says how the work is done or watched.
    revises: tuple[str, ...] = ()  # These stages keep their work when it changes, and go on.
    skips: tuple[str, ...] = ()  # These later stages do not depend on it.

    def reaches(self, stage: str) -> bool:
        later = STAGES[STAGES.index(self.first) :] if self.first else ()
        return stage in later and stage not in self.skips


NO_STAGE = Affects(None)
# The shards are kept, and only which images are picked or held out changes.
SELECTION = Affects("curate", revises=("curate", "pairs"))


def find_dependence(recipe: BaseModel, key: str) -> Affects:
    """The annotation nearest to the setting with this dotted `key`."""
    found: list[Affects] = []
    node: Any = recipe
    for part in key.split("."):
        if isinstance(node, BaseModel):
            found += (m for m in type(node).model_fields[part].metadata if isinstance(m, Affects))
        node = dict(node or {}).get(part)
    return found[-1]
