"""The link to the core, which runs in a thread of this process or in a process of its own."""

import json
import queue
import signal
import socket
import subprocess
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

from ..config.server_args import ServerArgs
from ..distributed.processes import spawn
from ..engine.messages import Command, Event, Failed, Shutdown, framed, read_frames

Deliver = Callable[[list[Event]], None]  # called from another thread

STOP_SECONDS = 5
CLEAN_UP_SECONDS = 30  # for a core's thread after its failure, which may be that it hangs


class ClientLink(Protocol):
    def send(self, commands: list[Command]) -> None:
        """Queue the commands for the core, without blocking."""

    def close(self) -> None: ...


class ThreadLink:
    """Runs the core in a thread. Commands are not encoded, so they may carry tensors."""

    def __init__(self, args: ServerArgs, deliver: Deliver) -> None:
        # `python -m` warns of a module that its package has imported.
        from ..engine.worker import Inbox, run_core

        self._inbox: Inbox = queue.SimpleQueue()
        self._has_ended = threading.Event()

        def send(events: list[Event]) -> None:
            deliver(events)
            if isinstance(events[-1], Failed):
                self._has_ended.set()

        def run() -> None:
            try:
                run_core(args, self._inbox, send)
            finally:
                self._has_ended.set()

        self._thread = threading.Thread(target=run, daemon=True)
        self._thread.start()

    def send(self, commands: list[Command]) -> None:
        self._inbox.put(commands)

    def close(self) -> None:
        self.send([Shutdown()])
        self._has_ended.wait()
        self._thread.join(CLEAN_UP_SECONDS)


class ProcessLink:
    """Keeps HTTP and tokenizing from competing with the core for the interpreter."""

    def __init__(self, args: ServerArgs, deliver: Deliver) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._process = spawn(
                "engine.worker",
                str(theirs.fileno()),
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )
        self._socket.sendall(json.dumps(dict(args)).encode() + b"\n")
        self._outbox: queue.SimpleQueue[list[Command] | None] = queue.SimpleQueue()
        threading.Thread(target=self._write, daemon=True).start()
        threading.Thread(target=self._read, args=(deliver,), daemon=True).start()

    def _write(self) -> None:
        with suppress(OSError):  # the reader reports the engine's death
            for commands in iter(self._outbox.get, None):
                self._socket.sendall(framed(commands))

    def _read(self, deliver: Deliver) -> None:
        with suppress(OSError, ValueError), self._socket, self._socket.makefile("rb") as stream:
            for events in read_frames(stream):
                deliver(events)
        status = self._process.wait()
        reason = f"the engine process ended with status {status}"
        if status == -signal.SIGKILL:
            reason += " (killed, as happens when a machine has too little memory)"
        deliver([Failed(reason)])

    def send(self, commands: list[Command]) -> None:
        self._outbox.put(commands)

    def close(self) -> None:
        self.send([Shutdown()])
        self._outbox.put(None)
        try:
            self._process.wait(STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
