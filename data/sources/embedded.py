"""Tables with the images inside, as `datasets` writes them: Parquet, or Arrow's stream."""

import functools
from collections.abc import Iterator
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from scadapter.configs.errors import UserError
from scadapter.data.imaging.images import BadSampleError
from scadapter.data.sources.entries import Entry, key_number, key_text, under_our_names

SUFFIXES = (".parquet", ".arrow")
IMAGE_COLUMNS = ("image", "jpg", "png", "webp")
_BATCH = 64


def image_column(schema: pa.Schema) -> str | None:
    """The one named `image`, or else the first that holds bytes. Others are masks and the like."""

    def holds_bytes(kind: pa.DataType) -> bool:
        if pa.types.is_struct(kind):
            return kind.get_field_index("bytes") >= 0
        return pa.types.is_binary(kind) or pa.types.is_large_binary(kind)

    names = [field.name for field in schema if holds_bytes(field.type)]
    return min(names, key=lambda name: name.lower() not in IMAGE_COLUMNS, default=None)


def embedded_entries(stream: IO[bytes], url: str, number: int) -> Iterator[Entry]:
    """The samples of the table with this `number` among the source's."""
    name = url.rpartition("/")[2]
    for row_number, (column, row) in enumerate(_rows(stream, url)):
        image = row.pop(column)
        content = image.get("bytes") if isinstance(image, dict) else image
        key = key_text(key_number(f"{number}/{row_number}"))
        plain = {key: value for key, value in row.items() if isinstance(value, str | int | list)}
        yield Entry(
            key,
            f"{name}/{row_number}",
            {"caption": plain.get("txt")} | under_our_names(plain),
            functools.partial(_given, content),
        )


def _rows(stream: IO[bytes], url: str) -> Iterator[tuple[str, dict[str, Any]]]:
    try:
        is_arrow = url.lower().endswith(".arrow")
        for batch in (
            pa.ipc.open_stream(stream) if is_arrow else pq.ParquetFile(stream).iter_batches(_BATCH)
        ):
            if not (column := image_column(batch.schema)):
                raise UserError(f"{url} has no column of images.")
            yield from ((column, row) for row in batch.to_pylist())
    except pa.ArrowInvalid:
        raise UserError(f"{url} is not a whole table. Fetch it again.") from None


def _given(content: bytes | None) -> bytes:
    if not content:
        raise BadSampleError("its row holds no image, or only the path of one")
    return content
