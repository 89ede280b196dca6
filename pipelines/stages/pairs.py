"""The style images as shards, and the splits from which contents and styles are paired."""

from pathlib import Path
from typing import Any

from scadapter.data.datasets.pairs import ROLES, SPLITS, make_splits
from scadapter.data.storage.files import atomic, remove, write_json
from scadapter.data.storage.shards import HELD_OUT, SampleId
from scadapter.pipelines.evaluation.inputs import folders_of_test_split
from scadapter.pipelines.evaluation.split import find_withheld
from scadapter.pipelines.runtime.context import Context
from scadapter.pipelines.stages.curate import ingest

work = ingest.work


def finish(context: Context) -> dict[str, Any]:
    counts, shards = ingest.finish(context), {r: context.shards(s) for r, s in ROLES.items()}
    splits = make_splits(shards, find_withheld(context).images, context.recipe)
    write_json(context.folder / SPLITS, splits, indent=None)
    for role, location in folders_of_test_split(context.run):
        remove(Path(location))
        with atomic(Path(location)) as folder:
            folder.mkdir()
            for row in splits[role]["test"]:
                record = shards[role].read(SampleId(HELD_OUT, row))
                (folder / f"{record.meta['key']}.jpg").write_bytes(record.payload)
        sizes = {split: len(splits[role][split]) for split in ("validation", "test")}
        counts[f"{role}s"] = splits[role] | sizes
    return counts
