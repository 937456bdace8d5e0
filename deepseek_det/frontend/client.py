"""The core as asyncio sees it.

The HTTP server and the offline Engine are both thin layers over this.
"""

import asyncio
import itertools
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing, suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

from ..config.files import model_folder
from ..config.server_args import ServerArgs
from ..engine.messages import Abort, Call, Event, Failed, Ready, Reply
from ..errors import EngineError, RequestError, StartupError
from ..scheduler.request import OutputDelta, Request
from ..version import __version__
from .ipc import Deliver, Link
from .parsing import Parsed, Parser, is_batch
from .protocol import OWN_NAMES, FieldNames
from .request_output import RequestOutput
from .tokenizer import Tokenizer

START_CALL = 0  # `Ready` answers it
INLINE_TEXT = 4096  # characters; a longer text, or a batch, is parsed on another thread


class QueueFull(RequestError):
    """The same request may succeed later."""


class Observer(Protocol):
    def receiving(self, output: RequestOutput, delta: OutputDelta) -> None:
        """Called before the output takes the delta."""

    def ended(self, output: RequestOutput) -> None:
        """It finished, or its caller left."""


@dataclass
class _Mailbox:
    """The outputs of one call that changed since it last looked.

    A slow reader only skips states.
    """

    changed: dict[int, RequestOutput] = field(default_factory=dict)
    arrived: asyncio.Event = field(default_factory=asyncio.Event)


class _Open(NamedTuple):
    output: RequestOutput
    mailbox: _Mailbox


