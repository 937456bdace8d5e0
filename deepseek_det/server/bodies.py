"""Reading a request's JSON, within the limits on size and nesting."""

import json
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request

from ..errors import RequestError
from ..frontend import limits


def _nests_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(limits.NESTING):
        groups = (item.values() if isinstance(item, dict) else item for item in level)
        # Lists of token ids are long and flat, so they are passed over at C's speed.
        mixed = (group for group in groups if not {list, dict}.isdisjoint(map(type, group)))
        level = [item for group in mixed for item in group if isinstance(item, list | dict)]
    return bool(level)


async def read_body(request: Request, optional: bool = False) -> dict[str, Any]:
    """The content type is not looked at, since `curl -d` sends a form's."""
    too_large = HTTPException(413, f"the body may have at most {limits.BODY_BYTES} bytes")
    if int(request.headers.get("content-length", 0)) > limits.BODY_BYTES:
        raise too_large
    raw = bytearray()
    async for chunk in request.stream():
        raw += chunk
        if len(raw) > limits.BODY_BYTES:
            raise too_large
    too_deep = RequestError(f"the body may nest at most {limits.NESTING} levels deep")
    try:
        body = json.loads(raw) if raw or not optional else {}
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise RequestError(f"the body is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise RequestError("the body must be a JSON object")
    if raw.count(b"[") + raw.count(b"{") > limits.NESTING and _nests_too_deep(body):
        raise too_deep
    return body
