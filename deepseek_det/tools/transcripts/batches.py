"""Feeds a file's requests to an engine in this process."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Iterable
from contextlib import asynccontextmanager

from ...config.server_args import ServerArgs
from ...errors import RequestError
from ...frontend.client import Client
from ...frontend.ipc import ThreadLink
from ...frontend.request_output import RequestOutput
from ...logs import configure_logging
from ...scheduler.request import Request
from ..jsonl import Record
from .format import Json

WINDOW = 4  # full batches asked for ahead, so that one long answer does not leave the engine idle


@asynccontextmanager
async def started(args: ServerArgs) -> AsyncIterator[Client]:
    configure_logging(args.log_level)
    client = Client(args, ThreadLink)
    await client.start()
    try:
        yield client
    finally:
        client.close()


def requests_of(client: Client, record: Record, request: Json) -> list[Request]:
    """One for each of the request's `n` samples."""
    try:
        return client.parser.parse(request | {"return_logprob": True}).requests
    except RequestError as error:
        raise record.error(str(error)) from None


async def in_order(
    client: Client, groups: Iterable[list[Request]]
) -> AsyncGenerator[list[RequestOutput], None]:
    """Each group's answers. Many groups are in the engine at once."""
    pending: deque[asyncio.Task[list[RequestOutput]]] = deque()
    batch = client.ready.args.max_running_requests
    room = min(WINDOW * batch, batch + client.args.max_queued_requests)
    try:
        for group in groups:
            while pending and len(group) > room:
                answers = await pending.popleft()
                room += len(answers)
                yield answers
            room -= len(group)
            pending.append(asyncio.create_task(client.complete(group)))
        while pending:
            yield await pending.popleft()
    finally:
        for task in pending:
            task.cancel()
        await asyncio.gather(*pending, return_exceptions=True)
