"""Picks the draft length that has lately given the most tokens a second, which may be 0.

No bit depends on the length, so it may follow the clock.
"""

import math
import statistics
from collections import defaultdict, deque
from dataclasses import dataclass

import numpy as np

DECAY = 0.995  # of what was seen, per step. As failures fade, drafting is tried again.
FEWEST_TIMINGS = 3
MOST_TIMINGS = 5
TIMING_STEPS = 2048  # after which all timings are taken anew, as contexts change
UNTIMED_COST = 1.2  # hoped for from a length that has not been timed, in plain steps
SWITCHING_GAIN = 1.03


@dataclass
class _Rate:
    successes: float = 0.0
    trials: float = 0.0

    def add(self, successes: int, trials: int) -> None:
        self.successes = self.successes * DECAY + successes
        self.trials = self.trials * DECAY + trials

    def estimate(self, prior: float) -> float:
        return (self.successes + prior) / (self.trials + 1)


def _size_class(requests: int) -> int:
    return round(2 * math.log2(max(requests, 1)))


class DraftBudget:
    def __init__(self, most: int) -> None:
        self._lengths = sorted({0, most, *(2**power for power in range(most.bit_length()))})
        self._first = _Rate()  # that a step's first draft is accepted
        self._later = _Rate()  # that a draft is, behind an accepted one
        self._seconds: dict[tuple[int, int], deque[float]] = defaultdict(
            lambda: deque(maxlen=MOST_TIMINGS)
        )
        self._steps = 0
        self._chosen = 0

    def observe(self, length: int, accepted: np.ndarray, seconds: float | None) -> None:
        """A step in which each decoding request might have had `length` drafts.

        `seconds` is None unless it held nothing else, and followed one like it.
        """
        self._steps += 1
        if self._steps % TIMING_STEPS == 0:
            self._seconds.clear()
        if seconds is not None:
            self._seconds[_size_class(len(accepted)), length].append(seconds)
        firsts = int(np.count_nonzero(accepted))
        laters = int(accepted.sum()) - firsts
        cut_short = firsts - int(np.count_nonzero(accepted == length)) if length else 0
        self._first.add(firsts, len(accepted) if length else 0)
        self._later.add(laters, laters + cut_short)

    def _step_seconds(self, requests: int, length: int) -> float | None:
        timings = self._seconds[_size_class(requests), length]
        return statistics.median(timings) if len(timings) >= FEWEST_TIMINGS else None

    def choose(self, requests: int) -> int:
        plain = self._step_seconds(requests, 0)
        if plain is None:
            self._chosen = 0
            return 0
        first = self._first.estimate(prior=1.0)
        later = self._later.estimate(prior=first)

        def speed(length: int) -> float:
            tokens = 1 + first * sum(later**depth for depth in range(length))
            seconds = self._step_seconds(requests, length) or plain * UNTIMED_COST
            return tokens / seconds * (SWITCHING_GAIN if length == self._chosen else 1)

        self._chosen = max(self._lengths, key=speed)
        return self._chosen
