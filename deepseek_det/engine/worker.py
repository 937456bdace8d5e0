"""Runs a core, in a thread or as the process `python -m deepseek_det.engine.worker FD`."""

import json
import logging
import queue
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from ..config.server_args import ServerArgs
from ..distributed.processes import calm_collector, ignore_signals
from ..errors import EngineError, StartupError
from ..logs import configure_logging
from .messages import Command, Event, Failed, Shutdown, framed, read_frames

logger = logging.getLogger("deepseek_det.engine.worker")

Inbox = queue.SimpleQueue[list[Command]]

# Idle ranks take an empty step this often, so that no wait times out and a lost rank is noticed.
IDLE_SECONDS = 1


def _receive(inbox: Inbox, patience: float | None, wait: bool) -> list[Command]:
    commands: list[Command] = []
    if wait:
        with suppress(queue.Empty):
            commands = inbox.get(timeout=patience)
    while not inbox.empty():
        commands += inbox.get()
    return commands


def _serve(args: ServerArgs, inbox: Inbox, send: Callable[[list[Event]], None]) -> bool:
    core = None
    failure = None
    try:
        from .startup import start_core  # imports torch, which an HTTP process never needs

        core, ready = start_core(args)
        core.parallel.set_alarm(lambda reason: send([Failed(reason)]))
        send([ready])
        core.run(partial(_receive, inbox, IDLE_SECONDS if args.tp_size > 1 else None), send)
    except (StartupError, EngineError) as error:
        failure = str(error)
    except Exception as error:
        logger.exception("The engine failed")
        failure = f"the engine failed: {type(error).__name__}: {error}"
    if failure is not None:
        # The failure may name a path, which need not be valid UTF-8.
        send([Failed(failure.encode(errors="backslashreplace").decode())])
    if core:
        core.close(failure)
    return failure is None


def run_core(args: ServerArgs, inbox: Inbox, send: Callable[[list[Event]], None]) -> bool:
    """Serve, and return True after a `Shutdown`.

    Any other ending is sent as `Failed`. Either way the model's memory is then free.
    """
    stopped_cleanly = _serve(args, inbox, send)
    from ..runner.memory import return_memory

    return_memory()
    return stopped_cleanly


def main() -> None:
    """Serve over the parent's socket, which brings a line of flags and then commands."""
    ignore_signals()
    connection = socket.socket(fileno=int(sys.argv[1]))
    stream = connection.makefile("rb")
    args = ServerArgs(**json.loads(stream.readline()))
    configure_logging(args.log_level)
    inbox: Inbox = queue.SimpleQueue()
    outbox: queue.SimpleQueue[list[Event] | None] = queue.SimpleQueue()

    def read() -> None:
        with suppress(OSError, ValueError):  # the parent died within a frame
            for commands in read_frames(stream):
                inbox.put(commands)
        inbox.put([Shutdown()])

    def write() -> None:
        with suppress(OSError):
            for number, events in enumerate(iter(outbox.get, None)):
                if number == 0:  # start-up is over
                    calm_collector()
                connection.sendall(framed(events))

    writer = threading.Thread(target=write)
    writer.start()
    threading.Thread(target=read, daemon=True).start()
    stopped_cleanly = run_core(args, inbox, outbox.put)
    outbox.put(None)
    writer.join()
    connection.shutdown(socket.SHUT_RDWR)
    sys.exit(not stopped_cleanly)


if __name__ == "__main__":
    main()
