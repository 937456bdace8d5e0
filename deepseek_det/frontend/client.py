"""The core as asyncio sees it. The HTTP server and the offline Engine are both thin layers over this."""

import asyncio
import itertools
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing, suppress
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from ..engine.messages import Abort, Call, Event, Failed, Ready, Reply, Update
from ..errors import EngineError, RequestError, StartupError
from ..files import model_folder
from ..server_args import ServerArgs
from ..version import __version__
from .answer import Answer
from .links import Deliver, Link
from .parsing import Parser, Question, is_batch
from .tokenizer import Tokenizer

INLINE_TEXT = 4096  # characters; a longer text, or a batch, is parsed on another thread


class QueueFull(RequestError):
    """The same request may succeed later."""


class Observer(Protocol):
    def updating(self, answer: Answer, update: Update) -> None:
        """Called before the answer takes the update."""

    def ended(self, answer: Answer) -> None:
        """It finished, or its caller left."""


@dataclass
class _Mailbox:
    """The answers of one request that changed since it last looked. A slow reader only skips states."""

    changed: dict[int, Answer] = field(default_factory=dict)
    arrived: asyncio.Event = field(default_factory=asyncio.Event)


class Client:
    """Make it, `await start()`, and use it from that one event loop."""

    ready: Ready
    parser: Parser

    def __init__(self, args: ServerArgs, make_link: Callable[[ServerArgs, Deliver], Link]) -> None:
        self.args, self._make_link = replace(args, api_key=None), make_link  # the core reports all that it is given
        self.model_name = args.served_model_name or args.model_path
        self.observer: Observer | None = None
        self.tokenizer: Tokenizer | None = None
        self.failure: str | None = None
        self.stopped = asyncio.Event()  # set once `failure` is
        self._link: Link | None = None
        self._ids = itertools.count(1)
        self._open: dict[int, tuple[Answer, _Mailbox]] = {}
        self._calls: dict[int, asyncio.Future[Any]] = {}

    async def start(self) -> None:
        loop, args = asyncio.get_running_loop(), self.args

        def deliver(events: list[Event]) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(self._dispatch, events)

        self._calls[0] = started = loop.create_future()
        self._link = self._make_link(args, deliver)
        try:
            self.ready = await started
            if not args.skip_tokenizer_init:
                path, revision = (
                    (args.tokenizer_path, None) if args.tokenizer_path else (args.model_path, args.revision)
                )
                self.tokenizer = Tokenizer(model_folder(path, revision))
        except BaseException as error:
            self.close()
            if isinstance(error, EngineError):
                raise StartupError(str(error)) from None
            raise
        self.parser = Parser(self.ready, self.tokenizer)

    def close(self) -> None:
        self._fail("the engine was shut down")
        link, self._link = self._link, None
        if link:
            link.close()

    def _send(self, *commands: Any) -> None:
        if self.failure or not self._link:
            raise EngineError(self.failure or "the engine has not started")
        self._link.send(list(commands))

    def _dispatch(self, events: list[Event]) -> None:
        for event in events:
            if isinstance(event, Update):
                self._apply(event)
            elif isinstance(event, Failed):
                self._fail(event.reason)
            elif (call := self._calls.pop(event.id if isinstance(event, Reply) else 0, None)) and not call.done():
                if isinstance(event, Reply) and event.refusal is not None:
                    call.set_exception(RequestError(event.refusal))
                else:
                    call.set_result(event.result if isinstance(event, Reply) else event)

    def _apply(self, update: Update) -> None:
        if update.id not in self._open:  # it met a stop string, or its caller left
            return
        answer, mailbox = self._open[update.id]
        if self.observer:
            self.observer.updating(answer, update)
        answer.apply(update)
        if answer.finish_reason:
            self._end(update.id)
            if not update.finish:
                self._send(Abort([update.id]))
        mailbox.changed[answer.index] = answer
        mailbox.arrived.set()

    def _end(self, job_id: int) -> None:
        answer, _ = self._open.pop(job_id)
        if self.observer:
            self.observer.ended(answer)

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

    async def parse(self, body: Any, names: Mapping[str, str] | None = None) -> tuple[list[Question], bool]:
        text, ids = (body.get("text"), body.get("input_ids")) if isinstance(body, dict) else (None, None)
        if is_batch("text", text) or is_batch("input_ids", ids) or (isinstance(text, str) and len(text) > INLINE_TEXT):
            return await asyncio.to_thread(self.parser.parse, body, names)
        return self.parser.parse(body, names)

    @property
    def unfinished(self) -> int:
        """The answers that are running or waiting."""
        return len(self._open)

    def check_room(self, count: int) -> None:
        room = self.ready.args["max_running_requests"] + self.args.max_queued_requests - self.unfinished
        if count > room:
            raise QueueFull(f"the queue has room for {room} more requests, not {count}; see --max-queued-requests")

    async def answers(self, questions: list[Question]) -> AsyncGenerator[Answer, None]:
        """Yield an answer whenever it has grown. Closing the generator aborts those that are unfinished."""
        self.check_room(len(questions))
        mailbox = _Mailbox()
        questions = [replace(question, job=replace(question.job, id=next(self._ids))) for question in questions]
        self._send(*(question.job for question in questions))
        for index, question in enumerate(questions):
            self._open[question.job.id] = Answer(question, index, self.ready, self.tokenizer), mailbox
        unfinished = len(questions)
        try:
            while unfinished:
                if mailbox.changed:
                    answer = mailbox.changed.pop(next(iter(mailbox.changed)))
                    unfinished -= answer.finish_reason is not None
                    yield answer
                elif self.failure:
                    raise EngineError(self.failure)
                else:
                    mailbox.arrived.clear()
                    await mailbox.arrived.wait()
        finally:
            if left := [question.job.id for question in questions if question.job.id in self._open]:
                for job_id in left:
                    self._end(job_id)
                self._send(Abort(left))

    async def events(self, questions: list[Question], is_list: bool) -> AsyncGenerator[dict[str, Any], None]:
        """A /generate stream."""
        async with aclosing(self.answers(questions)) as answers:
            async for answer in answers:
                yield answer.as_dict() | ({"index": answer.index} if is_list else {})

    async def complete(self, questions: list[Question]) -> list[Answer]:
        """The finished answers, in the questions' order."""
        async with aclosing(self.answers(questions)) as answers:
            return sorted([answer async for answer in answers if answer.finish_reason], key=lambda answer: answer.index)

    def abort(self, rid_prefix: str = "") -> None:
        self._send(
            Abort([key for key, (answer, _) in self._open.items() if answer.question.rid.startswith(rid_prefix)])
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
            **self.ready.args,
            **self._identity(load),
            "max_total_num_tokens": self.ready.max_total_tokens,
            "max_req_input_len": self.parser.longest,
            "version": __version__,
            "fingerprint_parts": self.ready.fingerprint_parts,
            "internal_states": [load],
        }
