"""JSON replies, errors and event streams. Work for a caller ends when the caller leaves."""

import asyncio
import itertools
from collections.abc import AsyncGenerator, Callable, Coroutine, Mapping
from contextlib import aclosing, suppress
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ..client.client import QueueFull
from ..client.streams import Shortcut
from ..errors import EngineError, NotRecorded, RequestError
from ..generation.request_output import RequestOutput
from .json_writer import JsonWriter, as_writes, fits_one_piece, to_json
from .wire import Wire

T = TypeVar("T")


class RequestFailed(EngineError):
    """The engine gave up on one request, and serves the others."""


# A subclass before its base.
STATUSES = {
    QueueFull: 429,
    RequestError: 400,
    RequestFailed: 500,
    NotRecorded: 507,
    EngineError: 503,
}


def status_of(error: Exception) -> int:
    return next(status for kind, status in STATUSES.items() if isinstance(error, kind))


def raise_if_failed(output: RequestOutput) -> None:
    if output.finish_reason and output.finish_reason.get("status_code"):
        raise RequestFailed(output.finish_reason["message"])


def json_reply(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(to_json(value), status, headers, "application/json")


async def _write(send: Send, data: bytes, more: bool = True) -> None:
    await send({"type": "http.response.body", "body": data, "more_body": more})


async def _write_all(send: Send, writes: list[bytes]) -> None:
    for data in writes:
        await _write(send, data)
        await asyncio.sleep(0)  # `send` lets others run only when the socket is full


class JsonReply(Response):
    """For a value of any size. Make it on another thread if that may be large."""

    media_type = "application/json"

    def __init__(self, value: Any) -> None:
        self._writes = as_writes(JsonWriter().pieces(value))
        super().__init__(headers={"Content-Length": str(sum(map(len, self._writes)))})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        await _write_all(send, self._writes[:-1])
        await _write(send, self._writes[-1], more=False)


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


def frame(event: Any, opening: str = "data: ") -> str:
    return f"{opening}{to_json(event)}\n\n"


def shortcut(scope: Scope, frames: Callable[[RequestOutput], str]) -> Shortcut | None:
    """For the generator of an `EventStream`, which runs only once the header has gone."""
    wire = Wire.of(scope)
    return Shortcut(frames, wire.is_clear, wire.write) if wire else None


class EventStream(Response):
    """Server-sent events.

    The generator is closed as soon as the caller leaves, even while no event is due.
    """

    def __init__(self, events: AsyncGenerator[Any, None]) -> None:
        super().__init__()
        self._events = events
        self.raw_headers = [
            (b"cache-control", b"no-cache"),
            (b"content-type", b"text/event-stream; charset=utf-8"),
        ]

    def opening(self, event: Any) -> str:
        return "data: "

    async def _write_events(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        writer = JsonWriter(keeps_prompt_tables=True)
        try:
            async with aclosing(self._events):
                async for event in self._events:
                    opening = self.opening(event)
                    if fits_one_piece(event):
                        await _write(send, frame(event, opening).encode())
                    else:
                        pieces = itertools.chain([opening], writer.pieces(event), ["\n\n"])
                        await _write_all(send, await asyncio.to_thread(as_writes, pieces))
        except (RequestError, EngineError) as error:
            await _write(send, frame(_error(status_of(error), str(error))).encode())
        await _write(send, b"data: [DONE]\n\n", more=False)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(ClientDisconnect, OSError):
            await while_connected(receive, self._write_events(send))
