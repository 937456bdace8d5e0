"""Notices a step that never ends, as when a rank hangs while its process still answers."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol

from .layout import Shard


class Counted(Protocol):
    begun: int  # collectives


class Watchdog:
    def __init__(self, world: Shard, seconds: float) -> None:
        self._world = world
        self._seconds = seconds
        self._deadline = float("inf")
        self.channels: list[Counted] = []  # of all ranks. One that hangs falls behind on them.
        self.alarm: Callable[[str], None] = lambda reason: None

    @contextmanager
    def timing(self) -> Iterator[None]:
        self._deadline = time.monotonic() + self._seconds
        try:
            yield
        finally:
            self._deadline = float("inf")

    def report(self) -> list[int]:
        """The ranks add theirs up: each one's progress, then how many have waited too long."""
        report = [0] * self._world.size
        report[self._world.rank] = sum(channel.begun for channel in self.channels)
        return [*report, int(time.monotonic() > self._deadline)]

    def verdict(self, reports: list[int]) -> str | None:
        *progress, overdue = reports
        if not overdue:
            return None
        reason = f"a step has not ended within --watchdog-timeout {self._seconds:g} s"
        behind = [str(rank) for rank, count in enumerate(progress) if count == min(progress)]
        if len(behind) == len(progress):
            return reason
        return f"{reason}; the others wait for rank {' or '.join(behind)}"
