"""Parquet or CSV tables of URLs and captions, such as PD12M's metadata."""

import contextlib
import functools
import itertools
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from scadapter.configs.errors import UserError
from scadapter.configs.sources import CurateConfig, DownloadConfig
from scadapter.data.sources.download import Downloader
from scadapter.data.sources.embedded import IMAGE_COLUMNS, image_column
from scadapter.data.sources.entries import (
    CREDITS,
    Entry,
    key_number,
    key_text,
    named_columns,
    without_secrets,
)
from scadapter.data.sources.plan import BATCH, SCHEMA, as_batches
from scadapter.data.sources.text_tables import read_rows
from scadapter.data.storage.urls import open_filesystem, retrying

WITH_SECRETS = "with_a_query_or_password"  # In a tally.
_COLUMNS = ("url", "caption", "hash", "width", "height", "mime_type", *CREDITS)


def list_table(
    files: Iterable[str], settings: CurateConfig, tally: Counter[str], secrets: bool = False
) -> Iterator[pa.Table]:
    """The rows whose metadata passes, in the plan's schema. No image is downloaded.

    The URLs are whole only with `secrets`, since a plan is stored.
    """
    for file in files:
        read = functools.partial(_batches, file, settings.download)
        for batch in retrying(file, read, settings.download):
            if "caption" not in batch.column_names:
                raise UserError(f"{file} has no column named caption or text. Add one.")
            passed = batch.filter(_passes(batch, settings, file))
            unnamed = batch["url"].null_count
            tally.update(rows=len(batch), without_url=unnamed)
            tally.update(wrong_size_or_type=len(batch) - len(passed) - unnamed)
            rows = _as_plan(passed, file, secrets)
            if hidden := pc.sum(
                pc.not_equal(rows["name"], passed["url"].cast(pa.string()).cast(pa.binary()))
            ).as_py():
                tally[WITH_SECRETS] += hidden
            yield rows


def table_entries(rows: Iterable[dict[str, Any]], downloader: Downloader) -> Iterator[Entry]:
    for row in rows:
        url = os.fsdecode(row["name"])
        fetch = functools.partial(downloader.get, url, row["hash"])
        yield Entry(key_text(row["key"]), without_secrets(url), row, fetch)


def has_images(file: str, settings: DownloadConfig) -> bool:
    """Whether a Parquet file holds the images themselves. Its URLs are then only their origin."""
    filesystem, path = open_filesystem(file, settings)

    def read() -> Iterator[bool]:
        with filesystem.open(path) as stream, contextlib.suppress(pa.ArrowInvalid):
            parquet = pq.ParquetFile(stream)
            column = image_column(parquet.schema_arrow)
            if not column or "url" not in named_columns(parquet.schema_arrow.names):
                yield bool(column)
                return
            for batch in itertools.islice(parquet.iter_batches(64, columns=[column]), 1):
                cells = (
                    one.get("bytes") if isinstance(one, dict) else one
                    for one in batch[0].to_pylist()
                )
                yield column.lower() in IMAGE_COLUMNS and any(cells)

    return any(retrying(file, read, settings))


def _batches(file: str, settings: DownloadConfig) -> Iterator[pa.Table]:
    filesystem, path = open_filesystem(file, settings)
    with filesystem.open(path) as stream:
        read = _parquet_batches if file.lower().endswith(".parquet") else _text_batches
        yield from read(stream, file)


def _parquet_batches(stream: IO[bytes], file: str) -> Iterator[pa.Table]:
    try:
        with pq.ParquetFile(stream) as parquet:
            found = named_columns(parquet.schema_arrow.names)
            if "url" not in found:
                raise UserError(f"{file} has neither a column named url nor one of images.")
            names = [name for name in _COLUMNS if name in found]
            for batch in parquet.iter_batches(BATCH, columns=[found[name] for name in names]):
                yield pa.table({name: batch[found[name]] for name in names})
    except pa.ArrowInvalid, pa.ArrowNotImplementedError:
        raise UserError(f"{file} is not a whole Parquet file. Fetch it again.") from None


def _text_batches(stream: IO[bytes], file: str) -> Iterator[pa.Table]:
    rows = read_rows(stream, file, "url")
    head = list(itertools.islice(rows, 1000))
    names = [name for name in _COLUMNS if any(name in row for row in head)]
    return as_batches(itertools.chain(head, rows), pa.schema(dict.fromkeys(names, pa.string())))


def _passes(batch: pa.Table, settings: CurateConfig, file: str) -> pa.ChunkedArray:
    """What a row does not state is checked after the download."""
    passes = pc.is_valid(batch["url"])
    if "mime_type" in batch.column_names:
        is_image = pc.starts_with(batch["mime_type"].cast(pa.string()), "image", ignore_case=True)
        passes = pc.and_(passes, is_image.fill_null(True))
    if {"width", "height"} <= set(batch.column_names):
        try:
            sides = [_pixels(batch[name]) for name in ("width", "height")]
        except pa.ArrowInvalid as error:
            raise UserError(
                f"{file}: width and height should be whole numbers. {error!s:.200}"
            ) from None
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


def _as_plan(batch: pa.Table, file: str, secrets: bool) -> pa.Table:
    columns = dict.fromkeys(("url", "caption", "hash", *CREDITS), pa.nulls(len(batch), pa.string()))
    for name in columns.keys() & set(batch.column_names):
        try:
            columns[name] = batch[name].cast(pa.string())
        except pa.ArrowNotImplementedError, pa.ArrowInvalid:
            raise UserError(f"{file}: {name} should be text, and is {batch[name].type}.") from None
    columns["name"] = columns.pop("url")
    # A column named hash need not be an MD5: LAION's is not.
    digests = pc.ascii_lower(columns["hash"])
    columns["hash"] = pc.if_else(pc.equal(pc.binary_length(digests), 32), digests, None)
    identities = pc.coalesce(columns["hash"], columns["name"]).to_pylist()
    columns["key"] = pa.array(map(key_number, identities), pa.uint64(), size=len(batch))
    for name in () if secrets else ("name", *CREDITS):
        if pc.any(pc.match_substring_regex(columns[name], "://.*[@?#;]")).as_py():
            cleaned = [one and without_secrets(one) for one in columns[name].to_pylist()]
            columns[name] = pa.array(cleaned, pa.string())
    return pa.table(columns).select(SCHEMA.names).cast(SCHEMA)
