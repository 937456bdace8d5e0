"""The KV cache's memory. Slot 0, window page 0 and table row 0 belong to padding."""

from collections.abc import Sequence

import torch
from torch import Tensor

from deepseek_det_kernels.formats import Operands

from ..attention.backend import table_width
from ..layers.cache_spec import BY_SLOT, KEYS, ROUTED_EXPERTS, VALUES, CacheSpec
from .windows import window_page_count

TOKEN_ID = torch.int32


class LayerCache:
    """One layer's buffers by name, each [rows, heads, width]."""

    def __init__(
        self,
        spec: CacheSpec,
        slots: int,
        device: torch.device,
        requests: int = 0,
        window_pages: int = 0,
    ) -> None:
        self.spec = spec
        self.window_pages = window_pages or window_page_count(slots, requests, spec.page)
        self.buffers: dict[str, Tensor] = {}
        by_slot = [item for item in spec.buffers if item.extent == BY_SLOT and spec.page == 1]
        for dtype in dict.fromkeys(item.dtype for item in by_slot):
            items = [item for item in by_slot if item.dtype == dtype]
            widths = [item.heads * item.width for item in items]
            memory = torch.empty(slots + 1, sum(widths), dtype=dtype, device=device)
            memory[0] = 0
            for item, part in zip(items, memory.split(widths, 1), strict=True):
                self.buffers[item.name] = part.unflatten(1, (item.heads, item.width))
        for name, heads, width, dtype, extent in spec.buffers:
            if name not in self.buffers:
                rows = extent.rows(slots, self.window_pages, requests)
                self.buffers[name] = torch.empty(rows, heads, width, dtype=dtype, device=device)

    def matrix(self, name: str) -> Tensor:
        """A buffer of one head."""
        return self.buffers[name][:, 0]

    @property
    def keys(self) -> Tensor:
        return self.buffers[KEYS]

    @property
    def values(self) -> Tensor:
        return self.buffers[VALUES]


def paged_operands(
    q: Tensor,
    q_rot: Tensor | None,
    keys: Tensor,
    values: Tensor,
    sinks: Tensor | None,
    scale: float,
    window: int,
) -> Operands:
    """Gather the operands of attention. With `q_rot` it is latent: the values are its keys too."""
    if q_rot is None:
        return Operands(q, keys, values, scale, window=window, sinks=sinks)
    return Operands(q, values, values, scale, q_rot=q_rot, k_rot=keys)


def pool_bytes(specs: Sequence[CacheSpec], slots: int, requests: int) -> int:
    """The size of a pool, without its page table."""
    window_pages = window_page_count(slots, requests, specs[0].page)
    buffers = [item for spec in specs for item in spec.buffers]
    sizes = [item.row_bytes * item.extent.rows(slots, window_pages, requests) for item in buffers]
    return sum(sizes) + TOKEN_ID.itemsize * (slots + 1)


class KvPool:
    """A slot means the same token in every buffer of every layer."""

    def __init__(
        self,
        specs: Sequence[CacheSpec],
        slots: int,
        rows: int,
        positions: int,
        device: torch.device,
        table: Tensor | None = None,
    ) -> None:
        self.page = specs[0].page
        self.layers = [LayerCache(spec, slots, device, rows) for spec in specs]
        # The sampler reads a request's earlier tokens here, so that no step uploads them.
        self.token_ids = torch.zeros(slots + 1, dtype=TOKEN_ID, device=device)
        # The page table: by table row and position, a token's slot.
        if table is None:
            table = torch.zeros(rows + 1, table_width(positions), dtype=torch.int32, device=device)
        self.table = table

    def routed_experts(self, slots: Tensor) -> Tensor:
        """The experts that these slots' tokens picked, as [slots, expert layers, top_k]."""
        kept = [layer.buffers.get(ROUTED_EXPERTS) for layer in self.layers]
        return torch.cat([experts[slots] for experts in kept if experts is not None], 1)
