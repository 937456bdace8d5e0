"""Reads a request's JSON, within the limits on its size and shape.

This uses Python's parser, whose hooks let other threads run. On bench_bystander's body of
30 million ids, msgspec held the GIL for 3 s, and so stalled every stream.
"""

import json
import re
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request

from ..errors import RequestError
from ..generation import limits
from ..generation.offload import IDS_PER_UNIT, offloaded

# Up to this size, a parse holds the GIL for milliseconds. The hooks make it five times as slow.
LARGE_BYTES = 2**20
PARSED_BYTES_PER_UNIT = 256  # of the cost, where no Python code looks at them
SHARED_INTEGERS = 2**18  # more than any vocabulary has

# This finds the next bracket, quote or literal. A match is short, so that threads can switch.
_MARK = re.compile(r'[^\[\]{}"tfn]{0,65536}+(.?)', re.DOTALL)
_STRING_PART = re.compile(r'(?:[^"\\]{1,256}+|\\.){0,1024}+("?)', re.DOTALL)


def _string_end(source: str, position: int) -> int:
    while (part := _STRING_PART.match(source, position)) and part.end() > position:
        position = part.end()
        if part[1]:
            break
    return position


def _is_flat(raw: bytearray) -> bool:
    """Whether the body is too short, and has too few brackets, to break a limit on its shape."""
    is_short = len(raw) <= limits.BODY_VALUES  # a value takes a byte at least
    return is_short and raw.count(b"[") + raw.count(b"{") <= limits.NESTING


def _check_shape(source: str) -> None:
    """Check the limits before parsing, as a body of empty lists takes 25 times its size."""
    depth = 0
    values = 0
    position = 0
    while (match := _MARK.match(source, position)) and (mark := match[1]):
        position = _string_end(source, match.end()) if mark == '"' else match.end()
        depth += (mark in "[{") - (mark in "]}")
        values += mark in '[{"tfn'
        if depth > limits.NESTING:
            raise RequestError(f"the body may nest at most {limits.NESTING} levels deep")
        if depth <= 0 and mark in "]}":
            return  # the parser stops here too
        if values > limits.BODY_VALUES:
            raise RequestError(
                f"the body may have at most {limits.BODY_VALUES} keys and values other than numbers"
            )


# The parser holds the GIL throughout, but for its calls to Python functions such as these.
def _float(digits: str) -> float:
    return float(digits)


def _object(members: dict[str, Any]) -> dict[str, Any]:
    return members


def _parse_in_turns(source: str) -> Any:
    # Equal ids share an object. Freeing millions of their own would hold the GIL.
    known: dict[str, int] = {}

    def integer(digits: str) -> int:
        value = known.get(digits)
        if value is None:
            value = int(digits)
            if len(known) < SHARED_INTEGERS:
                known[digits] = value
        return value

    return json.loads(
        source, parse_int=integer, parse_float=_float, parse_constant=_float, object_hook=_object
    )


def _parse(raw: bytearray, is_flat: bool) -> dict[str, Any]:
    try:
        source = raw.decode(json.detect_encoding(raw), "surrogatepass")
        if not is_flat:
            _check_shape(source)
        body = _parse_in_turns(source) if len(raw) > LARGE_BYTES else json.loads(source)
    except RequestError:
        raise
    except ValueError as error:
        raise RequestError(f"the body is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise RequestError("the body must be a JSON object")
    return body


async def read_body(request: Request, optional: bool = False) -> dict[str, Any]:
    """Read the body as JSON whatever its content type says, since `curl -d` sends a form's."""
    too_large = HTTPException(413, f"the body may have at most {limits.BODY_BYTES} bytes")
    if int(request.headers.get("content-length", 0)) > limits.BODY_BYTES:
        raise too_large
    raw = bytearray()
    async for chunk in request.stream():
        raw += chunk
        if len(raw) > limits.BODY_BYTES:
            raise too_large
    if optional and not raw:
        return {}
    is_flat = _is_flat(raw)
    cost = len(raw) // (PARSED_BYTES_PER_UNIT if is_flat else IDS_PER_UNIT)
    return await offloaded(cost, _parse, raw, is_flat)
