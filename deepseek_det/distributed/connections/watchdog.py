"""Notices a rank that hangs, whether its process still answers or has stopped.

Every rank sends rank 0 a `Report` a few times a second, and rank 0's watchdog judges them.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

# What a rank is doing.
UNWATCHED = 0  # starting, or waiting for commands
WATCHED = 1  # a step or a control
EXCUSED = 2  # a wait with a time limit of its own, such as for a trainer


class Report(NamedTuple):
    calls: int = 0  # that all ranks make together. A rank that hangs falls behind on them.
    progress: int = 0  # counts the pieces of work that the rank has done by itself
    activity: int = UNWATCHED


class Watchdog:
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.calls = 0
        self.progress = 0
        self.is_serving = False
        self.alarm: Callable[[str], None] = lambda reason: None
        self._activity = UNWATCHED
        self._last_behind: dict[int, Report] = {}
        self._last_change = time.monotonic()

    @contextmanager
    def _doing(self, activity: int) -> Iterator[None]:
        before = self._activity
        self.progress += 1
        self._activity = activity
        try:
            yield
        finally:
            self._activity = before

    def watched(self) -> AbstractContextManager[None]:
        self.is_serving = True
        return self._doing(WATCHED)

    def excused(self) -> AbstractContextManager[None]:
        return self._doing(EXCUSED)

    def report(self) -> Report:
        return Report(self.calls, self.progress, self._activity)

    def stuck_ranks(self, reports: list[Report]) -> list[int]:
        """Return the ranks that the others wait for, once none of them has moved for too long."""
        least = min(report.calls for report in reports)
        behind = {rank: report for rank, report in enumerate(reports) if report.calls == least}
        is_watched = any(report.activity == WATCHED for report in reports)
        is_excused = any(report.activity == EXCUSED for report in behind.values())
        if behind != self._last_behind or is_excused or not is_watched:
            self._last_behind = behind
            self._last_change = time.monotonic()
        return list(behind) if time.monotonic() - self._last_change > self.seconds else []
