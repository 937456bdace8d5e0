"""Keeps a recording from repeating a large field in every line of one call.

A call with many prompts or samples makes a line for each. The first of them to be written holds a
large field, and the others name that line under `same_as`.
"""

import hashlib
from typing import Any

from ..config.validation import shown
from .format import Json, Line, encode

LARGE_BYTES = 1024
PROMPT_IDS = "prompt_ids"
REQUEST = "request."
SAMPLING = "request.sampling_params."


def _fields(line: Line) -> Json:
    """Return the fields that may be shared, by their paths in the line."""
    sampling = line.request.get("sampling_params", {})
    return {
        PROMPT_IDS: line.prompt_ids,
        **{REQUEST + key: value for key, value in line.request.items() if value is not sampling},
        **{SAMPLING + key: value for key, value in sampling.items()},
    }


def _with_fields(line: Line, fields: Json, same_as: dict[str, int] | None) -> Line:
    request: Json = {}
    for path, value in fields.items():
        if path.startswith(SAMPLING):
            request.setdefault("sampling_params", {})[path.removeprefix(SAMPLING)] = value
        elif path.startswith(REQUEST):
            request[path.removeprefix(REQUEST)] = value
    return line.replace(request=request, prompt_ids=fields.get(PROMPT_IDS), same_as=same_as)


class SharedFields:
    """Remembers which lines of one call hold its large fields."""

    def __init__(self) -> None:
        self._holders: dict[tuple[str, bytes], int] = {}
        self._latest: dict[str, tuple[Any, bytes | None]] = {}  # each path's value and digest
        self._epoch = -1

    def _digest(self, path: str, value: Any) -> bytes | None:
        """Return None for a small value. A prompt's samples share one object, hashed once."""
        if path not in self._latest or self._latest[path][0] is not value:
            data = encode(value)
            digest = hashlib.sha256(data).digest() if len(data) > LARGE_BYTES else None
            self._latest[path] = value, digest
        return self._latest[path][1]

    def shorten(self, line: Line, epoch: int) -> Line:
        """Leave out the large fields that a line of the same `RecordingFolder.epoch` holds."""
        if epoch != self._epoch:
            self._holders.clear()
            self._epoch = epoch
        kept = {}
        same_as = {}
        for path, value in _fields(line).items():
            digest = self._digest(path, value)
            holder = self._holders.setdefault((path, digest), line.index) if digest else line.index
            if holder == line.index:
                kept[path] = value
            else:
                same_as[path] = holder
        return _with_fields(line, kept, same_as) if same_as else line


def restore_shared(line: Line, earlier: dict[int, Line]) -> Line:
    """Undo `SharedFields.shorten`. `earlier` holds the lines before this one, by index."""
    if not line.same_as:
        return line
    fields = _fields(line)
    for path, index in line.same_as.items():
        value = _fields(earlier[index]).get(path) if index in earlier else None
        if value is None or fields.get(path) is not None:
            raise ValueError(
                f"same_as takes {shown(path)} from the line with index {index}, "
                "which must come earlier and hold it in this line's stead"
            )
        fields[path] = value
    return _with_fields(line, fields, None)
