"""A radix cache of whole pages, and the window pages that some of them have.

A page holds its groups' entries for as long as it is cached. What only the next tokens need, the
window's keys and the last group's inputs, lies in a window page, of which there are far fewer. A
request can resume behind a cached page only while that has its window page.
"""

import numpy as np

from deepseek_det_kernels.compressed_format import SHORT_RUN

from .radix_cache import Match, Node, RadixCache

LONGEST_STEP = 16384  # tokens of prompts
RESUME_SPACING = 32  # the pool has a spare window page for this many pages


def window_page_count(slots: int, requests: int, page: int) -> int:
    """So many that running requests never lack one, with two steps in flight."""
    if page == 1:
        return 0
    pages = -(-slots // page)
    per_request = 2 + -(-SHORT_RUN // page)
    return min(pages, requests * per_request + 2 * LONGEST_STEP // page + pages // RESUME_SPACING)


class WindowPages:
    """Lends window pages to pages. Both count from 1, and 0 stands for none."""

    def __init__(self, pages: int, count: int) -> None:
        self.of_page = np.zeros(pages + 1, np.int32)
        self._owners = np.zeros(count + 1, np.int32)
        self._is_whole = np.zeros(count + 1, bool)
        self._is_favoured = np.zeros(count + 1, bool)
        self._last_used = np.zeros(count + 1, np.int64)
        self._step = 1

    def begin_step(self, in_use: np.ndarray) -> None:
        """These pages keep their window pages through the step, as do those that it lends to."""
        self._step += 1
        self._last_used[self.of_page[in_use]] = self._step

    def lend(self, pages: np.ndarray) -> None:
        """Free ones go first, then those not favoured, each kind by the longest disuse."""
        self._last_used[self.of_page[pages]] = self._step
        needy = pages[self.of_page[pages] == 0]
        if not len(needy):
            return
        needy = np.unique(needy)
        idle = np.flatnonzero(self._last_used[1:] < self._step) + 1
        taken = idle[np.lexsort((self._last_used[idle], self._is_favoured[idle]))[: len(needy)]]
        self.take_back(self._owners[taken])
        self.of_page[needy] = taken
        self._owners[taken] = needy
        self._last_used[taken] = self._step

    def take_back(self, pages: np.ndarray) -> None:
        lent = self.of_page[pages]
        self.of_page[pages] = 0
        for column in (self._owners, self._is_whole, self._is_favoured, self._last_used):
            column[lent] = 0

    def complete(self, pages: np.ndarray) -> None:
        """Their last tokens have been computed, or will be by the step being scheduled."""
        self._is_whole[self.of_page[pages]] = True

    def favour(self, pages: np.ndarray) -> None:
        """A request is likely to resume behind these."""
        self._is_favoured[self.of_page[pages]] = True

    def resumable(self, pages: np.ndarray) -> int:
        """How many of a prefix's pages need not be computed again."""
        lent = self.of_page[pages]
        return int(np.flatnonzero(self._is_whole[lent] & (lent > 0)).max(initial=-1)) + 1


class PagedCache(RadixCache):
    """It is asked in tokens and slots, and its tree has a page wherever the base has a token."""

    def __init__(self, capacity: int, enabled: bool, page: int, requests: int) -> None:
        super().__init__(capacity // page, enabled)
        self.page = page
        self.capacity = capacity // page * page
        self.windows = WindowPages(capacity // page, window_page_count(capacity, requests, page))

    @property
    def available(self) -> int:
        return super().available * self.page

    def pages_of(self, slots: np.ndarray) -> np.ndarray:
        return (slots + self.page - 1) // self.page

    def _slots_of(self, pages: np.ndarray) -> np.ndarray:
        return ((pages[:, None] - 1) * self.page + np.arange(1, self.page + 1)).ravel()

    def _as_keys(self, tokens: np.ndarray) -> np.ndarray:
        """The bytes of each whole page."""
        whole = np.ascontiguousarray(tokens[: len(tokens) // self.page * self.page], np.int32)
        return whole.view(f"V{4 * self.page}") if len(whole) else whole

    def allocate(self, count: int) -> np.ndarray:
        """For tokens that start a page. The rest of their last page is theirs too."""
        return self._slots_of(super().allocate(-(-count // self.page)))[:count]

    def free(self, slots: np.ndarray) -> None:
        """A page goes with its first slot."""
        self._put_back(self.pages_of(slots[(slots - 1) % self.page == 0]))

    def _put_back(self, slots: np.ndarray) -> None:
        self.windows.take_back(slots)
        super()._put_back(slots)

    def acquire(self, tokens: np.ndarray) -> Match:
        node, pages = super().acquire(self._as_keys(tokens))
        return Match(node, self._slots_of(pages))

    def extend(self, node: Node, tokens: np.ndarray, slots: np.ndarray) -> Node | None:
        """For whole pages."""
        return super().extend(node, self._as_keys(tokens), self.pages_of(slots[:: self.page]))

    def leaked(self) -> int:
        return super().leaked() * self.page