class Client:
    """Make it, `await start()`, and use it from that one event loop."""

    ready: Ready
    parser: Parser

    def __init__(self, args: ServerArgs, make_link: Callable[[ServerArgs, Deliver], Link]) -> None:
        self.args = args.replace(api_key=None)  # the core reports all that it is given
        self._make_link = make_link
        self.model_name = args.served_model_name or args.model_path
        self.observer: Observer | None = None
        self.tokenizer: Tokenizer | None = None
        self.failure: str | None = None
        self.stopped = asyncio.Event()  # set once `failure` is
        self._link: Link | None = None
        self._ids = itertools.count(1)
        self._open: dict[int, _Open] = {}
        self._calls: dict[int, asyncio.Future[Any]] = {}

    async def start(self) -> None:
        loop = asyncio.get_running_loop()
        args = self.args

        def deliver(events: list[Event]) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(self._dispatch, events)

        started = loop.create_future()
        self._calls[START_CALL] = started
        self._link = self._make_link(args, deliver)
        try:
            self.ready = await started
            if not args.skip_tokenizer_init:
                path = args.tokenizer_path or args.model_path
                revision = None if args.tokenizer_path else args.revision
                self.tokenizer = Tokenizer(model_folder(path, revision))
        except BaseException as error:
            self.close()
            if isinstance(error, EngineError):
                raise StartupError(str(error)) from None
            raise
        self.parser = Parser(self.ready, self.tokenizer)

    def close(self) -> None:
        self._fail("the engine was shut down")
        link = self._link
        self._link = None
        if link:
            link.close()

    def _send(self, *commands: Any) -> None:
        if self.failure or not self._link:
            raise EngineError(self.failure or "the engine has not started")
        self._link.send(list(commands))

    def _dispatch(self, events: list[Event]) -> None:
        for event in events:
            if isinstance(event, OutputDelta):
                self._apply(event)
            elif isinstance(event, Failed):
                self._fail(event.reason)
            elif isinstance(event, Ready):
                self._settle(Reply(START_CALL, event))
            else:
                self._settle(event)

    def _settle(self, reply: Reply) -> None:
        call = self._calls.pop(reply.id, None)
        if call is None or call.done():
            return
        if reply.refusal is None:
            call.set_result(reply.result)
        else:
            call.set_exception(RequestError(reply.refusal))

    def _apply(self, delta: OutputDelta) -> None:
        if delta.id not in self._open:  # it met a stop string, or its caller left
            return
        output, mailbox = self._open[delta.id]
        if self.observer:
            self.observer.receiving(output, delta)
        output.apply(delta)
        if output.finish_reason:
            self._end(delta.id)
            if not delta.finish:
                self._send(Abort([delta.id]))
        mailbox.changed[output.index] = output
        mailbox.arrived.set()

    def _end(self, request_id: int) -> None:
        output, _ = self._open.pop(request_id)
        if self.observer:
            self.observer.ended(output)

    def _fail(self, reason: str) -> None:
        self.failure = self.failure or reason
        for call in self._calls.values():
            if not call.done():
                call.set_exception(EngineError(self.failure))
        for _, mailbox in self._open.values():
            mailbox.arrived.set()
        self._calls.clear()
        self._open.clear()
        self.stopped.set()

    async def parse(self, body: Mapping[str, Any], names: FieldNames = OWN_NAMES) -> Parsed:
        text = body.get("text")
        ids = body.get("input_ids")
        is_long = isinstance(text, str) and len(text) > INLINE_TEXT
        if is_long or is_batch("text", text) or is_batch("input_ids", ids):
            return await asyncio.to_thread(self.parser.parse, body, names)
        return self.parser.parse(body, names)

    @property
    def unfinished(self) -> int:
        """The requests that are running or waiting."""
        return len(self._open)

    def check_room(self, count: int) -> None:
        room = (
            self.ready.args.max_running_requests + self.args.max_queued_requests - self.unfinished
        )
        if count > room:
            raise QueueFull(
                f"the queue has room for {room} more requests, not {count}; "
                "see --max-queued-requests"
            )

    async def outputs(self, requests: list[Request]) -> AsyncGenerator[RequestOutput, None]:
        """Yield an output whenever it has grown.

        Closing the generator aborts those that are unfinished.
        """
        self.check_room(len(requests))
        mailbox = _Mailbox()
        requests = [replace(request, id=next(self._ids)) for request in requests]
        self._send(*requests)
        for index, request in enumerate(requests):
            self._open[request.id] = _Open(
                RequestOutput(request, index, self.ready, self.tokenizer), mailbox
            )
        unfinished = len(requests)
        try:
            while unfinished:
                if mailbox.changed:
                    output = mailbox.changed.pop(next(iter(mailbox.changed)))
                    unfinished -= output.finish_reason is not None
                    yield output
                elif self.failure:
                    raise EngineError(self.failure)
                else:
                    mailbox.arrived.clear()
                    await mailbox.arrived.wait()
        finally:
            if left := [request.id for request in requests if request.id in self._open]:
                for request_id in left:
                    self._end(request_id)
                self._send(Abort(left))

    async def events(self, parsed: Parsed) -> AsyncGenerator[dict[str, Any], None]:
        """A /generate stream."""
        async with aclosing(self.outputs(parsed.requests)) as outputs:
            async for output in outputs:
                yield output.as_dict() | ({"index": output.index} if parsed.is_list else {})

    async def complete(self, requests: list[Request]) -> list[RequestOutput]:
        """The finished outputs, in the requests' order."""
        async with aclosing(self.outputs(requests)) as outputs:
            finished = [output async for output in outputs if output.finish_reason]
        return sorted(finished, key=lambda output: output.index)

    def abort(self, rid_prefix: str = "") -> None:
        self._send(
            Abort(
                [
                    key
                    for key, (output, _) in self._open.items()
                    if output.request.output.rid.startswith(rid_prefix)
                ]
            )
        )

    async def call(self, name: str, **arguments: Any) -> Any:
        """Run one of the core's controls. Its refusal is a RequestError."""
        call_id = next(self._ids)
        self._send(Call(call_id, name, arguments))
        self._calls[call_id] = asyncio.get_running_loop().create_future()
        return await self._calls[call_id]

    def _identity(self, load: dict[str, Any]) -> dict[str, Any]:
        """A weight update changes the path and the version."""
        return {
            "model_path": load["model_path"],
            "weight_version": load["weight_version"],
            "served_model_name": self.model_name,
            "tokenizer_path": self.args.tokenizer_path or self.args.model_path,
            "fingerprint": self.ready.fingerprint,
        }

    async def model_info(self) -> dict[str, Any]:
        return {
            **self._identity(await self.call("load")),
            "model_type": self.ready.model_type,
            "architectures": [self.ready.architecture],
            "vocab_size": self.ready.vocab_size,
            "load_format": self.args.load_format,
            "reasoning_parser": self.args.reasoning_parser,
            "is_generation": True,
            "preferred_sampling_params": None,
            "tool_call_parser": None,
            "has_image_understanding": False,
            "has_audio_understanding": False,
        }

    async def server_info(self) -> dict[str, Any]:
        load = await self.call("load")
        return {
            **dict(self.ready.args),
            **self._identity(load),
            "max_total_num_tokens": self.ready.max_total_tokens,
            "max_req_input_len": self.parser.longest,
            "version": __version__,
            "fingerprint_parts": self.ready.fingerprint_parts,
            "internal_states": [load],
        }
