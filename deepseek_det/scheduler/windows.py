"""Decides which pages have window pages: those that a step needs, and likely places to resume.

A request takes every cached page of its prefix, but resumes after the last one that has a window
page. From there on it writes the cached entries again, with the bits that they already have.

With a cone, a long prompt passes all layers only just before the places where it goes on or where
another may: its last whole page, and the page at which it left the tree. Its other window pages
serve only a request that resumes a cone's length or more before its own such places.
"""

import numpy as np

from deepseek_det_kernels.attention.plan import Spans, unroll

from ..cache.cone import Cone
from ..cache.manager import CacheManager
from ..cache.windows import ALL_LAYERS, BELOW_CONE, RESUME_SPACING, WindowAllocator
from .request_table import RequestTable


class WindowPlanner:
    def __init__(
        self, table: RequestTable, cache: CacheManager, windows: WindowAllocator, cone: Cone
    ) -> None:
        self._table = table
        self._cache = cache
        self._windows = windows
        self._page_size = cache.page_size
        self._branches = np.zeros_like(table.length)  # where each row's prompt left the tree
        self._cone = cone
        self._needs: tuple[bytes, ...] = ()  # which pages the rows needed in the last step
        # The tips of each row's two cones, or 0. From the last on, all tokens pass all layers.
        self._first_tips = np.zeros_like(table.length)
        self._last_tips = np.zeros_like(table.length)

    def _pages(self, rows: np.ndarray | int, numbers: np.ndarray) -> np.ndarray:
        """The page with that number in each row's sequence, or 0 before the first."""
        slots = self._table.slots[rows, np.maximum(numbers, 0) * self._page_size]
        return self._cache.pages_of(slots) * (numbers >= 0)

    def _complete(self, rows: np.ndarray | int, numbers: np.ndarray) -> np.ndarray:
        """Note that the rows have finished the pages with these numbers, and return the pages."""
        pages = self._pages(rows, numbers)
        stops = (numbers + 1) * self._page_size
        has_all_layers = (stops >= self._last_tips[rows]) | (stops == self._first_tips[rows])
        self._windows.complete(pages, has_all_layers)
        return pages

    def begin_step(self) -> None:
        """A row needs the last page that it finished, and the later ones that it has begun."""
        table = self._table
        rows = np.flatnonzero(table.admission)
        computed = table.computed[rows]
        finished = computed // self._page_size
        begun = np.where(computed == table.length[rows], table.allocated[rows], computed)
        counts = -(-begun // self._page_size) - finished + 1
        needs = table.admission[rows].tobytes(), finished.tobytes(), counts.tobytes()
        if needs == self._needs:  # the allocator's last step goes on
            return
        self._needs = needs
        owners, steps = unroll(counts)
        pages = self._pages(rows[owners], finished[owners] - 1 + steps)
        self._windows.begin_step(pages)
        self._complete(rows, finished - 1)

    def assign(self, spans: Spans) -> np.ndarray:
        """The `window_pages` of `ModelInputs`, for tokens of the step that is being scheduled."""
        each = spans.each()
        numbers = each.positions // self._page_size
        pages = self._pages(each.table_rows[:, None], numbers[:, None] - np.arange(2))
        self._windows.allocate(pages[:, 0])
        return self._windows.of_page[pages]

    def idle_layers(self, spans: Spans) -> np.ndarray | None:
        """The `idle_layers` of `ModelInputs`."""
        if not (spans.positions < self._last_tips[spans.table_rows] - self._cone.window).any():
            return None
        each = spans.each()
        first_tips = self._first_tips[each.table_rows]
        tips = np.where(each.positions < first_tips, first_tips, self._last_tips[each.table_rows])
        return self._cone.idle_layers(tips - each.positions)

    def resume(self, row: int, cached: int) -> int:
        """The position at which a request resumes, when it joins with `cached` tokens."""
        self._needs = ()  # it may have left again by the next step
        size = self._page_size
        length = self._cone.length
        tip = int(self._table.next_logits[row]) // size * size
        pages = self._pages(row, np.arange(cached // size))
        # The contents at each place to resume, of which the start is one.
        contents = np.concatenate([[ALL_LAYERS], self._windows.contents(pages)])
        is_early = np.arange(len(contents)) * size + length <= tip
        count = np.flatnonzero((contents == ALL_LAYERS) | (contents == BELOW_CONE) & is_early)[-1]
        start = int(count) * size
        is_whole = contents[count] == ALL_LAYERS
        has_cone = length and not (is_whole and tip - start <= length)
        can_reach_branch = is_whole or start + length <= cached
        self._last_tips[row] = tip if has_cone else 0
        self._first_tips[row] = cached if has_cone and start < cached and can_reach_branch else 0
        self._windows.allocate(pages[:count][-1:])
        self._windows.favour(pages[:count][-1:])
        self._branches[row] = cached
        return start

    def note_chunk(self, row: int, start: int, stop: int) -> None:
        """Later requests of the same step may resume after the pages that a chunk finishes."""
        size = self._page_size
        counts = np.arange(start // size, stop // size) + 1
        pages = self._pages(row, counts - 1)
        self._windows.allocate(pages)
        self._complete(row, counts - 1)
        is_likely = counts % RESUME_SPACING == 0
        is_likely |= counts == self._branches[row] // size
        is_likely |= counts == (self._table.prompt_length[row] - 1) // size
        self._windows.favour(pages[is_likely])

    def note_end(self, row: int, stop: int) -> None:
        """The request's next turn, or the request itself, resumes after its last whole page."""
        self._windows.favour(self._complete(row, np.array([stop // self._page_size - 1])))
