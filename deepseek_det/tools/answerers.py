"""Opens the model that `run` and `verify` ask: one in this process, or a server's."""

import argparse
import asyncio
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import TypeVar

from ..chat.chat import Chat
from ..client.client import Client
from ..client.ipc import ThreadLink
from ..config.server_args import ServerArgs, add_arguments, option
from ..errors import RemoteError, RequestError, StartupError
from ..logs import configure_logging
from ..server.transcripts import TranscriptService
from ..tokenizer.template import read_template_file
from ..transcripts.format import Json, StoredObject, encode
from ..transcripts.tasks import Answerer, Described, Task
from ..version import __version__
from .remote import Remote, base_url

T = TypeVar("T")

CONNECTIONS = 512  # to a server; a process may usually have 1,024 files open
DEFAULT_FLAGS: Json = {"enable_deterministic_inference": True, "log_level": "warning"}


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s FILE [options]"
    parser.add_argument("--url", help="ask this deepseek-det server, and load no model")
    add_arguments(parser.add_argument_group("the server's flags"), required=False)
    parser.set_defaults(**dict.fromkeys(ServerArgs.model_fields))  # so that given ones stand out


def given_flags(options: argparse.Namespace) -> Json:
    """Return the server's flags that the user gave, and refuse those that cannot be obeyed."""
    values = {name: getattr(options, name) for name in ServerArgs.model_fields}
    flags = {name: value for name, value in values.items() if value is not None}
    if options.url is not None and (others := flags.keys() - {"api_key", *DEFAULT_FLAGS}):
        raise StartupError(f"{option(min(others))} cannot go with --url: it is the server's flag")
    if "fresh_seeds" in flags:
        raise StartupError("--fresh-seeds: a run must repeat; --random-seed picks other samples")
    if "transcript_dir" in flags:
        raise StartupError("--transcript-dir: only the server records its answers")
    return flags


async def _describe(ask: Callable[[Task], Awaitable[StoredObject | Json]]) -> StoredObject | Json:
    notice = partial(print, "Hashing the weights", file=sys.stderr)
    slow = asyncio.get_running_loop().call_later(1, notice)
    try:
        return await ask(Task(action="describe"))
    finally:
        slow.cancel()


@asynccontextmanager
async def local_answerer(args: ServerArgs) -> AsyncIterator[tuple[Answerer, Client]]:
    configure_logging(args.log_level)
    template = read_template_file(args.chat_template) if args.chat_template else None
    client = Client(args, ThreadLink)
    await client.start()
    try:
        service = TranscriptService(client, Chat(client.tokenizer, client.ready.args, template))
        described = Described.model_validate(await _describe(service.ask))
        yield Answerer(service.ask, described), client
    finally:
        client.close()


async def remote_answerer(remote: Remote) -> Answerer:
    unsuited = RemoteError(
        f"{remote.url} cannot make or check transcripts; "
        f"give the address of a deepseek-det server of release {__version__}, not of a router"
    )

    async def ask(task: Task) -> Json:
        try:
            return dict(await remote.post_async("/transcript", encode(task)))
        except RemoteError as error:
            if error.status == 404:
                raise unsuited from None
            if error.status == 400 and error.refusal:
                raise RequestError(error.refusal) from None
            raise

    try:
        described = Described.model_validate(await _describe(ask))
    except ValueError as error:
        raise error if isinstance(error, RequestError) else unsuited from None
    if described.header.release != __version__:
        raise unsuited
    return Answerer(ask, described.replace(window=min(described.window, CONNECTIONS)))


def with_answerer(url: str | None, flags: Json, work: Callable[[Answerer], Awaitable[T]]) -> T:
    """Do the work with the server at `url`, or else with the model that the flags name."""

    async def open_and_work() -> T:
        if url is not None:
            return await work(await remote_answerer(Remote(base_url(url), flags.get("api_key"))))
        args = ServerArgs(**DEFAULT_FLAGS | flags)
        print(f"Loading {args.model_path!r}", file=sys.stderr)
        async with local_answerer(args) as (answerer, _):
            return await work(answerer)

    return asyncio.run(open_and_work())
