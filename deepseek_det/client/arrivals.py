"""Keeps requests and controls in their order of arrival until the engine has them.

A request may take seconds to tokenize or to compile its grammar. A control that arrives meanwhile
waits for it, and an abort reaches it.
"""

import asyncio
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager


class Arrival:
    """A request that has not been sent to the engine yet."""

    def __init__(self, earlier_controls: list[asyncio.Event]) -> None:
        self.earlier_controls = earlier_controls  # each is set once that control has been sent
        self.sent = asyncio.Event()
        self._aborted_prefixes: tuple[str, ...] = ()  # its ids may not be known yet
        self._news = asyncio.Event()

    def abort(self, rid_prefix: str) -> None:
        self._aborted_prefixes += (rid_prefix,)
        self._news.set()

    def is_aborted(self, rid: str) -> bool:
        return rid.startswith(self._aborted_prefixes)

    async def wait_for(self, work: asyncio.Task[None], rids: Sequence[str]) -> None:
        """Wait for the work, but cancel it if all of these ids are aborted first."""
        work.add_done_callback(lambda _: self._news.set())
        try:
            while not (work.done() or all(map(self.is_aborted, rids))):
                self._news.clear()
                await self._news.wait()
        finally:
            work.cancel()
        if work.done():
            work.result()


class Arrivals:
    def __init__(self) -> None:
        self._requests: set[Arrival] = set()
        self._controls: set[asyncio.Event] = set()

    @contextmanager
    def request(self) -> Iterator[Arrival]:
        """Enter when a request arrives, and leave when it has been sent or refused."""
        arrival = Arrival(list(self._controls))
        self._requests.add(arrival)
        try:
            yield arrival
        finally:
            self._requests.remove(arrival)
            arrival.sent.set()

    @asynccontextmanager
    async def control(self, aborts: bool) -> AsyncIterator[None]:
        """Wait until all that arrived earlier has been sent. Send the control within the block."""
        if aborts:
            self.abort("")
        earlier = [*self._controls, *(arrival.sent for arrival in self._requests)]
        sent = asyncio.Event()
        self._controls.add(sent)
        try:
            for event in earlier:
                await event.wait()
            yield
        finally:
            self._controls.remove(sent)
            sent.set()

    def abort(self, rid_prefix: str) -> None:
        for arrival in self._requests:
            arrival.abort(rid_prefix)
