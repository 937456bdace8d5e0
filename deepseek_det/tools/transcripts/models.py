"""The model that `run` and `verify` ask: one in this process, or a server's."""

import asyncio
import json
import sys
import threading
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterable
from concurrent.futures import Future
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ...chat.chat import Chat, read_template_file
from ...client.client import Client
from ...client.ipc import ThreadLink
from ...config.server_args import ServerArgs
from ...errors import RequestError
from ...logs import configure_logging
from ...server.transcripts.header import Header, Headers, Json
from ...server.transcripts.service import Service
from ..jsonl import Record
from ..remote import Remote, RemoteError
from .format import parse_header

WINDOW = 4  # full batches asked for ahead, so that one long answer does not leave the engine idle
CONNECTIONS = 512  # to a server; a process may usually have 1,024 files open

Ask = Callable[[Json], Awaitable[Json]]


class Question(NamedTuple):
    record: Record  # for a refusal to name
    task: Json
    samples: int = 1


@dataclass(frozen=True, kw_only=True)
class Model:
    ask: Ask
    header: Header
    window: int  # samples that are asked for at a time
    independent_samples: bool
    llguidance: str

    async def _ask(self, question: Question) -> Json:
        try:
            return await self.ask(question.task | {"weight_updates": self.header.weight_updates})
        except RequestError as error:
            raise question.record.error(str(error)) from None

    async def in_order(self, questions: Iterable[Question]) -> AsyncGenerator[Json, None]:
        """The result of each. Many are in the engine at once."""
        pending: deque[tuple[asyncio.Task[Json], int]] = deque()
        room = self.window
        try:
            for question in questions:
                while pending and question.samples > room:
                    task, samples = pending.popleft()
                    room += samples
                    yield await task
                room -= question.samples
                pending.append((asyncio.create_task(self._ask(question)), question.samples))
            while pending:
                task, _ = pending.popleft()
                yield await task
        finally:
            for task, _ in pending:
                task.cancel()
            await asyncio.gather(*(task for task, _ in pending), return_exceptions=True)


async def _described(ask: Ask, name: str, most: int | None = None) -> Model:
    slow = asyncio.get_running_loop().call_later(
        1, partial(print, "Hashing the weights", file=sys.stderr)
    )
    try:
        found = await ask({"action": "describe"})
    finally:
        slow.cancel()
    window = min(WINDOW * found["batch"], found["room"])
    return Model(
        ask=ask,
        header=parse_header(Record(Path(name), 1, found["header"])),
        window=min(window, most or window),
        independent_samples=found["independent_samples"],
        llguidance=found["llguidance"],
    )


class Started(NamedTuple):
    client: Client
    model: Model


@asynccontextmanager
async def started(args: ServerArgs) -> AsyncIterator[Started]:
    configure_logging(args.log_level)
    template = read_template_file(args.chat_template) if args.chat_template else None
    client = Client(args, ThreadLink)
    await client.start()
    try:
        chat = Chat(client.tokenizer, client.ready.args, template)
        service = Service(client, chat, Headers(client, chat))
        yield Started(client, await _described(service.ask, args.model_path))
    finally:
        client.close()


def _post(remote: Remote, task: Json) -> Json:
    try:
        return dict(remote.post("/transcript", task))
    except RemoteError as error:
        if error.status == 404:
            raise RemoteError(
                f"{remote.url} cannot make or check transcripts; "
                "give the address of a deepseek-det server of this release, not of a router"
            ) from None
        if error.status == 400 and error.body.startswith(b'{"error":{"message":'):
            raise RequestError(json.loads(error.body)["error"]["message"]) from None
        raise


async def _ask_remote(remote: Remote, task: Json) -> Json:
    """On a daemon thread, so that Ctrl-C does not wait for the answers."""
    result: Future[Json] = Future()

    def work() -> None:
        if result.set_running_or_notify_cancel():
            try:
                result.set_result(_post(remote, task))
            except Exception as error:
                result.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return await asyncio.wrap_future(result)


async def served(remote: Remote) -> Model:
    return await _described(partial(_ask_remote, remote), remote.url, CONNECTIONS)
