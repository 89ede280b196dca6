"""CSV and JSON Lines files, as spreadsheets and editors save them."""

import csv
import io
import json
from collections.abc import Iterable, Iterator
from typing import IO, Any

from scadapter.configs.errors import UserError
from scadapter.data.sources.entries import column_name, named_columns

TableRow = dict[str, Any]
_PREAMBLE = 20  # Lines that may stand above the header.


def read_rows(file: IO[bytes], location: str, required: str) -> Iterator[TableRow]:
    """The rows that are not empty, under our column names. One column is `required`."""
    read = _json_rows if location.lower().endswith(".jsonl") else _csv_rows
    try:
        yield from read(io.TextIOWrapper(file, "utf-8-sig", newline=""), location, required)
    except csv.Error as error:
        raise UserError(f"{location} is not a table: {error}.") from None
    except UnicodeDecodeError:
        raise UserError(f"{location} is not UTF-8 text. Save it as UTF-8.") from None


def _json_rows(lines: Iterable[str], location: str, required: str) -> Iterator[TableRow]:
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
        except ValueError, RecursionError:
            row = None
        if not isinstance(row, dict):
            raise UserError(f"{location}, line {number}: not a JSON object on one line.")
        columns = named_columns(list(row))
        if required not in columns:
            raise UserError(f"{location}, line {number}: there is no {required}.")
        yield {name: row[header] for name, header in columns.items()}


def _csv_rows(lines: Iterator[str], location: str, required: str) -> Iterator[TableRow]:
    above, delimiter, headers = _find_header(lines, location, required)
    slots = {name: headers.index(header) for name, header in named_columns(headers).items()}
    width = max(slot for slot, header in enumerate(headers) if header.strip()) + 1
    # Unless it is strict, a quote that is never closed swallows the rows after it.
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells[width:]):
                raise csv.Error(f"more cells than headers. Quote text that holds a {delimiter!r}")
            if any(cells) and row != headers:
                yield {name: cells[slot] for name, slot in slots.items() if slot < len(cells)}
    except csv.Error as error:
        raise UserError(f"{location}, line {above + reader.line_num}: {error}.") from None


def _find_header(lines: Iterator[str], location: str, required: str) -> tuple[int, str, list[str]]:
    """The header is the first line that some delimiter splits into cells with `required`."""
    for number, line in zip(range(1, _PREAMBLE + 1), lines, strict=False):
        for delimiter in ",;\t|":
            headers = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            if required in map(column_name, headers):
                return number, delimiter, headers
    raise UserError(f"{location} has no column named {required}. Name its columns in a header.")
