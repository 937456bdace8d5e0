"""Reads the rows of a CSV, TSV or Parquet file. Its suffix says which it is."""

import csv
import io
import json
import sys
from collections.abc import Iterator
from pathlib import Path

from ..errors import InputError
from ..transcripts.jsonl import Record, read_records

DIALECTS = {".csv": "excel", ".tsv": "excel-tab"}


def _check_names(path: Path, names: list[str]) -> None:
    for name in filter(None, names):
        if names.count(name) > 1:
            raise InputError(f"{path}: two columns are named {name!r}")


def _read_csv(path: Path, dialect: str) -> Iterator[Record]:
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path}: byte {error.object[error.start]:#04x} is not UTF-8; save the file as UTF-8"
        ) from None
    if "\0" in text:
        raise InputError(f"{path} holds zero bytes, as UTF-16 does; save the file as UTF-8")
    csv.field_size_limit(sys.maxsize)
    rows = csv.reader(io.StringIO(text), dialect, strict=True)
    names: list[str] = []
    place = Record(path, 1, {})
    try:
        for cells in rows:
            is_blank = not "".join(cells).strip()
            if not is_blank and not names:
                names = cells
                _check_names(path, names)
            elif not is_blank and len(cells) != len(names):
                raise place.error(
                    f"the row has {len(cells)} cells, and the first row names the columns {names}; "
                    f"cells are parted by {rows.dialect.delimiter!r}, and quoted if they hold one"
                )
            elif not is_blank:
                filled = {name: cell or None for name, cell in zip(names, cells, strict=True)}
                yield place._replace(value=filled)
            place = Record(path, rows.line_num + 1, {})
    except csv.Error as error:
        raise place.error(
            f"the quotes are not those of {path.suffix[1:].upper()}: {error}"
        ) from None


def _read_parquet(path: Path) -> Iterator[Record]:
    try:
        import pyarrow.parquet
    except ImportError:
        raise InputError(f"{path}: Parquet needs pyarrow; install deepseek-det[parquet]") from None
    try:
        with path.open("rb") as file:
            table = pyarrow.parquet.ParquetFile(file).read()
    except pyarrow.ArrowException as error:
        raise InputError(f"{path} cannot be read as Parquet: {error}") from None
    _check_names(path, table.column_names)
    for number, row in enumerate(table.to_pylist(), 1):
        # Dates, decimals and bytes can only be labels, and JSON holds those as text.
        yield Record(path, number, json.loads(json.dumps(row, default=str)), "row")


def read_rows(path: Path) -> Iterator[Record]:
    """Yield a file's rows. A file with none of the tables' suffixes is read as JSON."""
    suffix = path.suffix.lower()
    if suffix in DIALECTS:
        return _read_csv(path, DIALECTS[suffix])
    return _read_parquet(path) if suffix == ".parquet" else read_records(path)
