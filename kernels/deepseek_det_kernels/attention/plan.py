"""Cut a step's attention into parts for `paged.py`.

Host arithmetic over lengths; any cut gives the same bits.
"""

import functools
from typing import NamedTuple

import numpy as np

Schedule = tuple[tuple[int, int], ...]  # (from this position, segments are this long)

# Part of the numerics. Short segments spread a lone decode over the GPU;
# long ones cost a prefill fewer folds.
SEGMENTS: Schedule = ((0, 256), (1024, 512), (32768, 2048))
MAX_POSITIONS = 2**24
ONE_SEGMENT: Schedule = ((0, MAX_POSITIONS),)
# On the fa3 backend, a prefill keeps each segment's result, and MLA's are wide.
FA3_LATENT_SEGMENT = 2048
FA3_GROUPED_SEGMENT = 1024

# The keys and the heads that the attention kernels of `hopper/` take at a time.
BLOCK_KEYS = 64
TILE_HEADS = 16
PREFILL_ROWS = 64  # (token, head) pairs

# A part is a row of 8 integers: the four fields of a span, its first key, the end of its keys, the
# segment of its first key, and whether other parts hold other keys of the same tokens. A row of
# zeros is an empty part.


class Spans(NamedTuple):
    """Runs of consecutive tokens, each from one sequence. Every field has one entry per run."""

    tokens: np.ndarray  # where the run starts in the batch
    counts: np.ndarray
    positions: np.ndarray  # of its first token
    table_rows: np.ndarray  # the page table's row for its sequence

    @classmethod
    def single(cls, start: int, stop: int, table_row: int) -> "Spans":
        return cls(*np.array([[0], [stop - start], [start], [table_row]]))

    @property
    def stops(self) -> np.ndarray:
        """The position after each run, which is also how many keys its last token has."""
        return self.positions + self.counts

    def each(self) -> "Spans":
        """A run for every token."""
        if not np.count_nonzero(self.counts != 1):  # as in every decode step
            return self
        owners, steps = unroll(self.counts)
        return Spans(
            tokens=self.tokens[owners] + steps,
            counts=np.ones_like(steps),
            positions=self.positions[owners] + steps,
            table_rows=self.table_rows[owners],
        )

    def take(self, which: np.ndarray | slice) -> "Spans":
        return Spans(*(field[which] for field in self))

    def cut(self, length: int | np.ndarray, at_positions: bool = False) -> "Spans":
        """Runs of at most `length` tokens, cut at multiples of it from each run's start,
        or from position 0.
        """
        lead = self.positions % length if at_positions else np.zeros_like(self.positions)
        owners, steps = unroll(-(-(lead + self.counts) // length))
        length = np.broadcast_to(length, lead.shape)[owners]
        starts = np.maximum(steps * length - lead[owners], 0)
        stops = np.minimum((steps + 1) * length - lead[owners], self.counts[owners])
        whole = self.take(owners)
        return Spans(
            whole.tokens + starts, stops - starts, whole.positions + starts, whole.table_rows
        )


def offsets(counts: np.ndarray) -> np.ndarray:
    """The running totals of the counts, from 0 on: [0, c0, c0 + c1, ...]."""
    sums = np.zeros(len(counts) + 1, int)
    counts.cumsum(out=sums[1:])
    return sums


def unroll(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For counts [2, 3]: the owners [0, 0, 1, 1, 1] and the steps [0, 1, 0, 1, 2]."""
    owners = np.arange(len(counts)).repeat(counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]


@functools.cache
def segment_bounds(schedule: Schedule) -> np.ndarray:
    stops = [start for start, _ in schedule[1:]] + [MAX_POSITIONS + 1]
    return np.concatenate(
        [np.arange(start, stop, n) for (start, n), stop in zip(schedule, stops, strict=True)]
    )


def whole_parts(
    spans: Spans, bounds: np.ndarray, window: int = 0, key_block: int = 1
) -> np.ndarray:
    """One part per run, which walks all its keys.

    The longest come first, so that no program is left with one.
    """
    starts = np.maximum(spans.positions + 1 - window, 0) // key_block * key_block * (window > 0)
    stops = spans.stops
    segments = np.searchsorted(bounds, starts, side="right") - 1
    return np.stack([*spans, starts, stops, segments, np.zeros_like(stops)], 1)[
        np.argsort(starts - stops)
    ]


def split_parts(spans: Spans, bounds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """One part per token and segment, and a merge (token, first part, parts) per token.

    Runs are one token long.
    """
    counts = np.searchsorted(bounds, spans.positions, side="right")
    owners, segments = unroll(counts)
    each = spans.take(owners)
    stops = np.minimum(bounds[segments + 1], each.positions + 1)
    parts = np.stack([*each, bounds[segments], stops, segments, counts[owners] > 1], 1)
    return parts, np.stack([spans.tokens, np.cumsum(counts) - counts, counts], 1)
