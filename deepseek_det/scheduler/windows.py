"""Decides which pages have window pages: those that a step needs, and likely places to resume.

A request takes every cached page of its prefix, but resumes after the last one that has a window
page. From there on it writes the cached entries again, with the bits that they already have.
"""

import numpy as np

from deepseek_det_kernels.attention.plan import Spans, unroll

from ..cache.manager import CacheManager
from ..cache.windows import RESUME_SPACING, WindowAllocator
from .request_table import RequestTable


class WindowPlanner:
    def __init__(self, table: RequestTable, cache: CacheManager, windows: WindowAllocator) -> None:
        self._table = table
        self._cache = cache
        self._windows = windows
        self._page_size = cache.page_size
        self._branches = np.zeros_like(table.length)  # where each row's prompt left the tree

    def _pages(self, rows: np.ndarray | int, numbers: np.ndarray) -> np.ndarray:
        """The page with that number in each row's sequence, or 0 before the first."""
        slots = self._table.slots[rows, np.maximum(numbers, 0) * self._page_size]
        return self._cache.pages_of(slots) * (numbers >= 0)

    def begin_step(self) -> None:
        """A row needs the last page that it finished, and the later ones that it has begun."""
        table = self._table
        rows = np.flatnonzero(table.admission)
        computed = table.computed[rows]
        finished = computed // self._page_size
        begun = np.where(computed == table.length[rows], table.allocated[rows], computed)
        owners, steps = unroll(-(-begun // self._page_size) - finished + 1)
        pages = self._pages(rows[owners], finished[owners] - 1 + steps)
        self._windows.begin_step(pages)
        self._windows.complete(pages[steps == 0])

    def assign(self, spans: Spans) -> np.ndarray:
        """The `window_pages` of `ModelInputs`, for tokens of the step that is being scheduled."""
        each = spans.each()
        numbers = each.positions // self._page_size
        pages = self._pages(each.table_rows[:, None], numbers[:, None] - np.arange(2))
        self._windows.allocate(pages[:, 0])
        return self._windows.of_page[pages]

    def resume(self, row: int, cached: int) -> int:
        """The position at which a request resumes, when it joins with `cached` tokens."""
        pages = self._pages(row, np.arange(cached // self._page_size))
        pages = pages[: self._windows.resumable(pages)]
        self._windows.allocate(pages[-1:])
        self._windows.favour(pages[-1:])
        self._branches[row] = cached
        return len(pages) * self._page_size

    def note_chunk(self, row: int, start: int, stop: int) -> None:
        """Later requests of the same step may resume after the pages that a chunk finishes."""
        size = self._page_size
        counts = np.arange(start // size, stop // size) + 1
        pages = self._pages(row, counts - 1)
        self._windows.allocate(pages)
        self._windows.complete(pages)
        is_likely = counts % RESUME_SPACING == 0
        is_likely |= counts == self._branches[row] // size
        is_likely |= counts == (self._table.prompt_length[row] - 1) // size
        self._windows.favour(pages[is_likely])

    def note_end(self, row: int, stop: int) -> None:
        """The request's next turn, or the request itself, resumes after its last whole page."""
        last = self._pages(row, np.array([stop // self._page_size - 1]))
        self._windows.complete(last)
        self._windows.favour(last)
