"""The allocator of window pages, for models with a sliding window.

A page keeps its compressed entries for as long as it is cached. What only the next tokens need, the
window's keys and the last group's inputs, lies in a window page, and there are far fewer of those.
A request can resume after a cached page only while that page still has its window page.
"""

import numpy as np

from deepseek_det_kernels.compressed_format import SHORT_RUN

LONGEST_STEP = 16384  # prompt tokens that the window pages must hold in one step
RESUME_SPACING = 32  # the pool has one spare window page for this many pages

# How much a window page holds of its page's last tokens.
UNFINISHED = 0
BELOW_CONE = 1  # the keys of the layers that every token passes
ALL_LAYERS = 2


def window_page_count(slots: int, requests: int, page_size: int) -> int:
    """Enough window pages that running requests never lack one, with two steps in flight."""
    if page_size == 1:
        return 0
    pages = -(-slots // page_size)
    per_request = 2 + -(-SHORT_RUN // page_size)
    for_steps = 2 * LONGEST_STEP // page_size
    return min(pages, requests * per_request + for_steps + pages // RESUME_SPACING)


class WindowAllocator:
    """Assigns window pages to pages. Both count from 1, and 0 stands for none."""

    def __init__(self, pages: int, count: int) -> None:
        self.of_page = np.zeros(pages + 1, np.int32)
        self._owners = np.zeros(count + 1, np.int32)
        self._contents = np.zeros(count + 1, np.int8)
        self._is_favoured = np.zeros(count + 1, bool)
        self._last_used = np.zeros(count + 1, np.int64)
        self._step = 1

    def begin_step(self, in_use: np.ndarray) -> None:
        """These pages keep their window pages during the step, as do those that get one in it."""
        self._step += 1
        self._last_used[self.of_page[in_use]] = self._step

    def allocate(self, pages: np.ndarray) -> None:
        """Give each page a window page, unless it has one.

        Free ones are taken first and favoured ones last, each kind least recently used first.
        """
        self._last_used[self.of_page[pages]] = self._step
        needy = pages[self.of_page[pages] == 0]
        if not len(needy):
            return
        needy = np.unique(needy)
        idle = np.flatnonzero(self._last_used[1:] < self._step) + 1
        taken = idle[np.lexsort((self._last_used[idle], self._is_favoured[idle]))[: len(needy)]]
        self.free(self._owners[taken])
        self.of_page[needy] = taken
        self._owners[taken] = needy
        self._last_used[taken] = self._step

    def free(self, pages: np.ndarray) -> None:
        window_pages = self.of_page[pages]
        self.of_page[pages] = 0
        for column in (self._owners, self._contents, self._is_favoured, self._last_used):
            column[window_pages] = 0

    def complete(self, pages: np.ndarray, has_all_layers: np.ndarray) -> None:
        """Note that these pages' last tokens are computed, or will be by the current step."""
        contents = np.where(has_all_layers, ALL_LAYERS, BELOW_CONE).astype(np.int8)
        np.maximum.at(self._contents, self.of_page[pages], contents)

    def favour(self, pages: np.ndarray) -> None:
        """Note that a request is likely to resume after these pages."""
        self._is_favoured[self.of_page[pages]] = True

    def contents(self, pages: np.ndarray) -> np.ndarray:
        """How much each page's window page holds."""
        window_pages = self.of_page[pages]
        return np.where(window_pages > 0, self._contents[window_pages], UNFINISHED)
