"""JSON replies, errors and event streams. Work for a caller ends when the caller leaves."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from ..client.client import Client, QueueFull
from ..client.submission import Submission
from ..errors import EngineError, NotRecorded, RequestError
from ..generation.offload import LOOP_COST, offloaded, size_of
from ..generation.protocol import Json
from ..generation.renderer import Renderer
from ..generation.request_output import RequestOutput
from .bodies import read_body

T = TypeVar("T")

PLAIN_SEND = "deepseek_det.send"  # the key of a scope that holds `send` as the app received it

# JSON allows these in a string, but some readers of a stream take them for the end of a line.
_LINE_BREAKS = {chr(code).encode(): b"\\u%04x" % code for code in (0x85, 0x2028, 0x2029)}


class RequestFailed(EngineError):
    """The engine gave up on one request, and serves the others."""


# A subclass comes before its base.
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


def _as_list(items: Iterator[object]) -> msgspec.Raw:
    """Write an iterator item by item, so that other threads run and no long list is built."""
    return msgspec.Raw(b"[%b]" % b",".join(map(to_json, items)))


_encoder = msgspec.json.Encoder(enc_hook=_as_list)


def to_json(value: object) -> bytes:
    return _encoder.encode(value)


def json_reply(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(to_json(value), status, headers, "application/json")


class Failure(NamedTuple):
    status: int
    cause: str | Exception

    @property
    def message(self) -> str:
        # It may quote a lone surrogate.
        return str(self.cause).encode(errors="backslashreplace").decode()


class Dialect(NamedTuple):
    """What the routes of one maker's API share."""

    error: Callable[[Failure], Json]  # makes the body of a refusal
    stream_end: bytes
    key_header: bytes | None = None  # that may carry the key in the place of Authorization

    def refuse(
        self, status: int, cause: str | Exception, headers: Mapping[str, str] | None = None
    ) -> Response:
        return json_reply(self.error(Failure(status, cause)), status, headers)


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


class EventStream(StreamingResponse):
    """Sends a renderer's events as server-sent events. A caller that leaves aborts them."""

    media_type = "text/event-stream"
    _send: Send

    def __init__(self, renderer: Renderer, submission: Submission, dialect: Dialect) -> None:
        super().__init__(self._writes(), headers={"Cache-Control": "no-cache"})
        self._renderer = renderer
        self._submission = submission
        self._dialect = dialect

    def _frames(self, events: list[Json]) -> bytes:
        frames = b""
        for event in events:
            if self._renderer.names_events:
                frames += b"event: %b\n" % event["type"].encode()
            frames += b"data: %b\n\n" % to_json(event)
        if not frames.isascii():
            for line_break, escaped in _LINE_BREAKS.items():
                frames = frames.replace(line_break, escaped)
        return frames

    def _write(self, frames: list[bytes]) -> Any:
        body = b"".join(frames)
        return self._send({"type": "http.response.body", "body": body, "more_body": True})

    async def _writes(self) -> AsyncIterator[bytes]:
        renderer = self._renderer
        opening = renderer.opening()
        yield await offloaded(size_of(opening, LOOP_COST, 64), self._frames, opening)
        try:
            async for frames in self._submission.stream(renderer, self._frames, self._write):
                yield b"".join(frames)
            last = renderer.closing()
        except (RequestError, EngineError) as error:
            self._submission.close()
            last = renderer.failure(self._dialect.error(Failure(status_of(error), error)))
        yield self._frames(last) + self._dialect.stream_end

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send = scope.get(PLAIN_SEND, send)
        with self._submission, suppress(ClientDisconnect, OSError):
            await while_connected(receive, self.stream_response(send))


async def answer(
    request: Request, client: Client, read: Callable[[Json], Renderer], dialect: Dialect
) -> Response:
    """Serve a request of any API. `read` makes that API's renderer from the body."""

    async def reply(body: Json) -> Response:
        renderer, submission = await client.submit(body, read)
        del body  # it may be large
        if renderer.is_streamed:
            return EventStream(renderer, submission, dialect)
        with submission:
            return await submission.whole(renderer, json_reply)

    return await while_connected(request.receive, reply(await read_body(request)))
