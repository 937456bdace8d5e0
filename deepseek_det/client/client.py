"""The engine as asyncio sees it. The HTTP server and `Engine` are thin layers over this."""

import asyncio
import itertools
import json
import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, NamedTuple, Protocol, TypeVar, cast

from ..config.files import model_folder
from ..config.server_args import PauseMode, ServerArgs
from ..engine.calls import (
    AnyControl,
    AnyQuery,
    Control,
    GetLoad,
    HashWeights,
    PauseGeneration,
    TracePrompt,
    UpdateFromDisk,
    UpdateFromGroup,
)
from ..engine.messages import Abort, Call, Event, Failed, KeptLogprobs, Ready, Reply
from ..errors import EngineError, RequestError, StartupError
from ..generation.builder import RequestBuilder
from ..generation.generation import Sample
from ..generation.offload import LOOP_COST, SAMPLE_COST, body_cost, offloaded
from ..generation.protocol import Json, sampling_defaults
from ..generation.renderer import Renderer
from ..generation.repeats import SampleCounts, choose_random_seed
from ..generation.request_output import RequestOutput
from ..scheduler.request import OutputDelta, Request
from ..tokenizer.tokenizer import Tokenizer
from ..tracing.records import Trace
from .arrivals import Arrival, Arrivals
from .control_bodies import DigestsRequest, TraceRequest
from .grammar_compiler import GrammarCompiler
from .ipc import ClientLink, Deliver
from .pacing import EventQueue, as_messages
from .submission import Submission
from .weights_digest import ServedWeights

logger = logging.getLogger(__name__)

R = TypeVar("R", bound=Renderer)

START_CALL = 0  # `Ready` answers it


class QueueFull(RequestError):
    """The queue has no room for a request now. The same request may succeed later."""


class Observer(Protocol):
    def receiving(self, output: RequestOutput, delta: OutputDelta) -> None:
        """Take note of a delta, just before the output takes it."""

    def ended(self, output: RequestOutput) -> None:
        """Take note that an answer has finished, or that its caller has left."""


class AnswerRecorder(Protocol):
    """What the client tells a recorder, in the order in which the engine sent it."""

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
    submission: Submission


