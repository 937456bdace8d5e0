"""Chooses each token's best keys from their ranks, which an indexer has written.

Reduction order: none matters, as only integers are counted. A higher rank wins, then an earlier
position.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launch import launch, power_of_two
from ..primitives import await_inputs

CHOICE_BLOCK = 512  # at least
BOUND_BITS = tl.constexpr(16)  # of a rank, to which the first cut is found


class Candidates(NamedTuple):
    """The only keys that were scored: for each token, some blocks of consecutive keys."""

    blocks: Tensor  # [tokens, count], in rising order
    size: int


@triton.jit
def listed_position(index: tl.tensor, blocks_ptr: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """The position of the candidate with that index. Without blocks, every key is a candidate."""
    if blocks_ptr is not None:
        index = tl.load(blocks_ptr + index // SIZE) * SIZE + index % SIZE
    return index


@triton.jit
def _ranks(
    ranks_ptr: tl.tensor, start: tl.tensor, stop: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    """Load a block of ranks. Those beyond `stop` are 0, which is below every score's."""
    keys = start + tl.arange(0, BLOCK)
    return tl.load(ranks_ptr + keys, keys < stop, 0).to(tl.uint32, bitcast=True)


@triton.jit
def _at_least(
    first: tl.tensor, ranks_ptr: tl.tensor, stop: tl.tensor, bound: tl.tensor
) -> tl.tensor:
    """How many ranks reach `bound`, of the `first` block and those that follow it in memory."""
    BLOCK: tl.constexpr = first.shape[0]
    counts = (first >= bound).to(tl.int32)
    for start in range(BLOCK, stop, BLOCK):
        counts += (_ranks(ranks_ptr, start, stop, BLOCK) >= bound).to(tl.int32)
    return tl.sum(counts, 0)


@triton.jit
def _last_rank(
    first: tl.tensor, ranks_ptr: tl.tensor, stop: tl.tensor, TOP_K: tl.constexpr, BITS: tl.constexpr
) -> tl.tensor:
    """The leading bits of the TOP_K-th highest rank, or fewer if they already tell it apart."""
    found = tl.zeros((), tl.uint32)
    bit = tl.full((), 2**31, tl.uint32)
    while bit >= 2 ** (32 - BITS):
        count = _at_least(first, ranks_ptr, stop, found | bit)
        found = tl.where(count >= TOP_K, found | bit, found)
        bit = tl.where(count == TOP_K, 0, bit >> 1).to(tl.uint32)
    return found


@triton.jit
def _shortlist(
    ranks_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    length: tl.tensor,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Move the ranks that may be chosen to the front, list their positions, and count them.

    If TOP_K lanes have a rank that reaches a bound, no rank below it is chosen.
    """
    ranks = _ranks(ranks_ptr, 0, length, BLOCK)
    bound = tl.full((), 1, tl.uint32)
    if length > BLOCK:
        best = ranks
        for start in range(BLOCK, length, 4 * BLOCK):
            for step in tl.static_range(4):
                best = tl.maximum(best, _ranks(ranks_ptr, start + step * BLOCK, length, BLOCK))
        bound = tl.maximum(_last_rank(best, ranks_ptr, 0, TOP_K, BOUND_BITS), bound)
    count = tl.zeros((), tl.int32)
    for start in range(0, length, BLOCK):
        following = _ranks(ranks_ptr, start + BLOCK, length, BLOCK)
        is_kept = ranks >= bound
        places = count + tl.cumsum(is_kept.to(tl.int32), 0) - 1
        tl.store(ranks_ptr + places, ranks.to(tl.int32, bitcast=True), is_kept)
        tl.store(positions_ptr + places, start + tl.arange(0, BLOCK), is_kept)
        count += tl.sum(is_kept.to(tl.int32), 0)
        ranks = following
    tl.debug_barrier()
    return count


@triton.jit
def _slots(
    slots_ptr: tl.tensor, positions: tl.tensor, live: tl.tensor, STEP: tl.constexpr
) -> tl.tensor:
    if slots_ptr is not None:
        positions = tl.load(slots_ptr + positions * STEP, live)
    return positions


@triton.jit(do_not_specialize=["width", "table_stride"])
def _choose_kernel(
    ranks_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    table_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    chosen_ptr: tl.tensor,
    blocks_ptr: tl.tensor,
    width: int,
    table_stride: int,
    TABLE_STEP: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    token = tl.program_id(0).to(tl.int64)
    length = tl.load(lengths_ptr + token)
    if table_ptr is not None:
        table_ptr += tl.load(rows_ptr + token).to(tl.int64) * table_stride
    if blocks_ptr is not None:
        blocks_ptr += token * BLOCKS
    ranks_ptr += token * width
    positions_ptr += token * width
    chosen_ptr += token * TOP_K
    lanes = tl.arange(0, BLOCK)
    if length <= TOP_K:
        is_key = lanes < length
        tl.store(chosen_ptr + lanes, _slots(table_ptr, lanes, is_key, TABLE_STEP), is_key)
        return

    count = _shortlist(ranks_ptr, positions_ptr, length, TOP_K, BLOCK)
    first = _ranks(ranks_ptr, 0, count, BLOCK)
    last = _last_rank(first, ranks_ptr, count, TOP_K, 32)
    # Of the keys that tie for the last rank. None is above the highest, where one more wraps round.
    wanted = TOP_K - tl.where(last + 1 > last, _at_least(first, ranks_ptr, count, last + 1), 0)
    written = tl.zeros((), tl.int32)
    for start in range(0, count, BLOCK):
        ranks = _ranks(ranks_ptr, start, count, BLOCK)
        is_tied = ranks == last
        is_chosen = (ranks > last) | is_tied & (tl.cumsum(is_tied.to(tl.int32), 0) <= wanted)
        places = written + tl.cumsum(is_chosen.to(tl.int32), 0) - 1
        positions = tl.load(positions_ptr + start + lanes, is_chosen, 0)
        positions = listed_position(positions, blocks_ptr, BLOCK_SIZE)
        tl.store(
            chosen_ptr + places, _slots(table_ptr, positions, is_chosen, TABLE_STEP), is_chosen
        )
        wanted -= tl.sum(is_tied.to(tl.int32), 0)
        written += tl.sum(is_chosen.to(tl.int32), 0)


def choose_best(
    ranks: Tensor,
    table: Tensor | None,
    rows: Tensor,
    lengths: Tensor,
    chosen: Tensor,
    among: Candidates | None = None,
) -> None:
    """Choose from `ranks` [tokens, width], and overwrite them. Without a table, give positions."""
    tokens, top_k = chosen.shape
    block = power_of_two(2 * top_k, CHOICE_BLOCK)
    launch(
        _choose_kernel,
        (tokens,),
        ranks,
        torch.empty_like(ranks),
        table,
        rows,
        lengths,
        chosen,
        among.blocks if among else None,
        ranks.shape[1],
        *((0, 0) if table is None else table.stride()),
        *((among.blocks.shape[1], among.size) if among else (0, 0)),
        top_k,
        block,
        num_warps=min(block // 256, 16),
    )
