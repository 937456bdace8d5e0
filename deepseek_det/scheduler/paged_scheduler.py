"""The same policy, for a cache whose slots come in pages and whose requests need window pages.

A request takes every cached page of its prefix, but starts behind the last that has a window page.
From there on it writes the cached entries again, with the bits that they have.
"""

from dataclasses import replace

import numpy as np

from deepseek_det_kernels.attention.plan import Spans, unroll
from deepseek_det_kernels.compressed_format import SHORT_RUN

from ..cache.paged_cache import LONGEST_STEP, RESUME_SPACING, PagedCache
from ..cache.radix_cache import RadixCache
from .batch import Batch, CachedPrefix, Chunk
from .request_table import RequestTable, Sequence
from .scheduler import Drafting, Scheduler


class PagedScheduler(Scheduler):
    cache: PagedCache

    def __init__(self, cache: PagedCache, table: RequestTable, chunk_size: int) -> None:
        super().__init__(
            cache, table, chunk_size if 0 < chunk_size < LONGEST_STEP else LONGEST_STEP
        )
        self._page = cache.page
        self._windows = cache.windows
        self._branches = np.zeros_like(table.length)  # where each row's prompt left the tree

    def _pages(self, rows: np.ndarray | int, places: np.ndarray) -> np.ndarray:
        """Each row's page at that place in its sequence; 0 before the first."""
        slots = self.table.slots[rows, np.maximum(places, 0) * self._page]
        return self.cache.pages_of(slots) * (places >= 0)

    def schedule(self, drafting: Drafting | None = None) -> Batch | None:
        self._begin_step()
        batch = super().schedule(drafting)
        if batch is None:
            return None
        window_pages = self.window_pages(batch.inputs.spans)
        return replace(batch, inputs=replace(batch.inputs, window_pages=window_pages))

    def _begin_step(self) -> None:
        """A row needs the last page that it finished, and those after it that it has begun."""
        table = self.table
        rows = np.flatnonzero(table.admission)
        computed = table.computed[rows]
        finished = computed // self._page
        begun = np.where(computed == table.length[rows], table.allocated[rows], computed)
        owners, steps = unroll(-(-begun // self._page) - finished + 1)
        pages = self._pages(rows[owners], finished[owners] - 1 + steps)
        self._windows.begin_step(pages)
        self._windows.complete(pages[steps == 0])

    def window_pages(self, spans: Spans) -> np.ndarray:
        each = spans.each()
        places = each.positions // self._page
        pages = self._pages(each.table_rows[:, None], places[:, None] - np.arange(2))
        self._windows.lend(pages[:, 0])
        return self._windows.of_page[pages]

    def _slots_to_grow(self, rows: np.ndarray) -> int:
        return int((self.table.allocated[rows] % self._page == 0).sum()) * self._page

    def _give_slots(self, rows: np.ndarray, positions: np.ndarray) -> None:
        slots = self.table.slots
        steps = positions % self._page
        is_first = steps == 0
        if count := int(is_first.sum()):
            fresh = self.cache.allocate(count * self._page)
            slots[rows[is_first], positions[is_first]] = fresh[:: self._page]
        slots[rows, positions] = slots[rows, positions - steps] + steps

    def _room_for_drafts(self, rows: np.ndarray, is_last_use: bool = False) -> np.ndarray:
        """Only a short run can be taken back."""
        share = self.cache.available // self._page // len(rows) * self._page
        room = share + -self.table.allocated[rows] % self._page
        return room if is_last_use else np.minimum(room, SHORT_RUN - 1)

    def _next_chunk(self, row: int, most: int) -> Chunk:
        """Later requests of this step may resume behind the pages that the chunk finishes."""
        chunk = super()._next_chunk(row, most)
        start = self.table.computed[row]
        places = np.arange(start // self._page, (start + chunk.known) // self._page)
        pages = self._pages(row, places)
        self._windows.lend(pages)
        self._windows.complete(pages)
        counts = places + 1
        is_likely = counts % RESUME_SPACING == 0
        is_likely |= counts == self._branches[row] // self._page
        is_likely |= counts == (self.table.prompt_length[row] - 1) // self._page
        self._windows.favour(pages[is_likely])
        return chunk

    def _share(self, sequence: Sequence, stop: int) -> None:
        super()._share(sequence, stop // self._page * self._page)

    def _admit(self) -> CachedPrefix | None:
        prefix = super()._admit()
        if prefix is None:
            return None
        row = prefix.table_row
        pages = self.cache.pages_of(prefix.slots[:: self._page])
        pages = pages[: self._windows.resumable(pages)]
        self._windows.lend(pages[-1:])
        self._windows.favour(pages[-1:])
        self._branches[row] = len(prefix.slots)
        self.table.computed[row] = len(pages) * self._page
        sequence = self.table.sequences[row]
        if not sequence.retractions:
            sequence.cached_tokens = len(pages) * self._page
        return prefix

    def _stop_running(self, sequence: Sequence) -> None:
        """The request's next turn, or the request itself, resumes behind its last whole page."""
        row = sequence.row
        valid = min(self.table.computed[row], self.table.known[row])
        last = self._pages(row, np.array([valid // self._page - 1]))
        self._windows.complete(last)
        self._windows.favour(last)
        super()._stop_running(sequence)


def make_scheduler(
    table: RequestTable, capacity: int, page: int, chunk_size: int, shares_prefixes: bool
) -> Scheduler:
    if page == 1:
        return Scheduler(RadixCache(capacity, shares_prefixes), table, chunk_size)
    cache = PagedCache(capacity, shares_prefixes, page, requests=len(table.free_rows))
    return PagedScheduler(cache, table, chunk_size)
