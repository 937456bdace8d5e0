"""Cuts the traffic with the engine into portions, so that no caller holds up the others."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Iterator
from itertools import chain, groupby
from operator import attrgetter
from typing import NamedTuple

from ..engine.messages import Event
from ..generation.limits import CHARACTERS_PER_ID
from ..scheduler.request import OutputDelta, Request

TURN_SECONDS = 0.02
# While the loop is no further behind the core, each delta gets its own event. These bound the
# memory of the backlog, and the wait of every reply that is in it.
EVENTS_BEHIND = 2**17
SECONDS_BEHIND = 5.0
STEPS_IN_A_WRITE = 16  # if that many have queued; a write costs more than making its event
MESSAGE_IDS = 2**18  # the core takes no step while it decodes one message


def as_messages(requests: list[Request]) -> Iterator[list[Request]]:
    message: list[Request] = []
    ids = 0
    for request in requests:
        params = request.params
        message.append(request)
        ids += len(request.prompt) + len(params.stop_token_ids) + len(params.chosen_token_ids)
        ids += 4 * (len(params.logit_bias) + len(vars(params)))  # these are slower to encode
        ids += len(params.grammar) // CHARACTERS_PER_ID
        if ids > MESSAGE_IDS:
            yield message
            message = []
            ids = 0
    if message:
        yield message


class _Step(NamedTuple):
    events: list[Event]
    arrived: float


def _request_by_request(steps: list[_Step]) -> Iterator[Event]:
    """Put each request's deltas in a row, which keeps its state in the processor's cache.

    No delta passes an event of another kind, or one of its own request.
    """
    for kind, events in groupby(chain.from_iterable(step.events for step in steps), type):
        alike = list(events)
        if kind is OutputDelta:
            alike.sort(key=attrgetter("id"))
        yield from alike


class EventQueue:
    """Hands on the engine's events in short turns of the event loop.

    `handle` gets each event, and whether the loop is so far behind that streams should merge it
    with the next. `release` wakes the readers, after each step or after several that had queued.
    """

    def __init__(self, handle: Callable[[Event, bool], None], release: Callable[[], None]) -> None:
        self._handle = handle
        self._release = release
        self._steps: deque[_Step] = deque()
        self._size = 0
        self._run: Iterator[Event] | None = None  # of the oldest steps, which are released together
        self._merges = False
        self._has_turn = False

    def put(self, events: list[Event]) -> None:
        self._steps.append(_Step(events, time.perf_counter()))
        self._size += len(events)
        if not self._has_turn:
            self._turn()

    def _start_run(self, now: float) -> Iterator[Event]:
        waited = now - self._steps[0].arrived
        self._merges = self._size > EVENTS_BEHIND or waited > SECONDS_BEHIND
        count = len(self._steps) if self._merges else min(len(self._steps), STEPS_IN_A_WRITE)
        steps = [self._steps.popleft() for _ in range(count)]
        self._size -= sum(len(step.events) for step in steps)
        return _request_by_request(steps) if count > 1 else iter(steps[0].events)

    def _turn(self) -> None:
        self._has_turn = bool(self._steps or self._run)
        if not self._has_turn:
            return
        now = time.perf_counter()
        self._run = self._run or self._start_run(now)
        try:
            self._advance(self._run, now + TURN_SECONDS)
        finally:
            asyncio.get_running_loop().call_soon(self._turn)

    def _advance(self, run: Iterator[Event], deadline: float) -> None:
        for event in run:
            self._handle(event, self._merges)
            if time.perf_counter() > deadline:
                return
        self._run = None
        self._release()
