"""The answers to one body, on their way from the engine to their reader."""

import asyncio
import types
from collections import OrderedDict
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Generator
from contextlib import closing, suppress
from typing import Any, Self, TypeVar

from ..generation.offload import LOOP_COST, SAMPLE_COST, offloaded
from ..generation.renderer import Renderer
from ..generation.request_output import RequestOutput, Update

T = TypeVar("T")


@types.coroutine
def _rest_of(started: Coroutine[Any, Any, None], awaited: Any) -> Generator[Any, None, None]:
    """Finish a coroutine that was started outside any task, and that now waits for `awaited`."""
    with closing(started), suppress(StopIteration):
        while True:
            yield awaited
            awaited = started.send(None)


class Submission:
    """Collects the outputs of requests that have been sent. Closing it aborts unfinished ones.

    While a stream's reader waits, each delta is rendered as it arrives, and the reader takes
    several steps' events at once. While the reader is busy, the deltas of an answer merge.
    Waking a reader costs as much as an event, so one that only writes can have `wake` write for it.
    """

    def __init__(
        self,
        outputs: list[RequestOutput],
        abandon: Callable[[list[RequestOutput]], None],
        recorded: Callable[[RequestOutput], Awaitable[None]],
    ) -> None:
        self._outputs = outputs
        self._abandon = abandon
        self._recorded = recorded
        self._unfinished = len(outputs)
        self._error: Exception | None = None
        self._news = asyncio.Event()
        # The rest is for a stream.
        self._cost: Callable[[Update], int]
        self._render: Callable[[Update], Any]
        self._write: Callable[[list[Any]], Coroutine[Any, Any, None]] | None = None
        self._unfinished_write: Awaitable[None] | None = None
        self._is_reader_waiting = False
        self._next: dict[int, Update] = {}  # by answer, once it has had an event
        self._rendered: list[Any] = []
        self._rendered_cost = 0
        self._changed: OrderedDict[int, RequestOutput] = OrderedDict()  # and not rendered

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._abandon(self._outputs)

    def put(self, output: RequestOutput, coalesces: bool) -> None:
        """Note that an output has grown. `wake` must follow, but may wait for more."""
        if output.finish_reason:
            self._unfinished -= 1
        elif self._is_reader_waiting and not coalesces and output.index not in self._changed:
            update = self._next.get(output.index) or Update(output)
            self._rendered_cost += self._cost(update) or 1
            if self._rendered_cost <= LOOP_COST:
                try:
                    self._rendered.append(self._render(update))
                    self._next[output.index] = update.following()
                except Exception as error:  # the reader raises it, so no other request suffers
                    self.fail(error)
                return
        self._changed[output.index] = output

    def wake(self) -> None:
        if self._write and self._is_reader_waiting and self._rendered and not self._changed:
            writing = self._write(self._take_rendered())
            try:
                self._unfinished_write = _rest_of(writing, writing.send(None))
            except StopIteration:
                return
            except Exception as error:  # the reader raises it
                self._error = error
            self._is_reader_waiting = False
        self._news.set()

    def _take_rendered(self) -> list[Any]:
        rendered = self._rendered
        self._rendered = []
        self._rendered_cost = 0
        return rendered

    def fail(self, error: Exception) -> None:
        self._error = self._error or error
        self._is_reader_waiting = False
        self.wake()

    async def _wait(self) -> None:
        if self._error:
            raise self._error
        self._news.clear()
        await self._news.wait()

    async def finished(self) -> list[RequestOutput]:
        """Wait for all answers, and return them in the order of their samples."""
        while self._unfinished:
            await self._wait()
        for output in self._outputs:
            await self._recorded(output)
        return self._outputs

    async def whole(self, renderer: Renderer, encode: Callable[[object], T]) -> T:
        """Wait for all answers, and return the renderer's reply, encoded."""
        updates = list(map(Update, await self.finished()))
        cost = sum(SAMPLE_COST + renderer.cost(update) for update in updates)
        return await offloaded(cost, lambda: encode(renderer.whole(updates)))

    async def stream(
        self,
        renderer: Renderer,
        encode: Callable[[list[Any]], T],
        write: Callable[[list[T]], Coroutine[Any, Any, None]] | None = None,
    ) -> AsyncGenerator[list[T], None]:
        """Yield the encoded events of the updates so far, until all answers have ended.

        While the caller waits for the next, events may be passed to `write` instead.
        """
        self._write = write
        self._cost = renderer.cost
        self._render = lambda update: encode(renderer.events(update))
        while self._unfinished or self._rendered or self._changed:
            if rendered := self._take_rendered():
                yield rendered
            elif self._changed:
                yield [await self._render_changed()]
                await asyncio.sleep(0)  # a write lets others run only when the socket is full
            else:
                self._is_reader_waiting = self._error is None
                try:
                    await self._wait()
                finally:
                    self._is_reader_waiting = False
                if unfinished := self._unfinished_write:  # the connection is full
                    self._unfinished_write = None
                    await unfinished

    async def _render_changed(self) -> Any:
        _, output = self._changed.popitem(last=False)
        update = self._next.get(output.index) or Update(output)
        cost = self._cost(update)
        if output.finish_reason:
            await self._recorded(output)
        else:
            self._next[output.index] = update.following()
        if cost > LOOP_COST:
            update = update._replace(output=output.snapshot())
        return await offloaded(cost, self._render, update)
