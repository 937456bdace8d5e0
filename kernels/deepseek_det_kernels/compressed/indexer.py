"""Each token scores the entries before it, and keeps the best.

Reduction order: a score is the sum over heads of weight * relu(q . k), in float32. One program
takes one token and one block of entries at a time, in one tile shape whatever the step, so every
sum has one order. The choice is `attention/indexer.py`'s.
"""

from typing import cast

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..attention.indexer import choose_best
from ..compressed_format import CompressedLayer, Compression, IndexRows, Places
from ..launch import ceil_div, chip_of, launch, power_of_two
from ..primitives import await_inputs
from .rows import FP4_RUN, PLACE_FIELDS, POSITION, TABLE_ROW, from_fp4, powers

ENTRY_BLOCK = 64  # part of the numerics, as are the warps
PROGRAMS_PER_PROCESSOR = 8  # among which a small step's entries are shared
SCORE_ELEMENTS = 2**26  # held at a time
ALIGNED_TOKENS = 16  # a slab starts at a multiple, so that the same kernels serve every slab


@triton.jit(do_not_specialize=["width", "table_stride"])
def _score_entries_kernel(
    q_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    places_ptr: tl.tensor,
    table_ptr: tl.tensor,
    ranks_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    width: int,
    table_stride: int,
    WEIGHTS_STRIDE: tl.constexpr,
    RATIO: tl.constexpr,
    TOP_K: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Writes what `choose_best` reads."""
    await_inputs(PDL)
    dtype: tl.constexpr = q_ptr.dtype.element_ty
    token = tl.program_id(0).to(tl.int64)
    first = tl.program_id(1) * BLOCK_N
    row = tl.load(places_ptr + token * PLACE_FIELDS + TABLE_ROW)
    count = (tl.load(places_ptr + token * PLACE_FIELDS + POSITION) + 1) // RATIO
    if first == 0:
        tl.store(rows_ptr + token, row)
        tl.store(counts_ptr + token, count)
    if (count <= TOP_K) | (first >= count):
        return
    slots_ptr = table_ptr + row.to(tl.int64) * table_stride + RATIO - 1
    heads = tl.arange(0, BLOCK_H)
    dims = tl.arange(0, BLOCK_D)[None, :]
    q_ptrs = q_ptr + (token * HEADS + heads[:, None]) * DIM + dims
    q = tl.load(q_ptrs, (heads[:, None] < HEADS) & (dims < DIM), 0.0)
    if scales_ptr is not None:  # a byte's halves meet the even and the odd columns
        q_even, q_odd = tl.split(tl.reshape(q, (BLOCK_H, DIM // 2, 2)))
    weights = tl.load(weights_ptr + token * WEIGHTS_STRIDE + heads, heads < HEADS, 0.0)
    for start in range(first, count, tl.num_programs(1) * BLOCK_N):
        groups = start + tl.arange(0, BLOCK_N)
        slots = tl.load(slots_ptr + tl.minimum(groups, count - 1) * RATIO)
        entries = (slots // RATIO).to(tl.int64)[:, None]
        if scales_ptr is None:
            k = tl.load(keys_ptr + entries * DIM + dims, dims < DIM, 0.0)
            products = tl.dot(k, tl.trans(q), input_precision="ieee")
        else:
            RUNS: tl.constexpr = DIM // FP4_RUN
            packed = tl.load(keys_ptr + entries * (DIM // 2) + tl.arange(0, DIM // 2)[None, :])
            codes = tl.reshape(packed, (BLOCK_N, RUNS, FP4_RUN // 2)).to(tl.int32)
            scales = tl.load(scales_ptr + entries * RUNS + tl.arange(0, RUNS)[None, :])
            factors = powers(scales)[:, :, None]
            even = tl.reshape((from_fp4(codes) * factors).to(dtype), packed.shape)
            odd = tl.reshape((from_fp4(codes >> 4) * factors).to(dtype), packed.shape)
            products = tl.dot(even, tl.trans(q_even), input_precision="ieee")
            products = tl.dot(odd, tl.trans(q_odd), products, input_precision="ieee")
        scores = tl.sum(tl.where(products < 0, 0.0, products) * weights[None, :], 1)
        bits = tl.where(scores == 0, 0, scores.to(tl.int32, bitcast=True))  # -0 ties with 0
        ranks = tl.where(scores == scores, bits ^ (bits >> 31 | -(2**31)), -1)
        tl.store(ranks_ptr + token * width + groups, ranks, groups < count)


def choose_entries(index_q: Tensor, layer: CompressedLayer, places: Places) -> Tensor:
    """[tokens, top_k]: the last slots of each token's best groups, by position."""
    compression = cast(Compression, layer.compression)
    ratio = compression.ratio
    tokens, heads, dim = index_q.shape
    table = places.table
    weights = compression.inputs[:, compression.kept.shape[1] :]
    width = max(places.longest // ratio, 1)
    size = ceil_div(SCORE_ELEMENTS // width, ALIGNED_TOKENS) * ALIGNED_TOKENS
    chosen = table.new_empty(tokens, layer.top_k)
    ranks = torch.empty(min(size, tokens), width, dtype=torch.int32, device=table.device)
    programs = PROGRAMS_PER_PROCESSOR * chip_of(table.device).processors
    for start in range(0, tokens, size):
        own = slice(start, start + size)
        count = min(size, tokens - start)
        rows = table.new_empty(count)
        counts = table.new_empty(count)
        launch(
            _score_entries_kernel,
            (count, min(ceil_div(programs, count), ceil_div(width, ENTRY_BLOCK))),
            index_q[own],
            weights[own],
            *cast(IndexRows, layer.index_keys),
            places.tokens[own],
            table,
            ranks,
            rows,
            counts,
            width,
            table.stride(0),
            weights.stride(0),
            ratio,
            layer.top_k,
            heads,
            dim,
            power_of_two(heads, 16),
            power_of_two(dim, 16),
            ENTRY_BLOCK,
            num_warps=4,
            num_stages=3 if index_q.itemsize < 4 else 1,
        )
        choose_best(ranks, table[:, ratio - 1 :: ratio], rows, counts, chosen[own])
    return chosen