class Client:
    """Sends requests and controls to the engine, and hands its events to their callers.

    Await `start()` first, and then use the client from that one event loop.
    """

    ready: Ready
    builder: RequestBuilder
    _grammars: GrammarCompiler
    weights: ServedWeights

    def __init__(
        self, args: ServerArgs, make_link: Callable[[ServerArgs, Deliver], ClientLink]
    ) -> None:
        self.args = args.without_keys()  # the engine reports all that it is given
        preferred = json.loads(args.preferred_sampling_params or "{}")
        self._preferred = sampling_defaults(preferred, "--preferred-sampling-params")
        self._make_link = make_link
        self.observer: Observer | None = None
        self.recorder: AnswerRecorder | None = None
        self.tokenizer: Tokenizer | None = None
        self.failure: str | None = None
        self.stopped = asyncio.Event()  # set once `failure` is
        self._link: ClientLink | None = None
        self._ids = itertools.count(1)
        self._open: dict[int, _Open] = {}
        self._to_wake: dict[Submission, None] = {}
        self._arrivals = Arrivals()
        self._arriving = 0  # requests that have their room, and are not open yet
        self._calls: dict[int, asyncio.Future[Reply]] = {}
        self.sample_counts = SampleCounts()
        self._closing = threading.Event()

    async def start(self) -> None:
        loop = asyncio.get_running_loop()
        queue = EventQueue(self._dispatch, self._wake_submissions)

        def deliver(events: list[Event]) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(queue.put, events)

        started = loop.create_future()
        self._calls[START_CALL] = started
        self._link = self._make_link(self.args, deliver)
        try:
            await started
            args = self.ready.args
            self.weights = ServedWeights(
                args.model_path,
                args.load_format,
                args.revision,
                0,
                self._closing,
                self._hash_weights,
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
        random_seed = choose_random_seed(args)
        self.builder = RequestBuilder(self.ready, self.tokenizer, random_seed, self._preferred)
        self._grammars = GrammarCompiler(self.call, self.builder)
        if not args.enable_deterministic_inference:
            logger.warning(
                "Answers are NOT deterministic: they will vary with the load. "
                "Add --enable-deterministic-inference for the same bits every time"
            )

    def close(self) -> None:
        self._closing.set()
        self.sample_counts.close()
        self._fail("the engine was shut down")
        if hasattr(self, "_grammars"):
            self._grammars.close()
        link = self._link
        self._link = None
        if link:
            link.close()

    def _check_running(self) -> ClientLink:
        if self.failure or not self._link:
            raise EngineError(self.failure or "the engine has not started")
        return self._link

    def _send(self, *commands: Any) -> None:
        self._check_running().send(list(commands))

    def _dispatch(self, event: Event, coalesces: bool) -> None:
        if isinstance(event, OutputDelta):
            self._apply(event, coalesces)
        elif isinstance(event, KeptLogprobs):
            if self.recorder:
                self.recorder.scored(event)
        elif isinstance(event, Failed):
            self._fail(event.reason)
        elif isinstance(event, Ready):
            self.ready = event
            self._settle(Reply(START_CALL))
        else:
            self._settle(event)

    def _settle(self, reply: Reply) -> None:
        if reply.weights and reply.weights.updates != self.weights.updates:
            self.weights = ServedWeights(*reply.weights, self._closing, self._hash_weights)
            if self.recorder:
                self.recorder.weights_changed()
        waiter = self._calls.pop(reply.id, None)
        if waiter and not waiter.done():  # or its caller has left
            waiter.set_result(reply)

    def _apply(self, delta: OutputDelta, coalesces: bool) -> None:
        opened = self._open.get(delta.id)
        if opened is None:  # it met a stop string, or its caller left
            return
        output, submission = opened
        if self.observer:
            self.observer.receiving(output, delta)
        output.apply(delta)
        if output.finish_reason:
            self._end(delta.id)
            if not delta.finish:
                self._send(Abort([delta.id]))
        submission.put(output, coalesces)
        self._to_wake[submission] = None

    def _wake_submissions(self) -> None:
        for submission in self._to_wake:
            submission.wake()
        self._to_wake.clear()

    def _end(self, request_id: int) -> None:
        output, _ = self._open.pop(request_id)
        if output.generation.grammar:
            self._grammars.release(output.generation.grammar)
        if self.observer:
            self.observer.ended(output)
        if self.recorder:
            self.recorder.ended(output)

    def _fail(self, reason: str) -> None:
        self.failure = self.failure or reason
        for waiter in self._calls.values():
            if not waiter.done():
                waiter.set_exception(EngineError(self.failure))
        if self.recorder:
            self.recorder.engine_stopped()
        for _, submission in self._open.values():
            submission.fail(EngineError(self.failure))
        self._arrivals.abort("")  # so that they stop waiting, and meet the failure
        self._calls.clear()
        self._open.clear()
        self.stopped.set()

    @property
    def unfinished(self) -> int:
        """The requests that are running or waiting."""
        return len(self._open) + self._arriving

    def _check_room(self, count: int) -> None:
        room = (
            self.ready.args.max_running_requests + self.args.max_queued_requests - self.unfinished
        )
        if count > room:
            raise QueueFull(
                f"the queue has room for {room} more requests, not {count}; "
                "see --max-queued-requests"
            )

    async def submit(self, body: Json, read: Callable[[Json], R]) -> tuple[R, Submission]:
        """Read a body, and send its requests. From this call on, aborts and controls reach them."""
        with self._arrivals.request() as arrival:
            cost = body_cost(body)
            if cost > LOOP_COST:
                self._check_room(1)
            renderer = await offloaded(cost, read, body)
            return renderer, await self._send_samples(renderer.samples, arrival)

    async def complete(self, samples: list[Sample]) -> list[RequestOutput]:
        """Send samples that are already built, and return their finished outputs in order."""
        with self._arrivals.request() as arrival:
            submission = await self._send_samples(samples, arrival)
        with submission:
            return await submission.finished()

    async def check_grammars(self, samples: list[Sample]) -> None:
        """Refuse the samples if one has a grammar that cannot be enforced."""
        with self._holding(samples):
            await self._prepare(samples, [])

    @contextmanager
    def _holding(self, samples: list[Sample]) -> Iterator[None]:
        """Hold the samples' places in the queue, and their grammars, until they are open."""
        self._check_room(len(samples))
        grammars = [sample.generation.grammar for sample in samples if sample.generation.grammar]
        self._arriving += len(samples)
        for grammar in grammars:
            self._grammars.hold(grammar)
        try:
            yield
        finally:
            self._arriving -= len(samples)
            for grammar in grammars:
                self._grammars.release(grammar)

    async def _prepare(self, samples: list[Sample], controls: list[asyncio.Event]) -> None:
        for sample in samples:
            if sample.generation.grammar:
                await self._grammars.compile(sample.generation.grammar)
        for sent in controls:
            await sent.wait()

    def _new_outputs(self, samples: list[Sample], ids: list[int]) -> list[RequestOutput]:
        outputs = []
        for index, sample in enumerate(samples):
            params = self.sample_counts.params_of(sample)
            request = replace(sample.request, id=ids[index], params=params)
            outputs.append(RequestOutput(sample._replace(request=request), index, self.tokenizer))
        return outputs

    def _as_sent(self, output: RequestOutput, is_aborted: bool) -> Request:
        request = output.request
        grammar = output.generation.grammar
        if grammar is None or not (grammar.is_ebnf or is_aborted):
            return request
        compiled = "" if is_aborted else self._grammars.converted(grammar)
        return replace(request, params=replace(request.params, grammar=compiled))

    async def _send_samples(self, samples: list[Sample], arrival: Arrival) -> Submission:
        with self._holding(samples):
            if arrival.earlier_controls or any(sample.generation.grammar for sample in samples):
                work = asyncio.create_task(self._prepare(samples, arrival.earlier_controls))
                await arrival.wait_for(work, [sample.rid for sample in samples])
            if self.recorder:
                await self.recorder.check()
            self._check_running()
            ids = list(itertools.islice(self._ids, len(samples)))
            outputs = await offloaded(SAMPLE_COST * len(ids), self._new_outputs, samples, ids)
            # An aborted request goes with its abort, so it ends as any other does, with no token.
            aborted = {item.request.id for item in outputs if arrival.is_aborted(item.sample.rid)}
            requests = [self._as_sent(item, item.request.id in aborted) for item in outputs]
            for message in as_messages(requests):
                ended = [request.id for request in message if request.id in aborted]
                self._send(*message, *([Abort(ended)] if ended else []))
            submission = Submission(outputs, self._abandon, self._recorded)
            for output in outputs:
                self._open[output.request.id] = _Open(output, submission)
                if output.generation.grammar:
                    self._grammars.hold(output.generation.grammar)
            if self.recorder:
                self.recorder.opened(outputs)
        return submission

    async def _recorded(self, output: RequestOutput) -> None:
        if self.recorder:
            await self.recorder.written(output)

    def _abandon(self, outputs: list[RequestOutput]) -> None:
        if left := [output.request.id for output in outputs if output.request.id in self._open]:
            for request_id in left:
                self._end(request_id)
            self._send(Abort(left))

    def abort(self, rid_prefix: str = "") -> None:
        self._arrivals.abort(rid_prefix)
        outputs = (opened.output for opened in self._open.values())
        self._send(
            Abort([item.request.id for item in outputs if item.sample.rid.startswith(rid_prefix)])
        )

    async def call(self, asked: AnyQuery | AnyControl) -> Reply:
        """Send a query or a control to the engine. Its refusal is a RequestError."""
        call_id = next(self._ids)
        if isinstance(asked, Control):
            async with self._arrivals.control(asked.abort_all_requests):
                self._send(Call(call_id, asked))
        else:
            self._send(Call(call_id, asked))
        waiter = asyncio.get_running_loop().create_future()
        self._calls[call_id] = waiter
        try:
            reply = await waiter
        except asyncio.CancelledError:  # its caller left, so it is withdrawn if it still waits
            with suppress(EngineError):
                self._send(Abort([call_id]))
            raise
        if reply.refusal is not None:
            raise RequestError(reply.refusal)
        if self.recorder and isinstance(asked, UpdateFromDisk | UpdateFromGroup):
            await self.weights.digest()  # before the caller removes the files, or updates again
        return reply

    async def load(self, audit: bool = False) -> dict[str, Any]:
        return (await self.call(GetLoad(audit))).load or {}

    async def trace(self, body: TraceRequest) -> Trace:
        reply = await self.call(TracePrompt(**body.model_dump()))
        trace = cast(Trace, reply.trace)
        trace.fingerprint = self.ready.fingerprint
        return trace

    async def weight_digests(self, body: DigestsRequest) -> dict[str, str]:
        return (await self.call(HashWeights(body.names))).digests or {}

    async def _hash_weights(self, updates: int) -> dict[str, str] | None:
        """Return every tensor's digest, or None if those weights are replaced or out of reach."""
        with suppress(RequestError, EngineError):
            while self.weights.updates == updates:
                reply = await self.call(HashWeights())
                if reply.digests is not None and reply.weights and reply.weights.updates == updates:
                    return reply.digests
        return None

    async def pause(self, mode: PauseMode | None) -> None:
        await self.call(PauseGeneration.in_mode(mode or self.args.default_pause_mode))
