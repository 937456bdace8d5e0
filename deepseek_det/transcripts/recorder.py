"""Records a server's answers. Each is on disk before its client is told that it has ended."""

import asyncio
import base64
import logging
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from ..client.client import Client
from ..client.weights_digest import ServedWeights
from ..engine.messages import KeptLogprobs
from ..errors import NotRecorded, StartupError
from ..generation.recorded import request_json
from ..generation.request_output import RequestOutput, Update
from ..scheduler.request import OutputDelta
from .answers import grammar_library, stored_answer
from .folder import RecordingFolder
from .format import Line, encode
from .header import Headers
from .sharing import SharedFields

logger = logging.getLogger(__name__)

LINES_PER_WRITE = 256
VALUES_AT_ONCE = 2**16  # a longer line is encoded in pieces, so that streams do not stall
LOGPROB_BYTES = 4


@dataclass
class _Pending:
    """An answer from the start of its request until its line is written."""

    output: RequestOutput
    is_streamed: bool
    shared: SharedFields | None  # None if its call has no other answer
    logprobs: str | None = None  # packed, as the engine sends them
    weights: ServedWeights | None = None  # set when the answer ends
    spans_update: bool = False
    is_queued: bool = False
    settled: asyncio.Event = field(default_factory=asyncio.Event)


class Recorder:
    """Follows a `Client`'s answers. It does no work per token, and writes on its own thread."""

    def __init__(self, client: Client, headers: Headers, folder: RecordingFolder) -> None:
        self._client = client
        self._headers = headers
        self._folder = folder
        self._pending: dict[int, _Pending] = {}  # by request id
        self._queue: deque[_Pending] = deque()
        # Streams whose lines could not be written. Their clients have had tokens, so they are kept.
        self._overdue: list[_Pending] = []
        self._problem = ""  # why the folder takes no lines
        self._thread = ThreadPoolExecutor(1)
        self._writing: asyncio.Task[None] | None = None

    async def start(self) -> None:
        try:
            await self._write(self._client.weights, [])
        except OSError as error:
            raise StartupError(f"--transcript-dir: {error}") from None

    async def close(self) -> None:
        """Write what is left, after the client has closed."""
        if self._writing:
            await self._writing
        with suppress(NotRecorded):
            await self.check()
        if self._overdue:
            logger.error("%d streams are not recorded: %s", len(self._overdue), self._problem)
        self._folder.close()

    async def check(self) -> None:
        """Raise NotRecorded if the folder has failed, and still takes no lines."""
        if self._problem:
            await asyncio.shield(self._start_writing(recover=True))
        if self._problem:
            raise NotRecorded(f"no answer can be recorded: {self._problem}")

    def opened(self, outputs: list[RequestOutput]) -> None:
        """Follow the outputs of one call."""
        shared = SharedFields() if len(outputs) > 1 else None
        for output in outputs:
            if output.sample.is_recorded:
                self._pending[output.request.id] = _Pending(
                    output, output.generation.stream, shared
                )

    def scored(self, kept: KeptLogprobs) -> None:
        """Take an answer's log-probs. They come just before its end, or after a stop string."""
        if pending := self._pending.get(kept.id):
            pending.logprobs = kept.packed
            if pending.weights:
                self._enqueue(pending)

    def ended(self, output: RequestOutput) -> None:
        """Take note that an answer has finished, or that its caller has left."""
        pending = self._pending.get(output.request.id)
        if pending is None:
            return
        if output.finish_reason is None:
            if not (pending.is_streamed and output.token_ids):  # the client has had none of it
                del self._pending[output.request.id]
                return
            pending.output = output.snapshot()
            version = output.last_delta.weight_version
            pending.output.apply(
                OutputDelta(output.request.id, weight_version=version, finish="abort")
            )
        pending.weights = self._client.weights
        if pending.logprobs is not None:
            self._enqueue(pending)

    def weights_changed(self) -> None:
        for pending in self._pending.values():
            if pending.weights is None and pending.output.token_ids:
                pending.spans_update = True

    def engine_stopped(self) -> None:
        """Record the open answers as far as they went. Their log-probs were in the engine."""
        for pending in list(self._pending.values()):
            if pending.weights is None:
                self.ended(pending.output)
            if pending.weights and not pending.is_queued:
                self._enqueue(pending)

    async def written(self, output: RequestOutput) -> None:
        """Wait for a finished answer's line, and raise NotRecorded if it could not be written."""
        if pending := self._pending.get(output.request.id):
            await pending.settled.wait()
        if output.unrecorded:
            raise NotRecorded(f"the answer is withheld, as it is not recorded: {output.unrecorded}")

    def _enqueue(self, pending: _Pending) -> None:
        pending.is_queued = True
        self._queue.append(pending)
        self._start_writing()

    def _start_writing(self, recover: bool = False) -> asyncio.Task[None]:
        if self._writing is None or self._writing.done():
            self._writing = asyncio.create_task(self._write_queue(recover))
        return self._writing

    async def _recover(self) -> None:
        header = await self._headers.of(self._client.weights)
        with suppress(OSError):
            await asyncio.wrap_future(self._thread.submit(self._folder.probe, header))
            self._problem = ""
            self._queue.extendleft(reversed(self._overdue))
            self._overdue.clear()

    async def _write_queue(self, recover: bool) -> None:
        if recover:
            await self._recover()
        queue = self._queue
        while queue and (weights := queue[0].weights):
            batch: list[_Pending] = []
            while queue and queue[0].weights is weights and len(batch) < LINES_PER_WRITE:
                batch.append(queue.popleft())
            problem = ""
            try:
                await self._write(weights, batch)
            except OSError as error:
                problem = self._problem = f"--transcript-dir: {error.strerror or error}"
                self._overdue += [pending for pending in batch if pending.is_streamed]
                logger.error("%d answers are withheld: %s", len(batch), problem)
            except Exception as error:  # whatever it was, the clients must not wait for ever
                problem = repr(error)
                logger.exception("%d answers are withheld", len(batch))
            for pending in batch:
                pending.output.unrecorded = problem
                pending.settled.set()
                self._pending.pop(pending.output.request.id, None)

    async def _write(self, weights: ServedWeights, batch: list[_Pending]) -> None:
        header = await self._headers.of(weights)
        lines = [partial(self._line, pending) for pending in batch]
        await asyncio.wrap_future(self._thread.submit(self._folder.append, header, lines))

    def _line(self, pending: _Pending, index: int) -> bytes:
        output = pending.output
        request = output.request
        answer = stored_answer(output, has_text=self._client.tokenizer is not None)
        if pending.logprobs is not None:
            # The engine may have run on behind a stop string.
            packed = base64.b64decode(pending.logprobs)[: LOGPROB_BYTES * len(output.token_ids)]
            answer = answer.replace(
                logprobs=None, packed_logprobs=base64.b64encode(packed).decode()
            )
        elif not request.params.return_logprob:
            answer = answer.replace(logprobs=None)
        body = request_json(output.sample)
        line = Line(
            index=index,
            request=body,
            llguidance=grammar_library(request),
            weight_version=output.last_delta.weight_version,
            spans_update=pending.spans_update or None,
            answers=[answer],
        )
        if "input_ids" not in body:
            line = line.replace(prompt_ids=request.prompt)
        if pending.shared:
            line = pending.shared.shorten(line, self._folder.epoch)
        values = len(request.prompt) + len(output.token_ids) + Update(output).cost
        return encode(line, in_pieces=values > VALUES_AT_ONCE)
