"""--transcript-dir: an answer is in a file before its client is told that it has ended."""

import asyncio
import base64
import itertools
import logging
import os
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from ...client.client import Client
from ...client.weights_digest import ServedWeights
from ...engine.messages import KeptLogprobs
from ...errors import StartupError
from ...generation.offload import is_small
from ...generation.origin import Origin
from ...generation.request_output import RequestOutput
from ...scheduler.request import OutputDelta
from ..replies import NotRecorded
from .header import Header, Headers
from .lines import answer_json, encode, encoder, grammar_json, request_json

logger = logging.getLogger(__name__)

LINES_PER_WRITE = 32
LIGHT_VALUES = 2**16  # that are encoded in one call, which holds the GIL
LOGPROB_BYTES = 4


def make_folder(name: str) -> Path:
    folder = Path(name).expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise StartupError(f"--transcript-dir {name}: {error.strerror}") from None
    return folder


@dataclass
class _Entry:
    output: RequestOutput
    origin: Origin
    logprobs: str | None = None
    weights: ServedWeights | None = None  # when it ended
    spans_update: bool = False
    settled: asyncio.Event = field(default_factory=asyncio.Event)


def _line(entry: _Entry, index: int, has_text: bool) -> bytes:
    output = entry.output
    request = output.request
    # The core may have run on behind a stop string.
    packed = base64.b64decode(entry.logprobs or "")[: LOGPROB_BYTES * len(output.token_ids)]
    logprobs = {"packed_logprobs": base64.b64encode(packed).decode()}
    body = request_json(request, entry.origin)
    line = {
        "index": index,
        "request": body,
        **({} if "input_ids" in body else {"prompt_ids": request.prompt}),
        **grammar_json(request),
        "weight_version": output.last_delta.weight_version,
        **({"spans_update": True} if entry.spans_update else {}),
        "answers": [answer_json(output, logprobs, has_text)],
    }
    values = len(request.prompt) + len(output.token_ids) + output.cost()
    if values <= LIGHT_VALUES and is_small(entry.origin.chat, LIGHT_VALUES, 32):
        return encode(line)
    return "".join([*encoder.iterencode(line), "\n"]).encode()


class _File:
    """The transcript of one set of weights. It only ever grows by whole lines."""

    def __init__(self, folder: Path, header: Header) -> None:
        for number in itertools.count(1):  # replicas may share the folder
            self.path = folder / f"{number:06}.jsonl"
            with suppress(FileExistsError):
                self.path.touch(exist_ok=False)
                break
        self._size = 0
        self._lines = 0
        try:
            self._append(encode(header.as_json()))
        except OSError:
            self.path.unlink(missing_ok=True)
            raise
        logger.info("Recording answers in %s", self.path)

    def _append(self, data: bytes) -> None:
        """Opened each time, so that a file which was removed is an error and no silent loss."""
        descriptor = os.open(self.path, os.O_WRONLY)
        try:
            written = 0
            while written < len(data):
                written += os.pwrite(descriptor, data[written:], self._size + written)
            self._size += written
        except OSError:
            os.ftruncate(descriptor, self._size)
            raise
        finally:
            os.close(descriptor)

    def add(self, entries: list[_Entry], has_text: bool) -> None:
        numbered = enumerate(entries, self._lines)
        self._append(b"".join(_line(entry, index, has_text) for index, entry in numbered))
        self._lines += len(entries)


class Recorder:
    """A `Client`'s recorder. It does nothing for a token, and writes on a thread of its own."""

    def __init__(self, client: Client, headers: Headers, folder: Path) -> None:
        self._client = client
        self._headers = headers
        self._folder = folder
        self._entries: dict[int, _Entry] = {}  # by request, until they are written
        self._due: deque[_Entry] = deque()
        self._files: dict[int, _File] = {}  # by the number of updates before them
        self._thread = ThreadPoolExecutor(1)
        self._writing: asyncio.Task[None] | None = None

    async def start(self) -> None:
        try:
            await self._file(self._client.weights)
        except OSError as error:
            raise StartupError(f"--transcript-dir {self._folder}: {error.strerror}") from None

    def opened(self, output: RequestOutput) -> None:
        if isinstance(origin := output.request.output, Origin):
            self._entries[output.request.id] = _Entry(output, origin)

    def scored(self, kept: KeptLogprobs) -> None:
        if entry := self._entries.get(kept.id):
            entry.logprobs = kept.packed
            self._queue_if_whole(entry)

    def ended(self, output: RequestOutput) -> None:
        entry = self._entries.get(output.request.id)
        if entry is None:
            return
        if output.finish_reason is None:  # its caller left
            if not (entry.origin.body.stream and output.token_ids):
                del self._entries[output.request.id]
                return
            version = output.last_delta.weight_version
            output.apply(OutputDelta(output.request.id, weight_version=version, finish="abort"))
        entry.weights = self._client.weights
        self._queue_if_whole(entry)

    def weights_changed(self) -> None:
        for entry in self._entries.values():
            if entry.weights is None and entry.output.token_ids:
                entry.spans_update = True

    def failed(self, reason: str) -> None:
        for entry in list(self._entries.values()):
            if entry.logprobs is None:
                self._settle(entry, reason)

    async def written(self, output: RequestOutput) -> None:
        """Of an output that has finished."""
        entry = self._entries.get(output.request.id)
        if entry:
            await entry.settled.wait()
        if output.unrecorded:
            raise NotRecorded(f"the answer is withheld, as it is not recorded: {output.unrecorded}")

    def _settle(self, entry: _Entry, problem: str) -> None:
        entry.output.unrecorded = problem
        entry.settled.set()
        del self._entries[entry.output.request.id]

    def _queue_if_whole(self, entry: _Entry) -> None:
        """Behind a stop string, the log-probs come after the end; otherwise just before it."""
        if entry.logprobs is not None and entry.weights is not None:
            self._due.append(entry)
            if self._writing is None or self._writing.done():
                self._writing = asyncio.create_task(self._write_due())

    async def _file(self, weights: ServedWeights) -> _File:
        if weights.updates not in self._files:
            header = await self._headers.of(weights)
            made = self._thread.submit(_File, self._folder, header)
            self._files[weights.updates] = await asyncio.wrap_future(made)
        return self._files[weights.updates]

    async def _write_due(self) -> None:
        due = self._due
        while due and (weights := due[0].weights):
            entries: list[_Entry] = []
            while due and due[0].weights is weights and len(entries) < LINES_PER_WRITE:
                entries.append(due.popleft())
            problem = ""
            try:
                file = await self._file(weights)
                has_text = self._client.tokenizer is not None
                await asyncio.wrap_future(self._thread.submit(file.add, entries, has_text))
            except Exception as error:  # whatever it was, their clients must not wait for ever
                problem = f"--transcript-dir: {getattr(error, 'strerror', None) or repr(error)}"
                logger.error("%d answers are withheld: %s", len(entries), problem)
            for entry in entries:
                self._settle(entry, problem)
