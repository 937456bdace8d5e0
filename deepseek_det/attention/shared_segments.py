"""Finds the decodes that attend to the same segment of keys, so that one read serves several."""

from typing import NamedTuple

import numpy as np

from deepseek_det_kernels.attention.plan import unroll


class SharedReads(NamedTuple):
    order: np.ndarray  # of the given segments, in which equal ones are neighbours
    readers: np.ndarray  # for each read, how many consecutive ones it serves


class SharedSegments:
    """A cached segment is known by its last slot, and any other by its place in the page table."""

    def __init__(self, rows: int, positions: int, length: int) -> None:
        self._length = length
        self._places = np.arange(rows * (positions // length)).reshape(rows, -1)
        self._keys = ~self._places

    def enter_prefix(self, table_row: int, slots: np.ndarray) -> None:
        last_slots = slots[self._length - 1 :: self._length]
        self._keys[table_row] = ~self._places[table_row]
        self._keys[table_row, : len(last_slots)] = last_slots

    def reads(self, table_rows: np.ndarray, numbers: np.ndarray, most_readers: int) -> SharedReads:
        """Group whole segments, which are given by their rows and their numbers there."""
        keys = self._keys[table_rows, numbers]
        _, counts = np.unique(keys, return_counts=True)
        owners, steps = unroll(-(-counts // most_readers))
        readers = np.minimum(counts[owners] - steps * most_readers, most_readers)
        return SharedReads(np.argsort(keys, kind="stable"), readers)
