"""Chooses each token's best keys from their ranks, which an indexer has written.

Reduction order: none matters, as only integers are counted. A higher rank wins, then an earlier
position.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launch import ceil_div, launch, power_of_two
from ..primitives import await_inputs

RUN = tl.constexpr(4)  # consecutive ranks that a lane loads at once
FEWEST_LANES = 128
MOST_WARPS = 16  # as every warp reads every other's counts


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
def _indices(start: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    return start + tl.arange(0, LANES)[:, None] * RUN + tl.arange(0, RUN)[None, :]


@triton.jit
def _block(row_ptr: tl.tensor, start: tl.tensor, stop: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    """Load [LANES, RUN] values. Those beyond `stop` are 0, which is below every score's rank."""
    indices = _indices(tl.multiple_of(start, RUN), LANES)
    values = tl.load(row_ptr + indices, start + tl.arange(0, LANES)[:, None] * RUN < stop, 0)
    return tl.where(indices < stop, values, 0).to(tl.uint32, bitcast=True)


@triton.jit
def _columns(block: tl.tensor) -> tl.tuple:
    """Each lane's four values, as vectors. Stores of these leave the values in their threads."""
    even, odd = tl.split(block.reshape(block.shape[0], 2, 2))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@triton.jit
def _sums_before(counts: tl.tensor) -> tl.tuple:
    """For each value of a block, the sum of those before it; and the sum of all."""
    of_lanes = tl.sum(counts, 1)
    of_earlier_lanes = tl.cumsum(of_lanes, 0) - of_lanes
    return of_earlier_lanes[:, None] + tl.cumsum(counts, 1) - counts, tl.sum(of_lanes, 0)


@triton.jit
def _cut(
    first: tl.tensor,
    ranks_ptr: tl.tensor,
    stop: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    TOP_K: tl.constexpr,
    SLACK: tl.constexpr,
) -> tl.tensor:
    """Bisect for the highest rank that TOP_K reach, or for any that at most SLACK more reach.

    The ranks are the `first` block and those that follow it in memory.
    """
    LANES: tl.constexpr = first.shape[0]
    while low < high:
        middle = high - ((high - low) >> 1)
        counts = tl.sum((first >= middle).to(tl.int32), 1)
        for start in range(LANES * RUN, stop, LANES * RUN):
            counts += tl.sum((_block(ranks_ptr, start, stop, LANES) >= middle).to(tl.int32), 1)
        count = tl.sum(counts, 0)
        low = tl.where(count >= TOP_K, middle, low)
        high = tl.where(count < TOP_K, middle - 1, tl.where(count <= TOP_K + SLACK, middle, high))
    return low


