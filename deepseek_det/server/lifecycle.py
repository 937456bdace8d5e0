"""The server from start to stop: listen, load, serve, drain."""

import asyncio
import gc
import logging
import os
import resource
import signal
import socket
import time
from contextlib import AbstractContextManager, nullcontext, suppress

import uvicorn

from ..errors import EngineError, StartupError
from ..frontend.chat import Chat, read_template_file
from ..frontend.client import Client
from ..frontend.links import ProcessLink
from ..logs import configure_logging
from ..server_args import ServerArgs
from .app import make_app
from .gate import Gate

logger = logging.getLogger(__name__)

BACKLOG = 4096
KEEP_ALIVE_SECONDS = 120  # longer than clients and the router keep an idle connection, so they never reuse a dead one
LAST_WRITES_SECONDS = 5


class _Uvicorn(uvicorn.Server):
    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        """`serve` handles them."""
        return nullcontext()


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=BACKLOG)
    except (OSError, TypeError) as error:  # TypeError: a host name that cannot be encoded
        number = getattr(error, "errno", None) or 0
        reason = os.strerror(number) if number > 0 else error
        raise StartupError(f"cannot listen on {host}:{port}: {reason}") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or a reply's body waits for its header's ACK
    with suppress(ValueError, OSError):  # each waiting request holds a descriptor, and the usual 1,024 are few
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    return listener


async def _run_engine(client: Client, gate: Gate, url: str) -> None:
    """Ends only by raising, or by being cancelled."""
    template = read_template_file(client.args.chat_template) if client.args.chat_template else None
    await client.start()
    gate.open(make_app(client, Chat(client.tokenizer, client.args, template)))
    gc.freeze()  # spares start-up's objects every later collection
    logger.info("Listening on %s", url)
    logger.info("The server is fired up and ready to roll!")
    await client.stopped.wait()
    raise EngineError(client.failure)


async def _only_held_requests(client: Client) -> bool:
    """No call can reach a stopping server to end a pause."""
    try:
        load = await asyncio.wait_for(client.call("load"), 1)
    except (TimeoutError, EngineError):
        return False
    return (load["paused"] or load["memory_released"]) and not load["running"]


async def _drain(client: Client, signalled: asyncio.Event) -> None:
    logger.info("Stopping once %d requests have finished; a second signal stops at once", client.unfinished)
    deadline = time.monotonic() + client.args.shutdown_timeout
    signalled.clear()
    while True:
        await asyncio.sleep(0.1)  # first, for the requests that are still being read
        if (
            not client.unfinished
            or signalled.is_set()
            or time.monotonic() > deadline
            or await _only_held_requests(client)
        ):
            return


async def serve(args: ServerArgs) -> None:
    """Until SIGTERM or SIGINT. Raises StartupError or EngineError, after every waiting request has had its error."""
    listener = _listen(args.host, args.port)
    url = f"http://{f'[{args.host}]' if ':' in args.host else args.host}:{listener.getsockname()[1]}"
    client, gate, signalled = Client(args, ProcessLink), Gate(args.api_key), asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, signalled.set)
    configure_logging("info" if args.log_level == "debug" else "error", "uvicorn")
    config = uvicorn.Config(
        gate, lifespan="off", ws="none", log_config=None, access_log=args.log_level == "debug", backlog=BACKLOG,
        proxy_headers=False, timeout_keep_alive=KEEP_ALIVE_SECONDS, timeout_graceful_shutdown=LAST_WRITES_SECONDS,
    )  # fmt: skip
    server = _Uvicorn(config)
    http, engine = asyncio.create_task(server.serve([listener])), asyncio.create_task(_run_engine(client, gate, url))
    try:
        await asyncio.wait([http, engine, asyncio.create_task(signalled.wait())], return_when=asyncio.FIRST_COMPLETED)
        gate.close(client.failure or "the server is stopping")
        if not engine.done():
            await _drain(client, signalled)
        if engine.done() or client.failure:
            await engine
    finally:
        engine.cancel()
        client.close()
        server.should_exit = True
        await http
