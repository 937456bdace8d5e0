"""The core as asyncio sees it.

The HTTP server and the offline Engine are both thin layers over this.
"""

import asyncio
import itertools
import threading
import time
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing, suppress
from dataclasses import replace
from typing import Any, NamedTuple, Protocol, TypeVar

from ..config.files import model_folder
from ..config.server_args import ServerArgs
from ..engine.messages import Abort, Call, Event, Failed, KeptLogprobs, Ready, Reply
from ..errors import EngineError, RequestError, StartupError
from ..generation.batching import is_light
from ..generation.offload import offloaded
from ..generation.origin import Origin
from ..generation.parsing import Parsed, Parser
from ..generation.protocol import preferred_sampling
from ..generation.repeats import SampleCounts
from ..generation.request_output import LIGHT_OUTPUTS, RequestOutput
from ..scheduler.request import OutputDelta, Request
from ..tokenizer.tokenizer import Tokenizer
from .grammar_checker import GrammarChecker
from .ipc import Deliver, Link
from .pacing import TURN_SECONDS, EventQueue, Pace, as_messages
from .streams import GenerateEvents, Mailbox, Progress, Shortcut
from .weights_digest import ServedWeights

T = TypeVar("T")

START_CALL = 0  # `Ready` answers it


class QueueFull(RequestError):
    """The same request may succeed later."""


class Observer(Protocol):
    def receiving(self, output: RequestOutput, delta: OutputDelta) -> None:
        """Called before the output takes the delta."""

    def ended(self, output: RequestOutput) -> None:
        """It finished, or its caller left."""


class Recording(Protocol):
    """Hears of events in the order in which the core sent them."""

    def opened(self, outputs: list[RequestOutput]) -> None: ...

    def scored(self, kept: KeptLogprobs) -> None: ...

    def ended(self, output: RequestOutput) -> None: ...

    def weights_changed(self) -> None: ...

    def engine_stopped(self) -> None: ...

    async def check(self) -> None:
        """Raises EngineError while no answer can be recorded."""

    async def close(self) -> None: ...

    async def written(self, output: RequestOutput) -> None:
        """Raises EngineError if the finished output must not be shown."""


class _Open(NamedTuple):
    output: RequestOutput
    mailbox: Mailbox


class _Asked(NamedTuple):
    name: str
    arguments: Mapping[str, Any]
    reply: asyncio.Future[Any]


