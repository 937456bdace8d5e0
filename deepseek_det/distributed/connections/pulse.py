"""The messages by which rank 0 and the other ranks know, from a thread, that all still answer."""

import json
import selectors
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from .links import Link
from .watchdog import Report, Watchdog

BEAT_SECONDS = 0.25
SILENCE_SECONDS = 120.0  # after which a rank is lost, unless --watchdog-timeout is shorter
LEAST_SILENCE_SECONDS = 2.0


class Loss(NamedTuple):
    reason: str
    is_hang: bool  # or else a connection closed, and its process may say why


def _patience(watchdog: Watchdog) -> float:
    """Imports and loading may keep a thread waiting, so start-up gets the full time."""
    if not watchdog.is_serving:
        return SILENCE_SECONDS
    return min(max(watchdog.seconds, LEAST_SILENCE_SECONDS), SILENCE_SECONDS)


def time_limit(seconds: float) -> Callable[[], None]:
    """Return a check for a `Link`, which raises TimeoutError after that long."""
    deadline = time.monotonic() + seconds

    def check() -> None:
        if time.monotonic() > deadline:
            raise TimeoutError

    return check


def _silent(ranks: list[int], seconds: float) -> Loss:
    return Loss(f"rank {' and '.join(map(str, ranks))} did not answer for {seconds:.0f} s", True)


def _judge(watchdog: Watchdog, reports: list[Report], heard: dict[int, float]) -> Loss | None:
    stuck = watchdog.stuck_ranks(reports)
    # A process that stops also stalls the step, perhaps a moment before its silence is too long.
    patience = _patience(watchdog) / (2 if stuck else 1)
    silences = {rank: time.monotonic() - last for rank, last in heard.items()}
    if silent := [rank for rank, seconds in silences.items() if seconds > patience]:
        return _silent(silent, max(silences.values()))
    if not stuck:
        return None
    reason = f"a step or a control made no progress for --watchdog-timeout {watchdog.seconds:g} s"
    if len(stuck) < len(reports):
        reason += f"; the others wait for rank {' or '.join(map(str, stuck))}"
    return Loss(reason, True)


def lead(links: dict[int, Link], watchdog: Watchdog, has_ended: Callable[[], bool]) -> Loss | None:
    """Answer the other ranks' reports on rank 0, until the run ends or a rank is lost."""
    reports = [Report()] * (len(links) + 1)
    heard = dict.fromkeys(links, time.monotonic())
    with selectors.DefaultSelector() as selector:
        for rank, link in links.items():
            selector.register(link, selectors.EVENT_READ, rank)
        while not has_ended():
            for key, _ in selector.select(BEAT_SECONDS):
                rank = key.data
                check = time_limit(_patience(watchdog))
                try:
                    reports[rank] = Report(*json.loads(links[rank].receive(check)))
                    links[rank].send(b"", check)
                except OSError:
                    return Loss(f"rank {rank} has gone", False)
                heard[rank] = time.monotonic()
            reports[0] = watchdog.report()
            if loss := _judge(watchdog, reports, heard):
                return loss
    return None


def follow(link: Link, watchdog: Watchdog) -> Loss | None:
    """Report to rank 0, until it closes the link or is lost."""
    with suppress(ConnectionError):
        while True:
            patience = _patience(watchdog)
            check = time_limit(patience)
            try:
                link.send(json.dumps(watchdog.report()).encode(), check)
                link.receive(check)
            except TimeoutError:
                return _silent([0], patience)
            time.sleep(BEAT_SECONDS)
    return None
