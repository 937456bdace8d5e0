"""The core as asyncio sees it. The HTTP server and the offline Engine are both thin layers over this."""

import asyncio
import itertools
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from dataclasses import dataclass, field, replace
from typing import Any

from ..engine.messages import Abort, Call, Event, Failed, Ready, Reply, Update
from ..errors import EngineError, RequestError, StartupError
from ..files import model_folder
from ..server_args import ServerArgs
from ..version import __version__
from .answer import Answer
from .links import Deliver, Link
from .parsing import Parser, Question
from .tokenizer import Tokenizer

INLINE_TEXT = 4096  # characters; a longer text, or a batch, is parsed on another thread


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
        self.args, self._make_link = args, make_link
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
        answer.apply(update)
        if answer.finish_reason:
            del self._open[update.id]
            if not update.finish:
                self._send(Abort([update.id]))
        mailbox.changed[answer.index] = answer
        mailbox.arrived.set()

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

    async def parse(self, body: Any) -> tuple[list[Question], bool]:
        text = body.get("text") if isinstance(body, dict) else None
        if text is None or (isinstance(text, str) and len(text) <= INLINE_TEXT):
            return self.parser.parse(body)
        return await asyncio.to_thread(self.parser.parse, body)

    async def answers(self, questions: list[Question]) -> AsyncGenerator[Answer, None]:
        """Yield an answer whenever it has grown. Closing the generator aborts those that are unfinished."""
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
            if left := [question.job.id for question in questions if self._open.pop(question.job.id, None)]:
                self._send(Abort(left))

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

    async def model_info(self) -> dict[str, Any]:
        return {
            "model_path": self.args.model_path,
            "tokenizer_path": self.args.tokenizer_path or self.args.model_path,
            "is_generation": True,
            "preferred_sampling_params": None,
            "weight_version": self.args.weight_version,
            "model_type": self.ready.model_type,
            "architectures": [self.ready.architecture],
            "vocab_size": self.ready.vocab_size,
            "fingerprint": self.ready.fingerprint,
        }

    async def server_info(self) -> dict[str, Any]:
        return {
            **self.ready.args,
            "max_total_num_tokens": self.ready.max_total_tokens,
            "max_req_input_len": self.parser.longest,
            "version": __version__,
            "fingerprint": self.ready.fingerprint,
            "fingerprint_parts": self.ready.fingerprint_parts,
            "internal_states": [await self.call("load")],
        }