class Client:
    """Make it, `await start()`, and use it from that one event loop."""

    ready: Ready
    parser: Parser
    weights: ServedWeights

    def __init__(self, args: ServerArgs, make_link: Callable[[ServerArgs, Deliver], Link]) -> None:
        self.args = args.replace(api_key=None)  # the core reports all that it is given
        preferred_sampling(args)  # a bad one is refused before the model loads
        self._make_link = make_link
        self.model_name = args.served_model_name or args.model_path
        self.observer: Observer | None = None
        self.recorder: Recording | None = None
        self.tokenizer: Tokenizer | None = None
        self.failure: str | None = None
        self.stopped = asyncio.Event()  # set once `failure` is
        self._link: Link | None = None
        self._grammars: GrammarChecker | None = None
        self._ids = itertools.count(1)
        self._open: dict[int, _Open] = {}
        self._held: set[Mailbox] = set()
        self._arriving = 0  # requests that have their room, and are not open yet
        self._calls: dict[int, _Asked] = {}
        self.sample_counts = SampleCounts()
        self._closing = threading.Event()

    async def start(self) -> None:
        loop = asyncio.get_running_loop()
        queue = EventQueue(self._dispatch, self._release)

        def deliver(events: list[Event]) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(queue.put, events)

        started = loop.create_future()
        self._calls[START_CALL] = _Asked("start", {}, started)
        self._link = self._make_link(self.args, deliver)
        try:
            self.ready = await started
            args = self.ready.args
            self.weights = ServedWeights(
                args.model_path, args.load_format, args.revision, 0, self._closing
            )
            if not args.skip_tokenizer_init:
                path = args.tokenizer_path or args.model_path
                revision = args.revision if path == args.model_path else None
                self.tokenizer = Tokenizer(model_folder(path, revision))
        except BaseException as error:
            self.close()
            if isinstance(error, EngineError):
                raise StartupError(str(error)) from None
            raise
        self.parser = Parser(self.ready, self.tokenizer)
        self._grammars = GrammarChecker(self.call, self.parser)

    def close(self) -> None:
        self._closing.set()
        self.sample_counts.close()
        if self._grammars:
            self._grammars.close()
        self._fail("the engine was shut down")
        link = self._link
        self._link = None
        if link:
            link.close()

    def _send(self, *commands: Any) -> None:
        if self.failure or not self._link:
            raise EngineError(self.failure or "the engine has not started")
        self._link.send(list(commands))

    def _dispatch(self, event: Event, pace: Pace) -> None:
        if isinstance(event, OutputDelta):
            self._apply(event, pace)
        elif isinstance(event, KeptLogprobs):
            if self.recorder:
                self.recorder.scored(event)
        elif isinstance(event, Failed):
            self._fail(event.reason)
        elif isinstance(event, Ready):
            self._settle(Reply(START_CALL, event))
        else:
            self._settle(event)

    def _settle(self, reply: Reply) -> None:
        call = self._calls.pop(reply.id, None)
        if call and reply.refusal is None:
            self._follow(call, reply.result)
        if call is None or call.reply.done():
            return
        if reply.refusal is None:
            call.reply.set_result(reply.result)
        else:
            call.reply.set_exception(RequestError(reply.refusal))

    def _follow(self, call: _Asked, result: Any) -> None:
        """Keep up with a control that has taken effect, even if its caller has left."""
        if call.name.startswith("update_weights_from_"):
            path = self.weights.model_path
            revision = self.weights.revision
            form = "tensor"
            if call.name == "update_weights_from_disk":
                revision = result
                form = call.arguments.get("load_format") or "auto"
                path = self.args.model_path if form == "dummy" else call.arguments["model_path"]
            self.weights = ServedWeights(
                path, form, revision, self.weights.updates + 1, self._closing
            )
            if self.recorder:
                self.recorder.weights_changed()

    def _apply(self, delta: OutputDelta, pace: Pace) -> None:
        opened = self._open.get(delta.id)
        if opened is None:  # it met a stop string, or its caller left
            return
        output, mailbox = opened
        if self.observer:
            self.observer.receiving(output, delta)
        output.apply(delta)
        if output.finish_reason:
            self._end(delta.id)
            if not delta.finish:
                self._send(Abort([delta.id]))
        mailbox.put(output, pace)
        if pace != "write":
            self._held.add(mailbox)

    def _release(self) -> None:
        while self._held:
            self._held.pop().release()

    def _end(self, request_id: int) -> None:
        output, _ = self._open.pop(request_id)
        if self.observer:
            self.observer.ended(output)
        if self.recorder:
            self.recorder.ended(output)

    def _fail(self, reason: str) -> None:
        self.failure = self.failure or reason
        for call in self._calls.values():
            if not call.reply.done():
                call.reply.set_exception(EngineError(self.failure))
        if self.recorder:
            self.recorder.engine_stopped()
        for _, mailbox in self._open.values():
            mailbox.arrived.set()
        self._calls.clear()
        self._open.clear()
        self.stopped.set()

    async def prepare(self, body: Mapping[str, Any], work: Callable[[Any], T]) -> T:
        """Run what makes requests of a body; on another thread, unless the body is light."""
        if is_light(body):
            return work(body)
        self.check_room(1)
        return await asyncio.to_thread(work, body)

    async def parse(self, body: Mapping[str, Any]) -> Parsed:
        parsed = await self.prepare(body, self.parser.parse)
        await self.check_grammars(parsed.requests)
        return parsed

    async def check_grammars(self, requests: list[Request]) -> None:
        """`outputs` does this too, but by then a stream has its status."""
        if self._grammars:
            await self._grammars.check(requests)

    @property
    def unfinished(self) -> int:
        """The requests that are running or waiting."""
        return len(self._open) + self._arriving

    def check_room(self, count: int) -> None:
        room = (
            self.ready.args.max_running_requests + self.args.max_queued_requests - self.unfinished
        )
        if count > room:
            raise QueueFull(
                f"the queue has room for {room} more requests, not {count}; "
                "see --max-queued-requests"
            )

    def _new_outputs(self, requests: list[Request], ids: list[int]) -> list[RequestOutput]:
        outputs = []
        for index, request in enumerate(requests):
            params = request.params
            if isinstance(request.output, Origin) and request.output.repeat_key:
                params = self.sample_counts.next_sample(request.output.repeat_key, params)
            own = replace(request, id=ids[index], params=params)
            outputs.append(RequestOutput(own, index, self.ready, self.tokenizer))
        return outputs

    async def _admit(self, requests: list[Request], ids: list[int]) -> list[RequestOutput]:
        """Their room is held from the count on, so that a refused request uses up no sample."""
        self.check_room(len(requests))
        if self.failure:
            raise EngineError(self.failure)
        self._arriving += len(requests)
        try:
            is_quick = len(ids) <= LIGHT_OUTPUTS
            return await offloaded(is_quick, self._new_outputs, requests, ids)
        finally:
            self._arriving -= len(requests)

    async def outputs(
        self, requests: list[Request], mailbox: Mailbox
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yield an output whenever it has grown, unless the mailbox has written its event.

        Closing the generator aborts those that are unfinished.
        """
        self.check_room(len(requests))
        await self.check_grammars(requests)
        if self.recorder:
            await self.recorder.check()
        ids = list(itertools.islice(self._ids, len(requests)))
        outputs = await self._admit(requests, ids)
        for message in as_messages([output.request for output in outputs]):
            self._send(*message)
        for output in outputs:
            self._open[output.request.id] = _Open(output, mailbox)
        if self.recorder:
            self.recorder.opened(outputs)
        unfinished = len(requests)
        turn_end = time.perf_counter() + TURN_SECONDS
        try:
            while unfinished:
                mailbox.flush()
                if mailbox.error:
                    raise mailbox.error
                if mailbox.changed and time.perf_counter() > turn_end:
                    await asyncio.sleep(0)
                    turn_end = time.perf_counter() + TURN_SECONDS
                elif mailbox.changed:
                    _, output = mailbox.changed.popitem(last=False)
                    unfinished -= output.finish_reason is not None
                    mailbox.is_reading = True
                    if self.recorder and output.finish_reason:
                        await self.recorder.written(output)
                    yield output
                    mailbox.is_reading = False
                elif self.failure:
                    raise EngineError(self.failure)
                else:
                    mailbox.arrived.clear()
                    await mailbox.arrived.wait()
                    turn_end = time.perf_counter() + TURN_SECONDS
        finally:
            if left := [request_id for request_id in ids if request_id in self._open]:
                for request_id in left:
                    self._end(request_id)
                self._send(Abort(left))

    async def stream(
        self,
        requests: list[Request],
        show: Callable[[RequestOutput], T],
        progress: Progress,
        shortcut: Shortcut | None = None,
    ) -> AsyncGenerator[T, None]:
        """Yield what `show` makes of each of `outputs`; on another thread, where that is much."""
        async with aclosing(self.outputs(requests, Mailbox(progress, shortcut))) as outputs:
            async for output in outputs:
                if progress.take_if_light(output):
                    yield show(output)
                else:
                    progress.take(output)
                    yield await asyncio.to_thread(show, output.snapshot())

    def events(self, parsed: Parsed) -> AsyncGenerator[dict[str, Any], None]:
        """A /generate stream."""
        events = GenerateEvents(self.args.incremental_streaming_output, parsed.is_list)
        progress = Progress(is_cumulative=not events.is_incremental)
        return self.stream(parsed.requests, events.event, progress)

    async def complete(self, requests: list[Request]) -> list[RequestOutput]:
        """The finished outputs, in the requests' order."""
        async with aclosing(self.outputs(requests, Mailbox())) as outputs:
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
        reply = asyncio.get_running_loop().create_future()
        # Of its arguments, a trainer's tensors must not be held.
        kept = {key: value for key, value in arguments.items() if isinstance(value, str)}
        self._calls[call_id] = _Asked(name, kept, reply)
        try:
            result = await reply
        except asyncio.CancelledError:  # its caller left, so it is withdrawn if it still waits
            with suppress(EngineError):
                self._send(Abort([call_id]))
            raise
        if self.recorder and name == "update_weights_from_disk":
            await self.weights.digest()  # before the caller removes the files
        return result
