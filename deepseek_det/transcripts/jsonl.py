"""Reads rows of JSON, one to a line or as an array, in any Unicode encoding and line ending."""

import gzip
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import InputError

# Between rows there may be white space, the commas of a hand-edited list, the BOMs of joined files,
# and DOS's end-of-file mark.
_GAP = re.compile(r"[\s,\ufeff\x1a]*")


class CutShort(InputError):
    """The file ends in the middle of its last line."""


class Record(NamedTuple):
    """One row of a file, with its place there."""

    path: Path
    line: int  # where it starts
    value: dict[str, Any]
    unit: str = "line"

    @property
    def place(self) -> str:
        return f"{self.unit} {self.line}"

    def error(self, problem: str) -> InputError:
        return InputError(f"{self.path}, {self.place}: {problem}")


def _error(path: Path, line: int, problem: str) -> InputError:
    return InputError(f"{path}, line {line}: {problem}")


def _plain_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', None) or error}") from error
    encoding = json.detect_encoding(data).removesuffix("-sig")
    try:
        return _plain_newlines(data.decode(encoding))
    except UnicodeDecodeError as error:  # guessing a code page could change a prompt unseen
        line = _plain_newlines(data[: error.start].decode(encoding, "replace")).count("\n") + 1
        problem = f"byte {data[error.start]:#04x} is not {encoding.upper()}; save the file as UTF-8"
        raise _error(path, line, problem) from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value: dict[str, Any] = {}
    for key, item in pairs:
        if key in value:
            raise ValueError(f"the key {key!r} appears twice")
        value[key] = item
    return value


def read_records(path: Path) -> Iterator[Record]:
    """Yield each object in the file.

    An object may span lines, and an array at the top level stands for its items.
    """
    text = _read_text(path)
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)
    position = 0
    counted = 0
    line = 1
    array_line = 0  # where the open array began
    while (gap := _GAP.match(text, position)) and (position := gap.end()) < len(text):
        line = line + text.count("\n", counted, position)
        counted = position
        if text[position] == ("]" if array_line else "["):
            array_line = 0 if array_line else line
            position = position + 1
        elif text[position] == "{":
            try:
                value, position = decoder.raw_decode(text, position)
            except json.JSONDecodeError as error:
                place = f"line {error.lineno}, " * (error.lineno != line) + f"column {error.colno}"
                problem = f"not valid JSON: {error.msg.removesuffix(' at')} at {place}"
                kind = InputError if "\n" in text[position:] else CutShort
                raise kind(str(_error(path, line, problem))) from None
            except (ValueError, RecursionError) as error:
                raise _error(path, line, str(error)) from None
            yield Record(path, line, value)
        else:
            found = text[position : position + 40].partition("\n")[0]
            raise _error(path, line, f"expected a JSON object, found {found!r}")
    if array_line:
        raise _error(path, array_line, "the array is never closed; the file may be cut short")
