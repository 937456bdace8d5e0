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
        self._lock = threading.Lock()
        self._load: dict[str, Any] | None = None  # while a control runs
        self._start = 0.0
        self._has_thread = False

    def receive(self, wait: bool) -> list[Command]:
        """Return the commands that arrived during a control, and then any new ones."""
        held = self._held
        self._held = []
        return held + self._receive(wait and not held)

    @contextmanager
    def answering(self, load: dict[str, Any]) -> Iterator[None]:
        """During the block, every `GetLoad` gets this answer."""
        with self._lock:
            self._load = load
            self._start = time.monotonic()
            if not self._has_thread:  # a run of short controls, such as buckets, shares one
                threading.Thread(target=self._watch, daemon=True).start()
                self._has_thread = True
        try:
            yield
        finally:
            with self._lock:
                self._load = None

    def _watch(self) -> None:
        """Answer for a control that lasts, and end at the first glance that finds none."""
        while True:
            time.sleep(GLANCE_SECONDS)
            with self._lock:
                self._has_thread = False  # also if the answering raises
                if self._load is None:
                    return
                if GLANCE_SECONDS <= time.monotonic() - self._start < LONGEST_SECONDS:
                    self._answer(self._load)
                self._has_thread = True

    def _answer(self, load: dict[str, Any]) -> None:
        for command in self.receive(False):
            if isinstance(command, Call) and isinstance(command.asked, GetLoad):
                self.send([Reply(command.id, load=load)])
            else:
                self._held.append(command)
