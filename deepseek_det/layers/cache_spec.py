"""What a layer keeps of each token. The KV pool is built from the layers' specs."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

# The buffers' names. For latent attention the values are the latent, and the keys its rotary part.
VALUES = "values"
KEYS = "keys"
INDEX_KEYS = "index_keys"
INDEX_ROTARY_KEYS = "index_rotary_keys"
GROUP_INPUTS = "group_inputs"
ROUTED_EXPERTS = "routed_experts"


class Extent(NamedTuple):
    """A buffer's rows: those of the window pages, then of the requests, then of the slots."""

    slots_per_row: int = 1  # 0 for no such rows
    per_window_page: int = 0
    per_request: int = 0

    def rows(self, slots: int, window_pages: int, requests: int) -> int:
        """Count the buffer's rows. Each part starts with a share for padding."""
        of_slots = slots // self.slots_per_row + 1 if self.slots_per_row else 0
        of_pages = (window_pages + 1) * self.per_window_page
        return of_pages + (requests + 1) * self.per_request + of_slots


BY_SLOT = Extent()


class BufferSpec(NamedTuple):
    """A tensor [rows, heads, width]."""

    name: str
    heads: int
    width: int
    dtype: torch.dtype
    extent: Extent = BY_SLOT

    @property
    def row_bytes(self) -> int:
        return self.heads * self.width * self.dtype.itemsize


@dataclass(frozen=True)
class CacheSpec:
    """A layer's buffers. With pages of one token, those of one dtype lie side by side."""

    buffers: tuple[BufferSpec, ...]
    window: int = 0  # a query reads this many tokens, its own included; 0 for all
    page: int = 1  # this many tokens take their slots together
    paged_window: int = 0  # the window of a layer that keeps it in window pages

    @property
    def slot_bytes(self) -> int:
        """What each further token costs, rounded up."""
        shares = [(item.row_bytes, item.extent.slots_per_row) for item in self.buffers]
        return math.ceil(sum(size / slots for size, slots in shares if slots))

    def with_buffer(self, buffer: BufferSpec) -> "CacheSpec":
        return replace(self, buffers=(*self.buffers, buffer))
