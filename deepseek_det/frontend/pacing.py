"""Traffic with the core, in portions small enough that no other caller notices one."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ..engine.messages import Event
from ..scheduler.request import Request
from .batching import CHARACTERS_PER_ID

TURN_SECONDS = 0.02
# While the loop is no further behind the core, each delta gets its own event. These bound the
# memory of the backlog, and the wait of every reply that is in it.
EVENTS_BEHIND = 2**17
SECONDS_BEHIND = 5.0
MESSAGE_IDS = 2**18  # the link holds the GIL while it encodes one message


def as_messages(requests: list[Request]) -> Iterator[list[Request]]:
    message: list[Request] = []
    ids = 0
    for request in requests:
        params = request.params
        message.append(request)
        ids += len(request.prompt) + len(params.stop_token_ids) + len(params.chosen_token_ids)
        ids += 4 * (len(params.logit_bias) + len(vars(params)))  # which are slower to write
        ids += len(params.grammar) // CHARACTERS_PER_ID
        if ids > MESSAGE_IDS:
            yield message
            message = []
            ids = 0
    if message:
        yield message


class _Step(NamedTuple):
    events: Iterator[Event]
    size: int
    arrived: float


class EventQueue:
    """Handles one step's events in a turn of the loop, so streams write them before the next's.

    Once it is too far behind, all that waits goes to `handle_late`, and `caught_up` follows.
    """

    def __init__(
        self,
        handle: Callable[[Event], None],
        handle_late: Callable[[Event], None],
        caught_up: Callable[[], None],
    ) -> None:
        self._handle = handle
        self._handle_late = handle_late
        self._caught_up = caught_up
        self._steps: deque[_Step] = deque()
        self._size = 0
        self._late_steps = 0
        self._has_turn = False

    def put(self, events: list[Event]) -> None:
        self._steps.append(_Step(iter(events), len(events), time.perf_counter()))
        self._size += len(events)
        if not self._has_turn:
            self._turn()

    def _turn(self) -> None:
        self._has_turn = bool(self._steps)
        if not self._steps:
            return
        now = time.perf_counter()
        is_behind = self._size > EVENTS_BEHIND or now - self._steps[0].arrived > SECONDS_BEHIND
        if is_behind and not self._late_steps:
            self._late_steps = len(self._steps)
        try:
            if self._late_steps:
                self._catch_up(now + TURN_SECONDS)
            else:
                self._finish_oldest(self._handle, now + TURN_SECONDS)
        finally:
            asyncio.get_running_loop().call_soon(self._turn)

    def _catch_up(self, deadline: float) -> None:
        while self._late_steps:
            if not self._finish_oldest(self._handle_late, deadline):
                return
            self._late_steps -= 1
        self._caught_up()

    def _finish_oldest(self, handle: Callable[[Event], None], deadline: float) -> bool:
        for event in self._steps[0].events:
            handle(event)
            if time.perf_counter() > deadline:
                return False
        self._size -= self._steps.popleft().size
        return True
