"""Gives running requests their KV slots, and takes them back."""

import numpy as np

from deepseek_det_kernels.attention.plan import Spans, unroll
from deepseek_det_kernels.compressed_format import SHORT_RUN

from ..cache.cone import Cone
from ..cache.manager import CacheManager
from .batch import CachedPrefix
from .request_table import RequestTable, Sequence
from .windows import WindowPlanner


class RequestSlots:
    def __init__(self, table: RequestTable, cache: CacheManager, cone: Cone) -> None:
        self._table = table
        self._cache = cache
        self.windows = WindowPlanner(table, cache, cache.windows, cone) if cache.windows else None

    def window_pages(self, spans: Spans) -> np.ndarray | None:
        return self.windows.assign(spans) if self.windows else None

    def admit(self, sequence: Sequence, headroom: int) -> CachedPrefix | None:
        """Give the sequence a row and slots for its tokens, if `headroom` slots are then left."""
        cache = self._cache
        prefix = cache.acquire(sequence.tokens[: sequence.next_logits], sequence.request.cache_salt)
        cached = len(prefix.slots)
        needed = len(sequence.tokens) - cached
        if needed + headroom > cache.available:
            cache.release(prefix.node)
            return None
        sequence.node = prefix.node
        sequence.shared = cached
        row = self._table.join(sequence, prefix.slots, cache.allocate(needed))
        if self.windows:
            self._table.computed[row] = self.windows.resume(row, cached)
        return CachedPrefix(row, prefix.slots)

    def can_grow(self, rows: np.ndarray) -> bool:
        """Whether each row can have one more slot."""
        size = self._cache.page_size
        new_pages = int(np.count_nonzero(self._table.allocated[rows] % size == 0))
        return new_pages * size <= self._cache.available

    def room_for_drafts(self, rows: np.ndarray, can_be_rejected: bool = True) -> np.ndarray:
        """The most drafts that each row may have, if the rows share the available slots."""
        size = self._cache.page_size
        share = self._cache.available // size // len(rows) * size
        room = share + -self._table.allocated[rows] % size
        if self.windows and can_be_rejected:  # a longer run overwrites what a rejection would need
            return np.minimum(room, SHORT_RUN - 1)
        return room

    def grow(self, rows: np.ndarray, counts: np.ndarray | None = None) -> None:
        """Give each row slots for its next `counts` positions, or for one."""
        table = self._table
        size = self._cache.page_size
        positions = table.allocated[rows]
        table.allocated[rows] += 1 if counts is None else counts
        if counts is not None:
            owners, steps = unroll(counts)
            rows = rows[owners]
            positions = positions[owners] + steps
        offsets = positions % size
        (firsts,) = (offsets == 0).nonzero()
        if len(firsts):
            fresh = self._cache.allocate(len(firsts) * size)
            table.slots[rows[firsts], positions[firsts]] = fresh[::size]
        if len(firsts) < len(rows):
            table.slots[rows, positions] = table.slots[rows, positions - offsets] + offsets

    def shrink(self, rows: np.ndarray, stops: np.ndarray) -> None:
        """Free each row's slots from that position on."""
        table = self._table
        size = self._cache.page_size
        kept_pages = -(-stops // size)
        spare_pages = -(-table.allocated[rows] // size) - kept_pages
        table.allocated[rows] = stops
        if np.count_nonzero(spare_pages):
            owners, steps = unroll(spare_pages)
            self._cache.free(table.slots[rows[owners], (kept_pages[owners] + steps) * size])

    def share(self, sequence: Sequence, stop: int) -> None:
        """Put the sequence's whole pages before `stop` in the radix tree."""
        table = self._table
        cells = sequence.row, slice(sequence.shared, stop)
        salt = sequence.request.cache_salt
        if node := self._cache.share(sequence.node, table.tokens[cells], table.slots[cells], salt):
            sequence.node = node
            sequence.shared += node.tokens.size

    def release(self, sequence: Sequence) -> None:
        """Leave what the sequence computed in the tree, and free its other slots and its row.

        A step in flight may still write to those slots. Their next owner comes after that step.
        """
        table = self._table
        cache = self._cache
        row = sequence.row
        slots = table.slots[row, : table.allocated[row]]
        computed = int(min(table.computed[row], table.known[row]))
        if self.windows:
            self.windows.note_end(row, computed)
        valid = max(computed, sequence.shared)
        held = sequence.node
        prefix = cache.acquire(table.tokens[row, :valid], sequence.request.cache_salt)
        cache.free(slots[sequence.shared : len(prefix.slots)])  # another request computed them too
        sequence.node = prefix.node
        sequence.shared = len(prefix.slots)
        self.share(sequence, valid)
        cache.free(slots[sequence.shared :])
        cache.release(held)
        cache.release(sequence.node)
        sequence.node = cache.tree.root
        table.leave(sequence)