@triton.jit
def _bounds(
    ranks_ptr: tl.tensor, length: tl.tensor, TOP_K: tl.constexpr, LANES: tl.constexpr
) -> tl.tuple:
    """A rank that every chosen key reaches, and the highest rank.

    Each place of a block keeps its best rank in any block. If TOP_K of those reach a bound, no
    rank below it is chosen.
    """
    BLOCK: tl.constexpr = LANES * RUN
    best = tl.zeros((LANES, RUN), tl.uint32)
    for start in range(0, length, 4 * BLOCK):
        for step in tl.static_range(4):
            best = tl.maximum(best, _block(ranks_ptr, start + step * BLOCK, length, LANES))
    lowest = tl.min(tl.min(best - 1, 1), 0) + 1  # an empty place's 0 wraps round
    highest = tl.max(tl.max(best, 1), 0)
    return _cut(best, ranks_ptr, 0, lowest, highest, TOP_K, TOP_K // 8), highest


@triton.jit
def _shortlist(
    ranks_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    length: tl.tensor,
    bound: tl.tensor,
    LANES: tl.constexpr,
) -> tl.tensor:
    """Move the ranks that reach `bound` to the front, list their positions, and count them."""
    count = tl.zeros((), tl.int32)
    ranks = _block(ranks_ptr, count, length, LANES)
    for start in range(0, length, LANES * RUN):
        following = _block(ranks_ptr, start + LANES * RUN, length, LANES)
        before, kept = _sums_before((ranks >= bound).to(tl.int32))
        places = _columns(count + before)
        columns = _columns(ranks)
        positions = start + tl.arange(0, LANES) * RUN
        for own in tl.static_range(RUN):
            is_kept = columns[own] >= bound
            tl.store(ranks_ptr + places[own], columns[own].to(tl.int32, bitcast=True), is_kept)
            tl.store(positions_ptr + places[own], positions + own, is_kept)
        count += kept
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


@triton.jit(do_not_specialize=["runs", "table_stride"])
def _choose_kernel(
    ranks_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    table_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    chosen_ptr: tl.tensor,
    blocks_ptr: tl.tensor,
    runs: int,
    table_stride: int,
    TABLE_STEP: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TOP_K: tl.constexpr,
    LANES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    token = tl.program_id(0).to(tl.int64)
    length = tl.load(lengths_ptr + token)
    if table_ptr is not None:
        table_ptr += tl.load(rows_ptr + token).to(tl.int64) * table_stride
    if blocks_ptr is not None:
        blocks_ptr += token * BLOCKS
    ranks_ptr += token * runs * RUN
    positions_ptr += token * runs * RUN
    chosen_ptr += token * TOP_K
    if length <= TOP_K:
        for start in range(0, length, LANES):
            keys = start + tl.arange(0, LANES)
            is_key = keys < length
            tl.store(chosen_ptr + keys, _slots(table_ptr, keys, is_key, TABLE_STEP), is_key)
        return

    bound, highest = _bounds(ranks_ptr, length, TOP_K, LANES)
    count = _shortlist(ranks_ptr, positions_ptr, length, bound, LANES)
    written = tl.zeros((), tl.int32)
    first = _block(ranks_ptr, written, count, LANES)
    last = _cut(first, ranks_ptr, count, bound, highest, TOP_K, 0)
    above = tl.sum((first > last).to(tl.int32), 1)
    for start in range(LANES * RUN, count, LANES * RUN):
        above += tl.sum((_block(ranks_ptr, start, count, LANES) > last).to(tl.int32), 1)
    wanted = TOP_K - tl.sum(above, 0)  # of the keys that tie for the last rank
    for start in range(0, count, LANES * RUN):
        ranks = _block(ranks_ptr, start, count, LANES)
        positions = _columns(_block(positions_ptr, start, count, LANES).to(tl.int32))
        # One scan counts both: the higher ranks in the lower half of a word, and the ties above.
        before, totals = _sums_before(tl.where(ranks == last, 2**16, (ranks > last).to(tl.int32)))
        is_chosen = (ranks > last) | (ranks == last) & (before >> 16 < wanted)
        place = written + (before & 0xFFFF) + tl.minimum(before >> 16, wanted)
        places = _columns(tl.where(is_chosen, place, -1))
        slots = ()  # type: tuple
        for own in tl.static_range(RUN):
            position = listed_position(positions[own], blocks_ptr, BLOCK_SIZE)
            slots += (_slots(table_ptr, position, places[own] >= 0, TABLE_STEP),)
        for own in tl.static_range(RUN):
            tl.store(chosen_ptr + places[own], slots[own], places[own] >= 0)
        tied = tl.minimum(totals >> 16, wanted)
        written += (totals & 0xFFFF) + tied
        wanted -= tied


def aligned_width(keys: int, block_size: int = 1) -> int:
    """The width of the ranks of so many keys. Its rows have whole runs, also of blocks of keys."""
    return ceil_div(keys, RUN.value * block_size) * RUN.value * block_size


def choose_best(
    ranks: Tensor,
    table: Tensor | None,
    rows: Tensor,
    lengths: Tensor,
    chosen: Tensor,
    among: Candidates | None = None,
) -> None:
    """Choose from `ranks` [tokens, an `aligned_width`], and overwrite them.

    Without a table, give positions.
    """
    tokens, top_k = chosen.shape
    lanes = power_of_two(ceil_div(2 * top_k, RUN.value), FEWEST_LANES)  # for twice the chosen keys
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
        ranks.shape[1] // RUN.value,
        *((0, 0) if table is None else table.stride()),
        *((among.blocks.shape[1], among.size) if among else (0, 0)),
        top_k,
        lanes,
        num_warps=min(lanes // 32, MOST_WARPS),
    )
