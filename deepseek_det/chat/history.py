"""Puts each tool result behind its call, since most chat formats pair the two by place alone."""

import re
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ..errors import RequestError
from ..generation.protocol import refusal
from .conversation import Message, ToolCall


class _Exchange:
    """A message, and the results of its calls."""

    def __init__(self, message: Message, field: str) -> None:
        self.message = message
        self.field = field
        self.results: dict[int, Message] = {}  # by the place of the call
        self.first_open = 0  # no call before it lacks a result

    def answer(self, place: int, result: Message) -> None:
        if earlier := self.results.get(place):  # a tool may report more than once
            result = replace(earlier, texts=[*(earlier.texts or ()), *(result.texts or ())])
        self.results[place] = replace(result, call_id=self.message.calls[place].id or None)
        while self.first_open in self.results:
            self.first_open += 1

    def messages(self) -> Iterator[Message]:
        if len(self.results) > self.first_open:
            call = self.message.calls[self.first_open]
            rule = "has a call without a result, which the result of a later call would pass for"
            raise refusal(self.field, rule, call.id or call.name)
        yield self.message
        yield from (self.results[place] for place in range(len(self.results)))


def paired(messages: Sequence[Message], field: str) -> list[Message]:
    """Return the messages with each call's result right behind it, in the order of the calls.

    A result answers the latest call with its id. Without an id, it answers the first call of the
    latest answer that has no result yet.
    """
    exchanges: list[_Exchange] = []
    calls: dict[str, tuple[_Exchange, deque[int]]] = {}
    latest: _Exchange | None = None
    for index, message in enumerate(messages):
        exchange = _Exchange(message, f"{field}[{index}]")
        if message.role == "tool" and message.call_id in calls:
            caller, places = calls[message.call_id]
            caller.answer(places.popleft() if len(places) > 1 else places[0], message)
        elif message.role == "tool" and latest and latest.first_open < len(latest.message.calls):
            if message.call_id and latest.message.calls[latest.first_open].id:
                raise refusal(exchange.field, "is the result of no earlier call", message.call_id)
            latest.answer(latest.first_open, message)
        elif message.calls and message.role != "assistant":
            raise RequestError(f"{exchange.field} has tool calls, but is not the assistant's")
        else:
            exchanges.append(exchange)
            latest = exchange if message.role == "assistant" else latest
            by_id: dict[str, deque[int]] = defaultdict(deque)
            for place, call in enumerate(message.calls):
                by_id[call.id].append(place)
            calls |= {name: (exchange, places) for name, places in by_id.items() if name}
    return [message for exchange in exchanges for message in exchange.messages()]


def with_numbered_ids(messages: list[Message]) -> list[Message]:
    """Give paired calls and results the ids that Kimi writes: `functions.NAME:NUMBER`."""
    renamed = []
    count = 0
    unanswered: deque[ToolCall] = deque()
    for message in messages:
        if message.role == "tool" and unanswered:
            renamed.append(replace(message, call_id=unanswered.popleft().id))
            continue
        unanswered.clear()
        for call in message.calls:
            prefix = f"functions.{call.name}:"
            is_own = call.id.startswith(prefix) and re.fullmatch("[0-9]+", call.id[len(prefix) :])
            unanswered.append(call if is_own else call._replace(id=f"{prefix}{count}"))
            count += 1
        renamed.append(replace(message, calls=list(unanswered)))
    return renamed
