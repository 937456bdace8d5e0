"""Writes JSON. A large value goes in pieces, since one call would hold the GIL throughout."""

import json
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from ..generation.offload import is_small

PIECE_VALUES = 2048  # about a millisecond's work
CHARACTERS_PER_VALUE = 32
WRITE_BYTES = 2**18
# Every event of a cumulative stream has the same lists under these keys.
PROMPT_TABLES = ("input_token_logprobs", "input_top_logprobs", "input_token_ids_logprobs")

# ASCII, so that nothing in a text can end a line of a stream, by any reader's idea of a line.
to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode
quoted = json.encoder.encode_basestring_ascii  # `to_json` of a string

HOLE = object()


def _with_holes(value: object) -> str:
    if value is HOLE:
        return "\0"  # which JSON never holds unescaped
    if isinstance(value, dict):
        members = (f"{quoted(key)}:{_with_holes(item)}" for key, item in value.items())
        return f"{{{','.join(members)}}}"
    if isinstance(value, list):
        return f"[{','.join(map(_with_holes, value))}]"
    return to_json(value)


def around_holes(value: object) -> list[str]:
    """A small value's JSON, cut at each `HOLE` in it."""
    return _with_holes(value).split("\0")


def fits_one_piece(value: object) -> bool:
    return is_small(value, PIECE_VALUES, CHARACTERS_PER_VALUE)


class _Written(NamedTuple):
    value: object  # held, so that no other object gets its id
    pieces: list[str]


class JsonWriter:
    def __init__(self, keeps_prompt_tables: bool = False) -> None:
        self._keeps_prompt_tables = keeps_prompt_tables
        self._tables: dict[int, _Written] = {}

    def pieces(self, value: Any) -> Iterator[str]:
        """An iterator is written as a list, and only one of its items need exist at a time."""
        if isinstance(value, Iterator):
            yield "["
            for index, item in enumerate(value):
                yield "," if index else ""
                yield from self.pieces(item)
            yield "]"
        elif fits_one_piece(value):
            yield to_json(value)
        elif isinstance(value, dict):
            for index, (key, item) in enumerate(value.items()):
                yield f"{',' if index else '{'}{to_json(key)}:"
                is_kept = self._keeps_prompt_tables and key in PROMPT_TABLES
                yield from self._kept(item) if is_kept else self.pieces(item)
            yield "}"
        elif isinstance(value, str):
            step = PIECE_VALUES * CHARACTERS_PER_VALUE
            yield '"'
            for start in range(0, len(value), step):
                yield to_json(value[start : start + step])[1:-1]
            yield '"'
        else:
            yield "["
            for start in range(0, len(value), PIECE_VALUES):
                yield "," if start else ""
                yield from self._items(value[start : start + PIECE_VALUES])
            yield "]"

    def _items(self, items: list[Any]) -> Iterator[str]:
        if fits_one_piece(items):
            yield to_json(items)[1:-1]
        elif len(items) == 1:
            yield from self.pieces(items[0])
        else:
            middle = len(items) // 2
            yield from self._items(items[:middle])
            yield ","
            yield from self._items(items[middle:])

    def _kept(self, table: object) -> list[str]:
        if id(table) not in self._tables:
            self._tables[id(table)] = _Written(table, list(self.pieces(table)))
        return self._tables[id(table)].pieces


def as_writes(pieces: Iterable[str]) -> list[bytes]:
    """Joined to a size that suits a socket."""
    writes = []
    buffer = bytearray()
    for piece in pieces:
        buffer += piece.encode()
        if len(buffer) >= WRITE_BYTES:
            writes.append(bytes(buffer))
            buffer.clear()
    return [*writes, bytes(buffer)]
