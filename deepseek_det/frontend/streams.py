"""How the outputs of one call reach their reader."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

from .request_output import IDS_PER_LOGPROB, LIGHT_COST, RequestOutput, Sent


class Shortcut(NamedTuple):
    """Writes an event as its delta arrives. Waking the reader's task would cost more than that."""

    is_clear: Callable[[], bool]  # whether the reader has taken all that was written
    write: Callable[[RequestOutput], None]  # an unfinished output's event


class Mailbox:
    """The outputs of one call that changed since it last looked.

    A slow reader only skips states.
    """

    def __init__(self, write_now: Callable[[RequestOutput], bool] | None = None) -> None:
        self.changed: OrderedDict[int, RequestOutput] = OrderedDict()
        self.arrived = asyncio.Event()
        self.is_reading = False  # the reader holds an output, whose event must not be overtaken
        self.error: Exception | None = None
        self._write_now = write_now

    def put(self, output: RequestOutput) -> None:
        if self._write_now and not (
            output.finish_reason or self.is_reading or self.error or output.index in self.changed
        ):
            try:
                if self._write_now(output):
                    return
            except Exception as error:  # the reader raises it, so that no other call suffers
                self.error = error
        self.changed[output.index] = output
        self.arrived.set()


class Progress:
    """What a stream has shown, and so what its next event will cost."""

    def __init__(self, is_cumulative: bool = False, is_parsed: bool = False) -> None:
        self._is_cumulative = is_cumulative
        self._is_parsed = is_parsed
        self._tokens: dict[int, int] = {}

    def is_light(self, output: RequestOutput) -> bool:
        sent = self._tokens.get(output.index)
        cost = output.cost(None if self._is_cumulative else sent)
        if sent is None:  # a first event may hold the prompt's ids
            cost += len(output.request.prompt) // IDS_PER_LOGPROB
        if self._is_parsed:  # a parser may take as long over a token as a log-prob takes to show
            cost += len(output.token_ids) - (sent or 0)
        return cost <= LIGHT_COST

    def advance(self, output: RequestOutput) -> None:
        self._tokens[output.index] = len(output.token_ids)

    def take(self, shortcut: Shortcut, output: RequestOutput) -> bool:
        """Whether the shortcut wrote the output's event."""
        if not (shortcut.is_clear() and self.is_light(output)):
            return False
        self.advance(output)
        shortcut.write(output)
        return True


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
