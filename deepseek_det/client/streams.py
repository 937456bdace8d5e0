"""How the outputs of one call reach their reader."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

from ..generation.request_output import IDS_PER_LOGPROB, LIGHT_COST, RequestOutput, Sent
from .pacing import Pace

HELD_CHARACTERS = 2**14


class Shortcut(NamedTuple):
    """Writes an event as its delta arrives. Waking the reader's task would cost more than that."""

    frames: Callable[[RequestOutput], str]  # of an unfinished output's event
    is_clear: Callable[[], bool]  # whether the reader has taken all that was written
    write: Callable[[str], None]


class Progress:
    """What a stream has shown, and so what its next event will cost."""

    def __init__(self, is_cumulative: bool = False, is_parsed: bool = False) -> None:
        self._is_cumulative = is_cumulative
        self._is_parsed = is_parsed
        self._tokens: dict[int, int] = {}

    def take(self, output: RequestOutput) -> None:
        self._tokens[output.index] = len(output.token_ids)

    def take_if_light(self, output: RequestOutput) -> bool:
        """Whether the event loop may make the event itself."""
        tokens = len(output.token_ids)
        sent = self._tokens.get(output.index)
        cost = output.cost(None if self._is_cumulative else sent)
        if sent is None:  # a first event may hold the prompt's ids
            cost += len(output.request.prompt) // IDS_PER_LOGPROB
        if self._is_parsed:  # a parser may take as long over a token as a log-prob takes to show
            cost += tokens - (sent or 0)
        if cost > LIGHT_COST:
            return False
        self._tokens[output.index] = tokens
        return True


class Mailbox:
    """The outputs of one call that changed since it last looked.

    A slow reader only skips states.
    """

    def __init__(self, progress: Progress | None = None, shortcut: Shortcut | None = None) -> None:
        self.changed: OrderedDict[int, RequestOutput] = OrderedDict()
        self.arrived = asyncio.Event()
        self.is_reading = False  # the reader holds an output, whose event must not be overtaken
        self.error: Exception | None = None
        self._progress = progress or Progress()
        self._shortcut = shortcut
        self._held: list[str] = []
        self._held_size = 0

    def put(self, output: RequestOutput, pace: Pace) -> None:
        shortcut = self._shortcut
        if pace == "merge":
            self.changed[output.index] = output
        elif (
            shortcut is None
            or output.finish_reason
            or self.is_reading
            or output.index in self.changed
            or not (self._held or shortcut.is_clear())
            or not self._progress.take_if_light(output)
        ):
            self.changed[output.index] = output
            self.arrived.set()
        else:
            try:
                frames = shortcut.frames(output)
            except Exception as error:  # the reader raises it, so that no other call suffers
                self.error = error
                self.changed[output.index] = output
                self.arrived.set()
                return
            self._held.append(frames)
            self._held_size += len(frames)
            if pace == "write" or self._held_size > HELD_CHARACTERS:
                self.flush()

    def flush(self) -> None:
        if self._held and self._shortcut:
            self._shortcut.write("".join(self._held))
            self._held.clear()
            self._held_size = 0

    def release(self) -> None:
        """After deltas that were held or merged."""
        self.flush()
        if self.changed:
            self.arrived.set()


class GenerateEvents:
    """The events of a /generate stream."""

    def __init__(self, is_incremental: bool, is_list: bool) -> None:
        self.is_incremental = is_incremental
        self._is_list = is_list
        self._sent: dict[int, Sent] = {}

    def event(self, output: RequestOutput) -> dict[str, Any]:
        event = output.as_dict(self._sent.get(output.index))
        if self.is_incremental:
            self._sent[output.index] = Sent(len(output.token_ids), len(output.text))
        return event | {"index": output.index} if self._is_list else event
