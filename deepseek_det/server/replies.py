"""JSON replies, errors and event streams. Work for a caller ends when the caller leaves."""

import asyncio
import json
from collections.abc import AsyncGenerator, Coroutine, Iterable, Mapping
from contextlib import aclosing, suppress
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from ..errors import EngineError, RequestError
from ..frontend.client import QueueFull
from ..frontend.request_output import RequestOutput

T = TypeVar("T")


class RequestFailed(EngineError):
    """The engine gave up on one request, and serves the others."""


# A subclass before its base.
STATUSES = {QueueFull: 429, RequestError: 400, RequestFailed: 500, EngineError: 503}


def status_of(error: Exception) -> int:
    return next(status for kind, status in STATUSES.items() if isinstance(error, kind))


def raise_if_failed(output: RequestOutput) -> None:
    if output.finish_reason and output.finish_reason.get("status_code"):
        raise RequestFailed(output.finish_reason["message"])


def to_json(value: Any) -> str:
    """ASCII, so that nothing in a text can end a line of a stream, by any reader's idea
    of a line.
    """
    return json.dumps(value, separators=(",", ":"), allow_nan=False)


def json_reply(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(to_json(value), status, headers, "application/json")


async def json_list_reply(items: Iterable[Any]) -> Response:
    """Made item by item on another thread, so that a huge reply stalls no other."""
    return Response(
        f"[{await asyncio.to_thread(lambda: ','.join(map(to_json, items)))}]",
        media_type="application/json",
    )


def _error(status: int, message: str) -> dict[str, Any]:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": status}}


def error_reply(status: int, message: str, headers: Mapping[str, str] | None = None) -> Response:
    return json_reply(_error(status, message), status, headers)


async def while_connected(receive: Receive, work: Coroutine[Any, Any, T]) -> T:
    """Cancel `work`, and raise ClientDisconnect, if the caller leaves first.

    The body must have been read.
    """

    async def leaving() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    task = asyncio.create_task(work)
    watch = asyncio.create_task(leaving())
    try:
        await asyncio.wait([task, watch], return_when=asyncio.FIRST_COMPLETED)
    finally:
        watch.cancel()
        task.cancel()
    if not task.done():
        raise ClientDisconnect
    return task.result()


async def _frames(events: AsyncGenerator[Any, None]) -> AsyncGenerator[str, None]:
    try:
        async with aclosing(events):
            async for event in events:
                yield f"data: {to_json(event)}\n\n"
                # A stream that always has an event ready must let the others run.
                await asyncio.sleep(0)
    except (RequestError, EngineError) as error:
        yield f"data: {to_json(_error(status_of(error), str(error)))}\n\n"
    yield "data: [DONE]\n\n"


class EventStream(StreamingResponse):
    """Server-sent events.

    The generator is closed as soon as the caller leaves, even while no event is due.
    """

    def __init__(self, events: AsyncGenerator[Any, None]) -> None:
        self._frames = _frames(events)
        super().__init__(
            self._frames, headers={"Cache-Control": "no-cache"}, media_type="text/event-stream"
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def write() -> None:
            async with aclosing(self._frames):
                await self.stream_response(send)

        with suppress(ClientDisconnect, OSError):
            await while_connected(receive, write())
