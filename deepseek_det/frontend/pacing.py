"""Traffic with the core, in portions small enough that no other caller notices one."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable, Iterator

from ..engine.messages import Event
from ..scheduler.request import Request
from .batching import CHARACTERS_PER_ID

TURN_SECONDS = 0.02
# Steps that may wait while streams write the last. Beyond it, streams get several in one event.
STEPS_BEHIND = 8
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


class EventQueue:
    """Handles one step's events in a turn of the loop, so streams write them before the next's."""

    def __init__(self, handle: Callable[[Event], None]) -> None:
        self._handle = handle
        self._steps: deque[Iterator[Event]] = deque()
        self._has_turn = False

    def put(self, events: list[Event]) -> None:
        self._steps.append(iter(events))
        if not self._has_turn:
            self._turn()

    def _turn(self) -> None:
        self._has_turn = bool(self._steps)
        if not self._steps:
            return
        try:
            if len(self._steps) > STEPS_BEHIND:
                while len(self._steps) > 1:
                    self._handle_oldest(math.inf)
            self._handle_oldest(time.perf_counter() + TURN_SECONDS)
        finally:
            asyncio.get_running_loop().call_soon(self._turn)

    def _handle_oldest(self, deadline: float) -> None:
        for event in self._steps[0]:
            self._handle(event)
            if time.perf_counter() > deadline:
                return
        self._steps.popleft()
