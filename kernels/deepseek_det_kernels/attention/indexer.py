"""Sparse attention's indexer: each token scores its keys, and keeps the best.

Reduction order: a score is the sum over heads of weight * relu(q . k), in float32. A product has
one block of keys, and the heads of one token or of several side by side. Either way the same four
threads hold a score's terms, so every sum has one order. The choice counts integers alone: a higher
score wins, then an earlier position.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..formats import IndexOperands
from ..launch import ceil_div, chip_of, launch, power_of_two
from ..primitives import await_inputs

KEYS_PER_TOKEN = 512  # that a program scores, for each token that it may have
SHARING_TOKENS = 4  # of one sequence, for which a program of a large step reads each key once
MOST_SHARING_HEADS = 64  # with which they fill the widest instruction
LARGE_STEP = 320  # tokens
KEY_BLOCK = 64  # part of the numerics, as are the warps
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
def _rows(starts: tl.tensor, live: tl.tensor, DIM: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    dims = tl.arange(0, BLOCK)[None, :]
    return tl.load(starts[:, None] + dims, live[:, None] & (dims < DIM), 0.0)


def tokens_per_program(q: Tensor) -> int:
    tokens, heads, _ = q.shape
    has_room = chip_of(q.device).is_hopper and q.itemsize == 2 and heads <= MOST_SHARING_HEADS
    return SHARING_TOKENS if has_room and tokens >= LARGE_STEP else 1


@triton.jit
def own_tokens(rows_ptr: tl.tensor, STRIDE: tl.constexpr, TOKENS: tl.constexpr) -> tl.tensor:
    """How many tokens this program scores, from its own on. An earlier one may have them all.

    They have one table row, and end at the next multiple of TOKENS.
    """
    token = tl.program_id(0)
    count = tl.full((), 1, tl.int32)
    if TOKENS > 1:
        row = tl.load(rows_ptr + token * STRIDE)
        for step in tl.static_range(1, TOKENS):
            is_near = (token % TOKENS + step < TOKENS) & (token + step < tl.num_programs(0))
            other = tl.load(rows_ptr + (token + step) * STRIDE, is_near, -1)
            count += ((other == row) & (count == step)).to(tl.int32)
        before = tl.load(rows_ptr + (token - 1) * STRIDE, token % TOKENS > 0, -1)
        count = tl.where(before == row, 0, count)
    return count


@triton.jit
def query_rows(members: tl.tensor, BLOCK_H: tl.constexpr, TOKENS: tl.constexpr) -> tl.tuple:
    """The token and the head of each of a program's queries. Spare tokens repeat the last."""
    lanes = tl.arange(0, TOKENS * BLOCK_H)
    return tl.program_id(0).to(tl.int64) + tl.minimum(
        lanes // BLOCK_H, members - 1
    ), lanes % BLOCK_H


@triton.jit
def ranks_of(products: tl.tensor, weights: tl.tensor, TOKENS: tl.constexpr) -> tl.tensor:
    """Scores [keys, tokens] as ranks: unsigned integers in the same order, with NaN at the top."""
    terms = tl.maximum(products, 0.0, tl.PropagateNan.ALL) * weights[None, :]
    scores = tl.sum(terms.reshape(terms.shape[0], TOKENS, terms.shape[1] // TOKENS), 2)
    bits = tl.where(scores == 0, 0, scores.to(tl.int32, bitcast=True))  # -0 ties with 0
    return tl.where(scores == scores, bits ^ (bits >> 31 | -(2**31)), -1)


@triton.jit(do_not_specialize=["width", "table_stride"])
def _score_kernel(
    q_ptr: tl.tensor,
    q_rot_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    k_ptr: tl.tensor,
    k_rot_ptr: tl.tensor,
    table_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    ranks_ptr: tl.tensor,
    width: int,
    table_stride: int,
    q_token: int,
    q_head: int,
    k_slot: int,
    TOP_K: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROT_DIM: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_ROT: tl.constexpr,
    KEYS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    TOKENS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    token = tl.program_id(0).to(tl.int64)
    first = tl.program_id(1) * KEYS
    members = own_tokens(rows_ptr, 1, TOKENS)
    member = tl.arange(0, TOKENS)[None, :]
    lengths = tl.load(lengths_ptr + token + member, member < members, 0)
    longest = tl.max(lengths)
    if (longest <= TOP_K) | (first >= longest):
        return
    slots_ptr = table_ptr + tl.load(rows_ptr + token).to(tl.int64) * table_stride
    own, heads = query_rows(members, BLOCK_H, TOKENS)
    is_head = heads < HEADS
    q = _rows(q_ptr + own * q_token + heads * q_head, is_head, DIM, BLOCK_D)
    q_rot = _rows(q_rot_ptr + (own * HEADS + heads) * ROT_DIM, is_head, ROT_DIM, BLOCK_ROT)
    weights = tl.load(weights_ptr + own * HEADS + heads, is_head, 0.0)
    for start in range(first, tl.minimum(first + KEYS, longest), BLOCK_N):
        keys = start + tl.arange(0, BLOCK_N)
        is_key = keys < longest
        slots = tl.load(slots_ptr + keys, is_key, 0).to(tl.int64)
        k = _rows(k_ptr + slots * k_slot, is_key, DIM, BLOCK_D)
        k_rot = _rows(k_rot_ptr + slots * k_slot, is_key, ROT_DIM, BLOCK_ROT)
        products = tl.dot(k_rot, tl.trans(q_rot), input_precision="ieee")
        products = tl.dot(k, tl.trans(q), products, input_precision="ieee")
        targets = ranks_ptr + (token + member) * width + keys[:, None]
        tl.store(targets, ranks_of(products, weights, TOKENS), keys[:, None] < lengths)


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


def choose_keys(
    index: IndexOperands, table: Tensor, rows: Tensor, lengths: Tensor, width: int, chosen: Tensor
) -> None:
    """Fill chosen [tokens, top_k] with the slots of each token's best keys, by position.

    A token has the first `lengths` keys of its row of `table`, which are at most `width`.
    """
    tokens, heads, dim = index.q.shape
    rot_dim = index.q_rot.shape[2]
    top_k = chosen.shape[1]
    ranks = torch.empty(tokens, width, dtype=torch.int32, device=table.device)
    sharing = tokens_per_program(index.q)
    launch(
        _score_kernel,
        (tokens, ceil_div(width, KEYS_PER_TOKEN * sharing)),
        index.q,
        index.q_rot,
        index.weights,
        index.k,
        index.k_rot,
        table,
        rows,
        lengths,
        ranks,
        width,
        table.stride(0),
        *index.q.stride()[:2],
        index.k.stride(0),
        top_k,
        heads,
        dim,
        rot_dim,
        power_of_two(heads, 16),
        power_of_two(dim, 16),
        power_of_two(rot_dim, 16),
        KEYS_PER_TOKEN * sharing,
        KEY_BLOCK,
        sharing,
        num_warps=4,
        num_stages=3 if index.q.itemsize < 4 else 1,
    )
    choose_best(ranks, table, rows, lengths, chosen)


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
