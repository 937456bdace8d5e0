"""The calls into FlashAttention 3. Each gives outputs [queries, heads, dim] and their log-sum-exp [heads, queries]."""

from functools import cache, lru_cache
from typing import NamedTuple

from torch import Tensor

from deepseek_det_kernels.formats import Operands

from ..errors import StartupError
from .backend import concatenated

try:
    from sgl_kernel.flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache
except (ImportError, OSError) as error:  # installed, but built for another torch or CUDA
    raise StartupError(f"--attention-backend fa3: sgl_kernel does not load ({error}); use triton") from error


class Sequences(NamedTuple):
    """Keys that are read where they lie in the pool."""

    page_rows: Tensor  # for each sequence, the row or rows of `pages` that make its page table
    key_counts: Tensor | None  # None when every sequence fills its page table
    query_offsets: Tensor | None  # None for queries [sequences, tokens, heads, dim]
    most_queries: int | None
    causal: bool


class Segments(NamedTuple):
    """The first `number` whole segments of one sequence's latents, for queries [number, tokens, heads, dim]."""

    slots: Tensor  # at least number * length
    number: int
    length: int


class Pager:
    """Gathers each call's page table once a step. It waits for the first layer, so that a graph captures that too."""

    def __init__(self, pages: Tensor, splits: int) -> None:
        self._tables = cache(lambda rows: pages.index_select(0, rows.flatten()).view(len(rows), -1))
        self._splits = splits

    def attend(self, operands: Operands, sequences: Sequences, out: Tensor | None = None) -> tuple[Tensor, Tensor]:
        q, k, qv = (
            (operands.q, operands.k, None) if operands.k_rot is None else (operands.q_rot, operands.k_rot, operands.q)
        )
        out, lse, *_ = flash_attn_with_kvcache(
            q, k[:, None], operands.v[:, None], qv=qv, page_table=self._tables(sequences.page_rows),
            cache_seqlens=sequences.key_counts, cu_seqlens_q=sequences.query_offsets,
            max_seqlen_q=sequences.most_queries, softmax_scale=operands.scale, causal=sequences.causal,
            num_splits=self._splits, return_softmax_lse=True, out=out,
        )  # fmt: skip
        return out, lse


class Copier:
    """Attends to a dense copy of one layer's latents, which FA3 can read through the copy engine.

    For MLA that changes no tile, and so no bit. For grouped queries it would.
    """

    def __init__(self, layer: Operands) -> None:
        pools = [pool for pool in (layer.k_rot, layer.v) if pool is not None]
        self._copies = lru_cache(1)(lambda slots: [pool.index_select(0, slots) for pool in pools])

    def attend(self, operands: Operands, segments: Segments, out: Tensor) -> tuple[Tensor, Tensor]:
        slots, number, length = segments
        k_rot, v = (copy[: number * length].unflatten(0, (number, length)) for copy in self._copies(slots))
        out, lse, *_ = flash_attn_with_kvcache(
            operands.q_rot, k_rot, v, qv=operands.q, softmax_scale=operands.scale, num_splits=1, pack_gqa=False,
            return_softmax_lse=True, out=out,
        )  # fmt: skip
        return out, lse


def attend_expanded(starts: list[Tensor], longest: tuple[int, int], operands: Operands) -> Tensor:
    """Outputs only. `starts` and `longest` are the queries', then the keys'."""
    return flash_attn_varlen_func(
        *concatenated(operands), operands.v, *starts, *longest, softmax_scale=operands.scale, causal=True
    )
