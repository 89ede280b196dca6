"""Parquet or CSV tables of URLs and captions, such as PD12M's metadata."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import urlsplit

import fsspec
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from scadapter.configs.errors import UserError
from scadapter.configs.schema import Curate
from scadapter.data.sources.download import Downloader
from scadapter.data.sources.entries import CREDITS, Entry, key_number, key_text, named_columns
from scadapter.data.sources.plan import BATCH, SCHEMA, as_batches
from scadapter.data.sources.text_tables import read_rows

_COLUMNS = ("url", "caption", "hash", "width", "height", "mime_type", *CREDITS)


def list_table(files: Iterable[str], settings: Curate) -> Iterator[pa.Table]:
    """The rows whose metadata passes, in the plan's schema. Nothing is downloaded."""
    for file in files:
        read = _parquet_batches if file.lower().endswith(".parquet") else _text_batches
        for batch in read(file):
            if "caption" not in batch.column_names:
                raise UserError(f"{file} has no column named caption or text. Add one.")
            yield _as_plan(batch.filter(_passes(batch, settings, file)))


def table_entries(rows: Iterable[dict[str, Any]], downloader: Downloader) -> Iterator[Entry]:
    for row in rows:
        fetch = functools.partial(downloader.get, row["name"], row["hash"])
        yield Entry(key_text(row["key"]), _without_secrets(row["name"]), row, fetch)


def _without_secrets(url: str) -> str:
    """A signed URL carries its token in the query."""
    try:
        parts = urlsplit(url)
    except ValueError:
        return url.partition("?")[0]
    return parts._replace(netloc=parts.netloc.rpartition("@")[2], query="").geturl()


def _parquet_batches(file: str) -> Iterator[pa.Table]:
    filesystem, path = fsspec.url_to_fs(file)
    try:
        with filesystem.open(path) as stream, pq.ParquetFile(stream) as parquet:
            found = named_columns(parquet.schema_arrow.names)
            if "url" not in found:
                raise UserError(f"{file} has no column named url.")
            names = [name for name in _COLUMNS if name in found]
            for batch in parquet.iter_batches(BATCH, columns=[found[name] for name in names]):
                yield pa.table({name: batch[found[name]] for name in names})
    except pa.ArrowInvalid:
        raise UserError(f"{file} is not a whole Parquet file. Fetch it again.") from None


def _text_batches(file: str) -> Iterator[pa.Table]:
    rows = read_rows(file, "url")
    head = list(itertools.islice(rows, 1000))
    names = [name for name in _COLUMNS if any(name in row for row in head)]
    return as_batches(itertools.chain(head, rows), pa.schema(dict.fromkeys(names, pa.string())))


def _passes(batch: pa.Table, settings: Curate, file: str) -> pa.ChunkedArray:
    """What a row does not state is checked after the download."""
    passes = pc.is_valid(batch["url"])
    if "mime_type" in batch.column_names:
        is_image = pc.starts_with(batch["mime_type"].cast(pa.string()), "image", ignore_case=True)
        passes = pc.and_(passes, is_image.fill_null(True))
    if {"width", "height"} <= set(batch.column_names):
        try:
            sides = [_pixels(batch[name]) for name in ("width", "height")]
        except pa.ArrowInvalid as error:
            raise UserError(f"{file}: width and height should be whole numbers. {error}") from None
        short = pc.min_element_wise(*sides, skip_nulls=False)
        fits = pc.and_(
            pc.greater_equal(short, settings.min_side),
            pc.less_equal(pc.max_element_wise(*sides), pc.multiply(short, settings.max_aspect)),
        )
        passes = pc.and_(passes, fits.fill_null(True))
    return passes


def _pixels(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """pandas writes 1200 as 1200.0. But 1.200 is not read as 1.2: it may mean 1200."""
    if pa.types.is_string(column.type):
        column = pc.replace_substring_regex(column, r"\.0$", "").cast(pa.int64())
    return column.cast(pa.float64())


def _as_plan(batch: pa.Table) -> pa.Table:
    columns = {
        name: batch[name].cast(pa.string())
        if name in batch.column_names
        else pa.nulls(len(batch), pa.string())
        for name in ("url", "caption", "hash", *CREDITS)
    }
    columns["name"] = columns.pop("url")
    # A column named hash need not be an MD5: LAION's is not.
    digests = pc.ascii_lower(columns["hash"])
    columns["hash"] = pc.if_else(pc.equal(pc.binary_length(digests), 32), digests, None)
    identities = pc.coalesce(columns["hash"], columns["name"]).to_pylist()
    columns["key"] = pa.array(map(key_number, identities), pa.uint64(), size=len(batch))
    return pa.table(columns).select(SCHEMA.names)
