"""Running `curate` alone, and reading what it made."""

import csv
import json

import webdataset

from tests.support.runs import run

ONLY = ("--only", "curate")


def curate(folder, source, *overrides):
    return run(folder, *ONLY, f"curate.source={source}", *overrides)


def samples(folder, pattern="[!.]*.tar"):
    """Read by webdataset itself."""
    tars = sorted(map(str, (folder / "curate").glob(pattern)))
    read = webdataset.WebDataset(tars, shardshuffle=False)
    return [json.loads(sample["json"]) | {"jpg": sample["jpg"]} for sample in read]


def skipped(folder):
    rows = csv.DictReader((folder / "curate/skipped.csv").read_text().splitlines())
    return {row["name"].rpartition("/")[2]: row["reason"] for row in rows}
