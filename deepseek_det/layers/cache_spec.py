"""What a layer keeps of each token. The KV pool is built from the layers' specs."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

# The buffers' names. For latent attention the values are the latent, and the keys its rotary part.
VALUES = "values"
KEYS = "keys"
INDEX_KEYS = "index_keys"
INDEX_ROTARY_KEYS = "index_rotary_keys"
ROUTED_EXPERTS = "routed_experts"


class BufferSpec(NamedTuple):
    """A tensor [slots, heads, width]."""

    name: str
    heads: int
    width: int
    dtype: torch.dtype


@dataclass(frozen=True)
class CacheSpec:
    """Buffers of one dtype lie side by side in a slot, in this order."""

    buffers: tuple[BufferSpec, ...]
    window: int = 0  # a query reads this many tokens, its own included; 0 for all

    @property
    def slot_bytes(self) -> int:
        return sum(item.heads * item.width * item.dtype.itemsize for item in self.buffers)

    def with_buffer(self, buffer: BufferSpec) -> "CacheSpec":
        return replace(self, buffers=(*self.buffers, buffer))
