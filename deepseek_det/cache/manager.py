"""Decides who owns each page of the KV pool: nobody, a request, or the radix tree.

A page is `page_size` consecutive slots, and most models have a page size of 1. Pages and slots both
count from 1, as number 0 takes the writes of padding. A running request's slots look like this:

    | shared, in the radix tree | its own, computed | its own, for drafts | rest of the page |
"""

from typing import NamedTuple

import numpy as np

from .radix_tree import Node, RadixTree
from .windows import WindowAllocator, window_page_count


class Prefix(NamedTuple):
    """A cached prefix: its last node in the tree, and the slots of all its tokens."""

    node: Node
    slots: np.ndarray


class CacheManager:
    def __init__(
        self, capacity: int, page_size: int = 1, requests: int = 0, shares_prefixes: bool = True
    ) -> None:
        pages = capacity // page_size
        self.capacity = pages * page_size
        self.page_size = page_size
        self.tree = RadixTree()
        self.windows: WindowAllocator | None = None
        if window_pages := window_page_count(capacity, requests, page_size):
            self.windows = WindowAllocator(pages, window_pages)
        self._shares_prefixes = shares_prefixes
        self._free = np.arange(1, pages + 1, dtype=np.int32)  # a stack
        self._free_count = pages

    @property
    def available(self) -> int:
        """The slots that are free, or can be evicted."""
        return (self._free_count + self.tree.idle_count) * self.page_size

    def pages_of(self, slots: np.ndarray) -> np.ndarray:
        return (slots + (self.page_size - 1)) // self.page_size

    def _slots_of(self, pages: np.ndarray) -> np.ndarray:
        size = self.page_size
        return (pages[:, None] * size + np.arange(1 - size, 1, dtype=np.int32)).ravel()

    def _by_page(self, tokens: np.ndarray) -> np.ndarray:
        """The tokens of each whole page."""
        size = self.page_size
        return tokens[: len(tokens) // size * size].reshape(-1, size)

    def allocate(self, count: int) -> np.ndarray:
        """Slots for tokens that start a page. The rest of their last page is the caller's too."""
        pages = -(-count // self.page_size)
        if pages > self._free_count:
            self._put_back(self.tree.evict(pages - self._free_count))
        self._free_count -= pages
        return self._slots_of(self._free[self._free_count : self._free_count + pages])[:count]

    def free(self, slots: np.ndarray) -> None:
        """A page is freed together with its first slot."""
        self._put_back(self.pages_of(slots[(slots - 1) % self.page_size == 0]))

    def _put_back(self, pages: np.ndarray) -> None:
        if self.windows:
            self.windows.free(pages)
        self._free[self._free_count : self._free_count + len(pages)] = pages
        self._free_count += len(pages)

    def acquire(self, tokens: np.ndarray, salt: str = "") -> Prefix:
        """Hold the longest cached prefix of `tokens`, until `release`."""
        node, pages = self.tree.acquire(self._by_page(tokens), salt)
        return Prefix(node, self._slots_of(pages))

    def share(
        self, node: Node, tokens: np.ndarray, slots: np.ndarray, salt: str = ""
    ) -> Node | None:
        """Offer the tree the whole pages that follow a held node.

        Returns the node that is held instead, or None if the slots stay the caller's.
        """
        by_page = self._by_page(tokens)
        if not (self._shares_prefixes and len(by_page)):
            return None
        return self.tree.extend(node, by_page, self.pages_of(self._by_page(slots)[:, 0]), salt)

    def release(self, node: Node) -> None:
        self.tree.release(node)

    def flush(self) -> None:
        self._put_back(self.tree.evict(self.tree.idle_count))

    def leaked(self) -> int:
        """Count the slots that are lost, held or owned twice. No request may be running."""
        owned = np.concatenate([self._free[: self._free_count], self.tree.idle_pages()])
        owners = np.bincount(owned, minlength=len(self._free) + 1)[1:]
        return int(np.abs(owners - 1).sum()) * self.page_size
