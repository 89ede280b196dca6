"""The source as shards, and for a method that trains on triplets, the picks for those."""

from typing import Any

from scadapter.pipelines.runtime.context import Context
from scadapter.pipelines.stages.curate import ingest
from scadapter.pipelines.stages.curate.picks import pick

work = ingest.work


def finish(context: Context) -> dict[str, Any]:
    counts = ingest.finish(context)
    return counts | {"picks": pick(context)} if context.recipe.data == "triplets" else counts
