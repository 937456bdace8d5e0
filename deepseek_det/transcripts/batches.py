"""Feeds a file's requests to an engine in this process."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Iterable
from contextlib import asynccontextmanager

from ..errors import RequestError
from ..frontend.answer import Answer
from ..frontend.client import Client
from ..frontend.links import ThreadLink
from ..frontend.parsing import Question
from ..jsonl import Row
from ..logs import configure_logging
from ..server_args import ServerArgs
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


def questions_of(client: Client, row: Row, request: Json) -> list[Question]:
    """One for each of the request's `n` samples."""
    try:
        return client.parser.parse(request | {"return_logprob": True})[0]
    except RequestError as error:
        raise row.error(str(error)) from None


async def in_order(client: Client, groups: Iterable[list[Question]]) -> AsyncGenerator[list[Answer], None]:
    """Each group's answers. Many groups are in the engine at once."""
    pending: deque[asyncio.Task[list[Answer]]] = deque()
    batch = client.ready.args["max_running_requests"]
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
