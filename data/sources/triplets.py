"""Ready-made triplets: a table of `content`, `style` and `target`, or a folder."""

from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from scadapter.configs.errors import UserError
from scadapter.configs.locations import local_path
from scadapter.data.imaging.images import is_image_name, walk_files
from scadapter.data.sources.entries import column_name
from scadapter.data.sources.source import TABLES
from scadapter.data.sources.text_tables import TableRow, read_rows

ROLES = ("content", "style", "target")
_JOINT = "&&"  # OmniStyle names a target <content file>&&<style file>, with a further suffix.


class TripletFiles(NamedTuple):
    """Paths from the source's folder."""

    content: str
    style: str
    target: str
    caption: str = ""


def list_triplets(location: str) -> tuple[Path, list[TripletFiles]]:
    """The source's folder, and each of its triplets once."""
    path = local_path(location)
    if path and path.is_dir():
        folder, triplets = path, _from_folder(path)
    elif path and path.is_file() and path.suffix.lower() in TABLES:
        folder, triplets = path.parent, _from_table(path)
    else:
        raise UserError(
            f"triplets.source, {location}, is neither a folder nor a table ({' '.join(TABLES)}) "
            "on this machine."
        )
    if not triplets:
        raise UserError(
            f"{location} has no triplets. A folder needs subfolders content, style and target, "
            f"with targets named as their content and style both are, or <content>{_JOINT}<style>."
        )
    return folder, list({one[:3]: one for one in triplets}.values())


def _from_table(path: Path) -> list[TripletFiles]:
    if path.suffix.lower() == ".parquet":
        try:
            table = pq.read_table(path)
        except pa.ArrowInvalid:
            raise UserError(f"{path} is not a whole Parquet file. Fetch it again.") from None
        rows = table.rename_columns(list(map(column_name, table.column_names))).to_pylist()
    else:
        with path.open("rb") as file:
            rows = list(read_rows(file, str(path), "target"))

    def cell(row: TableRow, number: int, role: str) -> str:
        if not row.get(role) or not isinstance(row[role], str):
            raise UserError(f"{path}, row {number}: `{role}` should hold the path of an image.")
        return row[role].replace("\\", "/")

    return [
        TripletFiles._make([*(cell(row, n, role) for role in ROLES), str(row.get("caption") or "")])
        for n, row in enumerate(rows, 1)
    ]


def _from_folder(folder: Path) -> list[TripletFiles]:
    """Whatever lies outside the folders of contents and styles may be a target."""
    names = list(filter(is_image_name, walk_files(folder)))
    found: dict[str, dict[str, list[str]]] = {"content": {}, "style": {}}
    targets = []
    for name in names:
        top, _, inner = name.partition("/")
        if (role := top.lower().removesuffix("s")) in found:
            for key in (inner, _stem(inner)):
                found[role].setdefault(key, []).append(name)
        elif role == "target" or _JOINT in name.rpartition("/")[2]:
            targets.append(name)

    def partner(role: str, target: str, *names: str) -> str:
        matches = next((found[role][name] for name in names if name in found[role]), [])
        if len(matches) != 1:
            raise UserError(
                f"{folder / target} needs one image in {folder / role} that is named {names[0]}, "
                f"and there are {len(matches)}."
            )
        return matches[0]

    triplets = []
    for target in targets:
        parts = [_stem(target.partition("/")[2])] * 2
        if _JOINT in target.rpartition("/")[2]:
            parts = _stem(target.rpartition("/")[2]).split(_JOINT, 1)
        content, style = (
            partner(role, target, part, _stem(part))
            for role, part in zip(found, parts, strict=True)
        )
        triplets.append(TripletFiles(content, style, target))
    return triplets


def _stem(name: str) -> str:
    return name.rpartition(".")[0] if is_image_name(name) else name
