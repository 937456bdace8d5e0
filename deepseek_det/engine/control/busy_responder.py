"""Answers for the core while a control keeps it busy, so that it is not taken for stuck."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ..calls import GetLoad
from ..messages import Call, Command, Event, Reply

Receive = Callable[[bool], list[Command]]  # what has arrived; with True, it waits for something
Send = Callable[[list[Event]], None]

GLANCE_SECONDS = 0.05
LONGEST_SECONDS = 2 * 3600  # after which a control does count as stuck


class BusyResponder:
    def __init__(self, receive: Receive, send: Send) -> None:
        self._receive = receive
        self.send = send
        self._held: list[Command] = []

    def receive(self, wait: bool) -> list[Command]:
        """Return the commands that arrived during a control, and then any new ones."""
        held = self._held
        self._held = []
        return held + self._receive(wait and not held)

    @contextmanager
    def answering(self, load: dict[str, Any]) -> Iterator[None]:
        """During the block, every `GetLoad` gets this answer."""
        done = threading.Event()
        deadline = time.monotonic() + LONGEST_SECONDS

        def answer() -> None:
            while not done.wait(GLANCE_SECONDS) and time.monotonic() < deadline:
                for command in self.receive(False):
                    if isinstance(command, Call) and isinstance(command.asked, GetLoad):
                        self.send([Reply(command.id, load=load)])
                    else:
                        self._held.append(command)

        thread = threading.Thread(target=answer, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
