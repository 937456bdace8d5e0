"""Each token scores the entries before it, and keeps the best.

Reduction order: that of `attention/indexer.py`. A block of entries has the score of its best, and a
token's last block is always a candidate.
"""

from typing import cast

import triton
import triton.language as tl
from torch import Tensor

from ..attention.choice import Candidates, aligned_width, choose_best, listed_position
from ..attention.indexer import own_tokens, query_rows, ranks_of, tokens_per_program
from ..compressed_format import Entries, KeyRows, Places, Selection
from ..launch import ceil_div, chip_of, launch, power_of_two
from ..primitives import await_inputs
from .rows import FP4_RUN, PLACE_FIELDS, POSITION, TABLE_ROW, from_fp4, powers

ENTRY_BLOCK = 64  # part of the numerics, as are the warps
PROGRAMS_PER_PROCESSOR = 8  # among which a small step's entries are shared
SCORE_ELEMENTS = 2**26  # held at a time
ALIGNED_TOKENS = 16  # a slab starts at a multiple, so that the same kernels serve every slab


@triton.jit
def _index_keys(
    keys_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    entries: tl.tensor,
    dtype: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tl.tuple:
    """The entries' index keys: whole, or from FP4 as their even and their odd columns."""
    entries = entries.to(tl.int64)[:, None]
    if scales_ptr is None:
        dims = tl.arange(0, BLOCK_D)[None, :]
        return (tl.load(keys_ptr + entries * DIM + dims, dims < DIM, 0.0),)
    else:
        RUNS: tl.constexpr = DIM // FP4_RUN
        packed = tl.load(keys_ptr + entries * (DIM // 2) + tl.arange(0, DIM // 2)[None, :])
        codes = tl.reshape(packed, (entries.shape[0], RUNS, FP4_RUN // 2)).to(tl.int32)
        scales = tl.load(scales_ptr + entries * RUNS + tl.arange(0, RUNS)[None, :])
        factors = powers(scales)[:, :, None]
        even = tl.reshape((from_fp4(codes) * factors).to(dtype), packed.shape)
        odd = tl.reshape((from_fp4(codes >> 4) * factors).to(dtype), packed.shape)
        return even, odd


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
    candidates_ptr: tl.tensor,  # the blocks to score, if not all
    block_ranks_ptr: tl.tensor,  # with the next, if blocks are to be chosen
    block_counts_ptr: tl.tensor,
    width: int,
    table_stride: int,
    BLOCK_SIZE: tl.constexpr,
    TOP_BLOCKS: tl.constexpr,
    WEIGHTS_STRIDE: tl.constexpr,
    RATIO: tl.constexpr,
    TOP_K: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_N: tl.constexpr,
    TOKENS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Writes what `choose_best` reads."""
    await_inputs(PDL)
    dtype: tl.constexpr = q_ptr.dtype.element_ty
    token = tl.program_id(0).to(tl.int64)
    first = tl.program_id(1) * BLOCK_N
    members = own_tokens(places_ptr + TABLE_ROW, PLACE_FIELDS, TOKENS)
    row = tl.load(places_ptr + token * PLACE_FIELDS + TABLE_ROW)
    member = tl.arange(0, TOKENS)[None, :]
    tokens = token + member
    is_member = member < members
    counts = (tl.load(places_ptr + tokens * PLACE_FIELDS + POSITION, is_member, -1) + 1) // RATIO
    if candidates_ptr is not None:  # only the last block may be short
        counts = tl.minimum(counts, (TOP_BLOCKS - 1) * BLOCK_SIZE + (counts - 1) % BLOCK_SIZE + 1)
    if first == 0:
        tl.store(rows_ptr + tokens, row, is_member)
        tl.store(counts_ptr + tokens, counts, is_member)
        if block_counts_ptr is not None:
            tl.store(block_counts_ptr + tokens, tl.cdiv(counts, BLOCK_SIZE), is_member)
    most = tl.max(counts)
    if (most <= TOP_K) | (first >= most):
        return
    if candidates_ptr is not None:
        candidates_ptr += token * TOP_BLOCKS
    slots_ptr = table_ptr + row.to(tl.int64) * table_stride + RATIO - 1
    own, heads = query_rows(members, BLOCK_H, TOKENS)
    dims = tl.arange(0, BLOCK_D)[None, :]
    q_ptrs = q_ptr + (own * HEADS + heads)[:, None] * DIM + dims
    queries = (tl.load(q_ptrs, (heads[:, None] < HEADS) & (dims < DIM), 0.0),)
    if scales_ptr is not None:  # a byte's halves meet the even and the odd columns
        queries = tl.split(tl.reshape(queries[0], (TOKENS * BLOCK_H, DIM // 2, 2)))
    weights = tl.load(weights_ptr + own * WEIGHTS_STRIDE + heads, heads < HEADS, 0.0)
    for start in range(first, most, tl.num_programs(1) * BLOCK_N):
        groups = start + tl.arange(0, BLOCK_N)
        listed = listed_position(tl.minimum(groups, most - 1), candidates_ptr, BLOCK_SIZE)
        slots = tl.load(slots_ptr + listed * RATIO)
        keys = _index_keys(keys_ptr, scales_ptr, slots // RATIO, dtype, DIM, BLOCK_D)
        products = tl.zeros((BLOCK_N, TOKENS * BLOCK_H), tl.float32)
        for part in tl.static_range(len(keys)):
            products = tl.dot(keys[part], tl.trans(queries[part]), products, input_precision="ieee")
        ranks = ranks_of(products, weights, TOKENS)
        tl.store(ranks_ptr + tokens * width + groups[:, None], ranks, groups[:, None] < counts)
        if block_ranks_ptr is not None:
            BLOCKS: tl.constexpr = BLOCK_N // BLOCK_SIZE
            blocks = start // BLOCK_SIZE + tl.arange(0, BLOCKS)[:, None]
            last = tl.cdiv(counts, BLOCK_SIZE) - 1
            best = tl.max(tl.reshape(ranks ^ -(2**31), (BLOCKS, BLOCK_SIZE, TOKENS)), 1) ^ -(2**31)
            targets = block_ranks_ptr + tokens * tl.cdiv(width, BLOCK_SIZE) + blocks
            tl.store(targets, tl.where(blocks == last, -1, best), blocks <= last)


def choose_entries(
    index_q: Tensor, weights: Tensor, entries: Entries, selection: Selection, places: Places
) -> Entries:
    """Choose each token's entries, with the heads' float32 `weights` [tokens, heads]."""
    ratio = entries.ratio
    keys = cast(KeyRows, entries.index_keys)
    top_k, block_size, top_blocks = selection
    tokens, heads, dim = index_q.shape
    table = places.table
    width = max(places.longest // ratio, 1)
    listed = entries.candidates if selection.reads_candidates else None
    if listed is not None:
        width = min(width, listed.shape[1] * block_size)
    width = aligned_width(width, block_size if top_blocks else 1)
    size = ceil_div(SCORE_ELEMENTS // width, ALIGNED_TOKENS) * ALIGNED_TOKENS
    chosen = table.new_empty(tokens, top_k)
    picked = table.new_empty(tokens, top_blocks) if top_blocks else None
    ranks = table.new_empty(min(size, tokens), width)
    # Each token has its own candidates, so those cannot be shared.
    sharing = tokens_per_program(index_q) if listed is None else 1
    programs = PROGRAMS_PER_PROCESSOR * chip_of(table.device).processors * sharing
    for start in range(0, tokens, size):
        own = slice(start, start + size)
        count = min(size, tokens - start)
        rows = table.new_empty(count)
        counts = table.new_empty(count)
        block_ranks = table.new_empty(count, ceil_div(width, block_size)) if top_blocks else None
        block_counts = table.new_empty(count) if top_blocks else None
        launch(
            _score_entries_kernel,
            (count, min(ceil_div(programs, count), ceil_div(width, ENTRY_BLOCK))),
            *(index_q[own], weights[own], keys.codes, keys.scales, places.tokens[own], table),
            *(ranks, rows, counts, None if listed is None else listed[own]),
            *(block_ranks, block_counts, width, table.stride(0)),
            *(block_size, top_blocks if listed is None else listed.shape[1]),
            *(weights.stride(0), ratio, top_k, heads, dim),
            *(power_of_two(heads, 16), power_of_two(dim, 16), ENTRY_BLOCK, sharing),
            num_warps=4,
            num_stages=3 if index_q.itemsize < 4 else 1,
        )
        among = None if listed is None else Candidates(listed[own], block_size)
        choose_best(ranks, table[:, ratio - 1 :: ratio], rows, counts, chosen[own], among)
        if picked is not None and block_ranks is not None and block_counts is not None:
            choose_best(block_ranks, None, rows, block_counts, picked[own])
    return entries._replace(
        chosen=chosen, candidates=entries.candidates if picked is None else picked
    )
