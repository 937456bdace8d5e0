"""Runs the server from start to stop: it listens, loads, serves and drains."""

import asyncio
import logging
import os
import resource
import signal
import socket
import sys
import time
from contextlib import AbstractContextManager, nullcontext, suppress

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send

from ..chat.chat import Chat
from ..client.client import Client
from ..client.ipc import ProcessLink
from ..config.server_args import ServerArgs
from ..distributed.processes import calm_collector
from ..errors import EngineError, StartupError
from ..logs import configure_logging
from ..tokenizer.template import read_template_file
from ..transcripts.folder import RecordingFolder
from ..transcripts.header import Headers
from ..transcripts.recorder import Recorder
from .apis import dialect_of
from .app import make_app
from .guard import Guard

logger = logging.getLogger(__name__)

BACKLOG = 4096
# Clients and the router drop an idle connection sooner than this, so none reuses a dead one.
KEEP_ALIVE_SECONDS = 120
LAST_WRITES_SECONDS = 5
# Beside a busy thread, the loop waits this long for the GIL after each call to a socket.
SWITCH_SECONDS = 0.001


class _Uvicorn(uvicorn.Server):
    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        """Leave the signals to `serve`."""
        return nullcontext()


class _Availability:
    """Answers 503 while there is no app: before the engine is ready, and once the server stops."""

    def __init__(self) -> None:
        self._app: ASGIApp | None = None
        self._why_closed = "the server is starting"
        self.in_progress = 0  # requests that were let in, and are being read or answered

    def open(self, app: ASGIApp) -> None:
        self._app = app

    def close(self, reason: str) -> None:
        """Refuse new requests. Those that are already in carry on."""
        self._app = None
        self._why_closed = reason

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._app is None:
            refusal = dialect_of(scope["path"]).refuse(503, self._why_closed)
            return await refusal(scope, receive, send)
        self.in_progress += 1
        try:
            await self._app(scope, receive, send)
        finally:
            self.in_progress -= 1


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=BACKLOG)
    except (OSError, TypeError) as error:  # TypeError: a host name that cannot be encoded
        number = getattr(error, "errno", None) or 0
        reason = os.strerror(number) if number > 0 else error
        raise StartupError(f"cannot listen on {host}:{port}: {reason}") from error
    # Without this, a reply's body would wait for the ACK of its header.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # Each waiting request holds a descriptor, and the usual 1,024 are few.
    with suppress(ValueError, OSError):
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2
        )
    return listener


async def _run_engine(client: Client, availability: _Availability, url: str) -> None:
    """Start the engine and open the routes. This ends only by raising or by being cancelled."""
    template = read_template_file(client.args.chat_template) if client.args.chat_template else None
    folder = RecordingFolder(client.args.transcript_dir) if client.args.transcript_dir else None
    await client.start()
    chat = Chat(client.tokenizer, client.ready.args, template)
    if folder:
        recorder = Recorder(client, Headers(client, chat), folder)
        await recorder.start()
        client.recorder = recorder
    availability.open(make_app(client, chat))
    calm_collector()
    sys.setswitchinterval(SWITCH_SECONDS)
    logger.info("Listening on %s", url)
    logger.info("The server is fired up and ready to roll!")
    await client.stopped.wait()
    raise EngineError(client.failure)


async def _only_held_requests(client: Client) -> bool:
    """Return whether all requests wait for a pause, which no call can end any more."""
    try:
        load = await asyncio.wait_for(client.load(), 1)
    except (TimeoutError, EngineError):
        return False
    return (load["paused"] or load["memory_released"]) and not load["running"]


async def _drain(
    client: Client, availability: _Availability, signalled: asyncio.Event, deadline: float
) -> None:
    logger.info(
        "Stopping once %d requests have finished; a second signal stops at once", client.unfinished
    )
    while True:
        await asyncio.sleep(0.1)
        if (
            not availability.in_progress
            or client.failure
            or signalled.is_set()
            or time.monotonic() > deadline
            or await _only_held_requests(client)
        ):
            return


async def _finish_writing(
    server: uvicorn.Server, http: asyncio.Task[None], signalled: asyncio.Event, deadline: float
) -> None:
    """Let readers finish until the deadline or another signal, and then send their errors."""
    server.should_exit = True
    await asyncio.wait(
        [http, asyncio.create_task(signalled.wait())],
        timeout=max(deadline - time.monotonic(), 0),
        return_when=asyncio.FIRST_COMPLETED,
    )
    await asyncio.wait([http], timeout=LAST_WRITES_SECONDS)
    for connection in list(server.server_state.connections):
        connection.transport.abort()
    await http


async def serve(args: ServerArgs) -> None:
    """Serve until SIGTERM or SIGINT.

    A StartupError or an EngineError is raised after every waiting request has had its error.
    """
    listener = _listen(args.host, args.port)
    url = (
        f"http://{f'[{args.host}]' if ':' in args.host else args.host}:{listener.getsockname()[1]}"
    )
    client = Client(args, ProcessLink)
    availability = _Availability()
    signalled = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, signalled.set)
    configure_logging("info" if args.log_level == "debug" else "error", "uvicorn")
    config = uvicorn.Config(
        Guard(availability, args, listener.getsockname()[0]),
        http="h11",
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=args.log_level == "debug",
        backlog=BACKLOG,
        proxy_headers=False,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
    )
    server = _Uvicorn(config)
    http = asyncio.create_task(server.serve([listener]))
    engine = asyncio.create_task(_run_engine(client, availability, url))
    deadline = 0.0  # for the replies that are still being read
    try:
        await asyncio.wait(
            [http, engine, asyncio.create_task(signalled.wait())],
            return_when=asyncio.FIRST_COMPLETED,
        )
        availability.close(client.failure or "the server is stopping")
        if not engine.done():
            signalled.clear()
            deadline = time.monotonic() + args.shutdown_timeout
            await _drain(client, availability, signalled, deadline)
        if engine.done() or client.failure:
            await engine
    finally:
        engine.cancel()
        client.close()
        if client.recorder:
            await client.recorder.close()
        await _finish_writing(server, http, signalled, deadline)
