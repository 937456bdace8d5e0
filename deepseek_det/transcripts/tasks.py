"""What `run` and `verify` ask of a model, which may be in this process or behind /transcript."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeVar

from ..errors import RequestError
from .format import Header, Json, Line, StoredAnswer, StoredObject
from .jsonl import Record

Result = TypeVar("Result", bound=StoredObject)

Route = Literal["/generate", "/v1/chat/completions", "/v1/completions", "/v1/responses"]
GENERATE: Route = "/generate"
CHAT: Route = "/v1/chat/completions"
COMPLETIONS: Route = "/v1/completions"
RESPONSES: Route = "/v1/responses"


class Task(StoredObject):
    """One question. Each action has a result of its own, below."""

    action: Literal["describe", "prepare", "answer", "judge"]
    weight_updates: int | None = None  # from `describe`; the task fails if there are more by now
    from_memory: bool = False  # whether `describe` hashes the weights in memory, and not the files
    route: Route = GENERATE  # that `prepare` reads its body for
    body: Json = {}  # a route's body for `prepare`, or a line's request for `answer`
    line: Line | None = None  # for `judge`
    is_recording: bool = False  # whether that line is from a server's recording


class Described(StoredObject):
    header: Header
    window: int  # how many samples to ask for at a time
    llguidance: str


class Prepared(StoredObject):
    line: Line  # without answers
    samples: int
    repeat_key: str  # empty if a repeat of the request gets the same answer


class Answered(StoredObject):
    answers: list[StoredAnswer]


class Judged(StoredObject):
    line_fault: str | None = None
    faults: list[str | None] = []  # one for each answer, if the line has no fault of its own


class Question(NamedTuple):
    record: Record  # the row that a refusal names
    task: Task
    samples: int = 1


@dataclass(frozen=True)
class Answerer:
    """A model that answers tasks."""

    ask: Callable[[Task], Awaitable[StoredObject | Json]]
    described: Described

    async def _ask(self, question: Question, kind: type[Result]) -> Result:
        task = question.task.replace(weight_updates=self.described.header.weight_updates)
        try:
            return kind.model_validate(await self.ask(task))
        except RequestError as error:
            raise question.record.error(str(error)) from None

    async def in_order(
        self, questions: Iterable[Question], kind: type[Result]
    ) -> AsyncGenerator[Result, None]:
        """Yield each question's result in turn, while many are in the engine at once."""
        pending: deque[tuple[asyncio.Task[Result], int]] = deque()
        room = self.described.window
        try:
            for question in questions:
                while pending and question.samples > room:
                    asking, samples = pending.popleft()
                    room += samples
                    yield await asking
                room -= question.samples
                pending.append((asyncio.create_task(self._ask(question, kind)), question.samples))
            while pending:
                asking, _ = pending.popleft()
                yield await asking
        finally:
            for asking, _ in pending:
                asking.cancel()
            await asyncio.gather(*(asking for asking, _ in pending), return_exceptions=True)
