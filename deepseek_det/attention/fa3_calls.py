"""The calls into FlashAttention 3."""

import functools
import logging
from typing import Any, NamedTuple

import torch
from torch import Tensor

from deepseek_det_kernels.attention.gather import gather_latents
from deepseek_det_kernels.attention.merge import Partial
from deepseek_det_kernels.attention.plan import BLOCK_KEYS, TILE_HEADS
from deepseek_det_kernels.formats import Operands

from ..errors import StartupError
from .backend import concatenated

try:
    from sgl_kernel.flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache
except (ImportError, OSError) as error:  # installed, but built for another torch or CUDA
    raise StartupError(
        f"--attention-backend fa3: sgl_kernel does not load ({error}); use triton"
    ) from error


logger = logging.getLogger(__name__)


class Sequences(NamedTuple):
    """Keys that are read where they lie in the pool."""

    page_rows: Tensor  # for each sequence, the row of `pages` that is its page table
    key_counts: Tensor | None = None  # None when every sequence fills its page table
    query_offsets: Tensor | None = None  # None for queries [sequences, tokens, heads, dim]
    most_queries: int | None = None
    causal: bool = False


class Segments(NamedTuple):
    """One sequence's first `number` segments, for queries [number, tokens, heads, dim]."""

    slots: Tensor  # at least number * length
    number: int
    length: int


class Ragged(NamedTuple):
    """Sequences that lie end to end."""

    offsets: Tensor
    longest: int


class Pager:
    """Gathers each call's page table once a step: in the first layer, so that a graph has that."""

    def __init__(self, pages: Tensor, splits: int) -> None:
        self.pages = pages
        self._splits = splits
        self._tables: dict[Tensor, Tensor] = {}

    def _table(self, rows: Tensor, is_sparse: bool) -> Tensor:
        if is_sparse or rows not in self._tables:  # a sparse layer has a page table of its own
            self._tables[rows] = self.pages.index_select(0, rows)
        return self._tables[rows]

    def attend(
        self, operands: Operands, sequences: Sequences, out: Tensor | None = None
    ) -> Partial:
        is_latent = operands.k_rot is not None
        k = operands.k if operands.k_rot is None else operands.k_rot
        out, lse, *_ = flash_attn_with_kvcache(
            operands.q_rot if is_latent else operands.q,
            k[:, None],
            operands.v[:, None],
            qv=operands.q if is_latent else None,
            page_table=self._table(sequences.page_rows, operands.indexed is not None),
            cache_seqlens=sequences.key_counts,
            cu_seqlens_q=sequences.query_offsets,
            max_seqlen_q=sequences.most_queries,
            softmax_scale=operands.scale,
            causal=sequences.causal,
            num_splits=self._splits,
            return_softmax_lse=True,
            out=out,
        )
        return Partial(out, lse)


class Copier:
    """Attends to a dense copy of one layer's latents, which FA3 can read through TMA.

    For MLA that changes no tile, and so no bit. For grouped queries it would.
    """

    def __init__(self, layer: Operands) -> None:
        self._pools = [pool for pool in (layer.k_rot, layer.v) if pool is not None]
        self._slots: Tensor | None = None
        self._copies: list[Tensor] = []

    def attend(self, operands: Operands, segments: Segments, out: Tensor) -> Partial:
        slots, number, length = segments
        if slots is not self._slots:
            self._slots = slots
            self._copies = [pool.index_select(0, slots) for pool in self._pools]
        k_rot, v = (copy[: number * length].unflatten(0, (number, length)) for copy in self._copies)
        out, lse, *_ = flash_attn_with_kvcache(
            operands.q_rot,
            k_rot,
            v,
            qv=operands.q,
            softmax_scale=operands.scale,
            num_splits=1,
            pack_gqa=False,
            return_softmax_lse=True,
            out=out,
        )
        return Partial(out, lse)


def attend_expanded(operands: Operands, queries: Ragged, keys: Ragged) -> Tensor:
    q, k = concatenated(operands)
    return flash_attn_varlen_func(
        q,
        k,
        operands.v,
        queries.offsets,
        keys.offsets,
        queries.longest,
        keys.longest,
        softmax_scale=operands.scale,
        causal=True,
    )


@functools.cache
def own_kernels_have_fa3s_bits(dtype: torch.dtype, device: torch.device) -> bool:
    """Another build of FA3 may sum in another order. FA3 then serves every step itself."""
    from deepseek_det_kernels.hopper.decode import decode
    from deepseek_det_kernels.hopper.prefill import prefill
    from deepseek_det_kernels.hopper.split_decode import split_decode

    sequences = 16
    blocks = 8
    keys = blocks * BLOCK_KEYS
    generator = torch.Generator(device).manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=dtype, device=device)

    def integers(rows: list[Any]) -> Tensor:
        return torch.tensor(rows, dtype=torch.int32, device=device)

    latent, k_rot = random(keys, 1, 576).split([512, 64], 2)
    q = random(sequences, TILE_HEADS, 512)
    operands = Operands(q, latent, latent, 0.1147, random(sequences, TILE_HEADS, 64), k_rot)
    table = integers([list(range(keys))])
    tokens = range(sequences)
    starts = range(0, keys, BLOCK_KEYS)
    split = split_decode(
        operands,
        table,
        blocks=integers([(token, 0, start, BLOCK_KEYS) for token in tokens for start in starts]),
        segments=integers([(token * blocks, 0, 0, keys) for token in tokens]),
    )
    decoded = decode(operands, table, integers([(token, 0, 0, keys) for token in tokens]))
    whole_blocks = integers([(0, start, BLOCK_KEYS) for start in starts])
    copy = gather_latents(latent, k_rot, table, whole_blocks)
    tiles = integers([(token * TILE_HEADS, TILE_HEADS, 0, keys) for token in tokens])
    prefilled = prefill(operands, copy, tiles, most_kept=0, out=torch.empty_like(q))
    one_each = Sequences(
        page_rows=integers([0] * sequences),
        key_counts=integers([keys] * sequences),
        query_offsets=integers(list(range(sequences + 1))),
        most_queries=1,
    )
    theirs = Pager(table, splits=1).attend(operands, one_each)
    is_same = all(map(torch.equal, (*split, *decoded, prefilled), (*theirs, *theirs, theirs.out)))
    if not is_same:
        logger.warning("This build of FA3 sums in another order, so attention is slower")
    return is_same
