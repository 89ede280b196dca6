"""Read W&B's offline files: a 7-byte header, then LevelDB's log format, holding protobufs."""

import json
import struct

from wandb.proto.wandb_internal_pb2 import Record

_BLOCK, _HEADER = 32768, 7
_WHOLE, _LAST = 1, 4


def records(path):
    data, at, pieces = path.read_bytes(), _HEADER, b""
    while at + _HEADER <= len(data):
        if (room := _BLOCK - at % _BLOCK) < _HEADER:
            at += room
            continue
        _, length, kind = struct.unpack_from("<IHB", data, at)
        pieces += data[at + _HEADER : at + _HEADER + length]
        at += _HEADER + length
        if kind in (_WHOLE, _LAST):
            yield Record.FromString(pieces)
            pieces = b""


def attempts(run):
    """By stage, each attempt's records, the earliest first."""
    found = {}
    for path in sorted((run / "wandb").glob("offline-run-*/*.wandb")):
        read = list(records(path))
        found.setdefault(header(read).job_type, []).append(read)
    return found


def header(attempt):
    return next(record.run for record in attempt if record.HasField("run"))


def history(attempt):
    return [
        {
            "/".join(item.nested_key) or item.key: json.loads(item.value_json)
            for item in r.history.item
        }
        for r in attempt
        if r.HasField("history")
    ]
