"""NGRAM: what followed the last time that a request's latest tokens occurred in it."""

import numpy as np

from ..runner.model_runner import ModelRunner
from ..scheduler.batch import Drafts
from .drafter import Drafter

SHORTEST_MATCH = 2
LONGEST_MATCH = 8
DRAFTS_PER_MATCHED = 3  # a short match seldom goes on for long


def continuation(tokens: np.ndarray, most: int) -> np.ndarray:
    """What followed the longest earlier match with the end of `tokens`, the latest among equals."""
    ends = np.flatnonzero(tokens[:-1] == tokens[-1])
    matched = 1
    while len(ends) and matched < min(LONGEST_MATCH, len(tokens)):
        longer = ends[(ends >= matched) & (tokens[ends - matched] == tokens[-1 - matched])]
        if not len(longer):
            break
        ends = longer
        matched += 1
    if matched < SHORTEST_MATCH:
        return tokens[:0]
    count = min(most, matched * DRAFTS_PER_MATCHED)
    # A continuation that runs into the end is a loop, and goes round again.
    return np.resize(tokens[ends[-1] + 1 :][:count], count)


class NgramDrafter(Drafter):
    def propose(self, runner: ModelRunner, rows: np.ndarray, room: np.ndarray) -> Drafts:
        table = self.table
        drafts = [
            continuation(table.tokens[row, : table.length[row]], most)
            for row, most in zip(rows.tolist(), room.tolist(), strict=True)
        ]
        return Drafts(np.array([len(own) for own in drafts]), np.concatenate(drafts))
