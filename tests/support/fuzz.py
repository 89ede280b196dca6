"""Seeded damage to sound inputs. As a program, it tries one parser under caps on memory and time.

Each input must end in a result or a short error. Anything else ends the program with a traceback.
"""

import faulthandler
import io
import json
import random
import re
import resource
import sys
import tarfile
from collections import Counter
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from scadapter.configs.errors import UserError, explain
from scadapter.configs.export import ExportConfig, read_config
from scadapter.configs.loading import dump_recipe, load_recipe
from scadapter.configs.sources import CurateConfig, DownloadConfig
from scadapter.data.imaging.images import BadSampleError
from scadapter.data.sources.folder import list_folder
from scadapter.data.sources.mirror import mirror_entries
from scadapter.data.sources.table import list_table

TEXTS = [
    "",
    "null",
    "-1",
    "1e999",
    "nan",
    "9" * 5000,
    "[" * 3000,
    "{a: " * 900,
    "*a",
    "&a [*a]",
    "~x/y",
    "\0",
    "é",
    '"',
    "a\nb",
    "!!set {a}",
    "{}",
    "[]",
    "a://b",
    "org/name@",
]
VALUES = [
    *TEXTS,
    None,
    True,
    -1,
    0,
    1e300,
    10**30,
    [],
    [[]],
    [None],
    {},
    {"a": {}},
    {"": None},
    ["a", 1],
]


def damage_bytes(data, rng):
    for _ in range(rng.randint(1, 3)):
        at, new = (
            rng.randrange(len(data) + 1),
            rng.choice([rng.randbytes(2), rng.choice(TEXTS).encode()]),
        )
        data = rng.choice(
            [data[:at], data[:at] + new + data[at:], data[:at] + new + data[at + len(new) :]]
        )
    return data


def damage_tree(tree, rng):
    if not isinstance(tree, dict) or not tree or rng.random() < 0.15:
        return rng.choice(VALUES)
    key = rng.choice(list(tree))
    return tree | {rng.choice(TEXTS) if rng.random() < 0.1 else key: damage_tree(tree[key], rng)}


def damaged(tree, text, rng):
    return (
        json.dumps(damage_tree(tree, rng)).encode()
        if rng.random() < 0.6
        else damage_bytes(text.encode(), rng)
    )


def recipes(folder):
    sound = load_recipe("smoke")

    def attempt(rng):
        (folder / "a.yaml").write_bytes(
            damaged(sound.document() | {"extends": "smoke"}, dump_recipe(sound), rng)
        )
        load_recipe(str(folder / "a.yaml"))

    return attempt


def overrides(_):
    keys = [".".join(key.split(".")[:n]) for key in load_recipe("smoke").flat() for n in (1, 2, 3)]

    def attempt(rng):
        key = rng.choice([*keys, "a." * 3000, "adapter.init", "extends"])
        load_recipe(
            rng.choice(["smoke", "finetune"]),
            [f"{key}={rng.choice([str, json.dumps])(rng.choice(VALUES))}"],
        )

    return attempt


def export_configs(folder):
    sound = ExportConfig.from_recipe(load_recipe("smoke")).model_dump(mode="json")
    (folder / "adapter.safetensors").touch()

    def attempt(rng):
        (folder / "config.json").write_bytes(damaged(sound, json.dumps(sound), rng))
        read_config(folder)

    return attempt


def tables(folder):
    row = {
        "url": "http://a/b?c",
        "file_name": "a.jpg",
        "caption": "a",
        "width": 900,
        "height": 900,
        "hash": "1",
    }
    pq.write_table(pa.Table.from_pylist([row]), parquet := io.BytesIO())
    sound = {
        "csv": f"{','.join(row)}\n{','.join(map(str, row.values()))}\n".encode(),
        "parquet": parquet.getvalue(),
    }
    (folder / "a.jpg").touch()

    def attempt(rng):
        kind = rng.choice(["csv", "parquet", "jsonl", "json"])
        tree = {"a": row} if kind == "json" else row
        (path := folder / f"metadata.{kind}").write_bytes(
            damage_bytes(sound[kind], rng)
            if kind in sound
            else damaged(tree, json.dumps(tree), rng)
        )
        try:
            as_urls = kind != "json" and rng.random() < 0.5
            list(
                list_table([str(path)], CurateConfig(source="a"), Counter())
                if as_urls
                else list_folder(folder)
            )
        finally:
            path.unlink()

    return attempt


def tars(folder):
    def attempt(rng):
        members = {
            "a.jpg": b"x",
            "a.json": damaged({"caption": "a"}, '{"id": 1}', rng),
            "b.jpg": b"y",
            "b.txt": b"c",
        }
        with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as tar:
            for name in rng.sample(list(members), 4):
                info = tarfile.TarInfo(rng.choice([name] * 4 + [rng.choice(TEXTS) + name]))
                info.size = len(members[name])
                tar.addfile(info, io.BytesIO(members[name]))
        data = buffer.getvalue().rstrip(b"\0") + bytes(1536)
        (folder / "a.tar").write_bytes(rng.choice([data, damage_bytes(data, rng)]))
        for entry in list(mirror_entries(str(folder / "a.tar"), 0, DownloadConfig())):
            try:
                entry.fetch()
            except BadSampleError as error:  # It would be listed in skipped.csv.
                raise UserError(str(error)) from None

    return attempt


def loras(folder):
    import torch
    from safetensors.torch import save

    from scadapter.models.loading.lora_files import read_lora

    networks = {"text_encoder": torch.nn.ModuleDict({"fc": torch.nn.Linear(4, 4)})}
    header = {
        "r": 2,
        "lora_alpha": 4,
        "alpha_pattern": {"fc": 2},
        "use_rslora": False,
        "init_lora_weights": True,
    }
    ends = [
        "alpha",
        "dora_scale",
        "lora_mid.weight",
        "hada_w1_a",
        "lokr_w1",
        "lokr_w2",
        "diff",
        "lora_A.weight",
    ]

    def attempt(rng):
        tensors = {"fc.lora_A.weight": torch.ones(2, 4), "fc.lora_B.weight": torch.ones(4, 2)}
        for end in rng.sample(ends, rng.choice([0, 0, 1, 2])):
            tensors[f"fc.{end}"] = torch.ones(rng.choices([0, 1, 2, 4], k=rng.randrange(5)))
        data = save(
            tensors,
            {
                "lora_adapter_metadata": damaged(header, json.dumps(header), rng).decode(
                    errors="replace"
                )
            },
        )
        (folder / "a.safetensors").write_bytes(
            damage_bytes(data, rng) if rng.random() < 0.2 else data
        )
        read_lora(folder / "a.safetensors", "it", networks)

    return attempt


PARSERS = {one.__name__: one for one in (recipes, overrides, export_configs, tables, tars, loras)}

if __name__ == "__main__":
    attempt, outcomes = PARSERS[sys.argv[1]](Path(sys.argv[2])), Counter()
    used = 1024 * int(re.search(r"VmData:\s+(\d+)", Path("/proc/self/status").read_text())[1])
    resource.setrlimit(resource.RLIMIT_DATA, (used + 2**31,) * 2)
    for seed in range(int(sys.argv[3])):
        faulthandler.dump_traceback_later(60, exit=True)
        try:
            attempt(random.Random(seed))
            outcomes["taken"] += 1
        except Exception as error:
            if not (message := explain(error)) or len(message) > 2000:
                error.add_note(f"The seed is {seed}.")
                raise
            outcomes["refused"] += 1
    print(outcomes["taken"], outcomes["refused"])
