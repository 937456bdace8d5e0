"""Sparse attention's indexer: each token scores its keys, and keeps the best.

Reduction order: a score is the sum over heads of weight * relu(q . k), in float32. One program
takes one token and one block of keys at a time, in one tile shape whatever the step, so every sum
has one order. The choice counts integers alone: a higher score wins, then an earlier position.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..formats import IndexOperands
from ..launch import ceil_div, launch, power_of_two
from ..primitives import await_inputs

KEYS_PER_PROGRAM = 512
KEY_BLOCK = 64  # part of the numerics, as are the warps
CHOICE_BLOCK = 4096
DIGIT_BITS = tl.constexpr(8)
DIGITS = tl.constexpr(256)


@triton.jit
def _rows(starts: tl.tensor, live: tl.tensor, DIM: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    dims = tl.arange(0, BLOCK)[None, :]
    return tl.load(starts[:, None] + dims, live[:, None] & (dims < DIM), 0.0)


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
    PDL: tl.constexpr,
) -> None:
    """Writes each score as its rank: an unsigned integer in the same order, with NaN at the top."""
    await_inputs(PDL)
    token = tl.program_id(0).to(tl.int64)
    first = tl.program_id(1) * KEYS
    length = tl.load(lengths_ptr + token)
    if (length <= TOP_K) | (first >= length):
        return
    slots_ptr = table_ptr + tl.load(rows_ptr + token).to(tl.int64) * table_stride
    heads = tl.arange(0, BLOCK_H)
    is_head = heads < HEADS
    q = _rows(q_ptr + token * q_token + heads * q_head, is_head, DIM, BLOCK_D)
    q_rot = _rows(q_rot_ptr + (token * HEADS + heads) * ROT_DIM, is_head, ROT_DIM, BLOCK_ROT)
    weights = tl.load(weights_ptr + token * HEADS + heads, is_head, 0.0)
    for start in range(first, tl.minimum(first + KEYS, length), BLOCK_N):
        keys = start + tl.arange(0, BLOCK_N)
        is_key = keys < length
        slots = tl.load(slots_ptr + keys, is_key, 0).to(tl.int64)
        k = _rows(k_ptr + slots * k_slot, is_key, DIM, BLOCK_D)
        k_rot = _rows(k_rot_ptr + slots * k_slot, is_key, ROT_DIM, BLOCK_ROT)
        products = tl.dot(k_rot, tl.trans(q_rot), input_precision="ieee")
        products = tl.dot(k, tl.trans(q), products, input_precision="ieee")
        scores = tl.sum(tl.where(products < 0, 0.0, products) * weights[None, :], 1)
        bits = tl.where(scores == 0, 0, scores.to(tl.int32, bitcast=True))  # -0 ties with 0
        ranks = tl.where(scores == scores, bits ^ (bits >> 31 | -(2**31)), -1)
        tl.store(ranks_ptr + token * width + keys, ranks, is_key)


@triton.jit(do_not_specialize=["width", "table_stride"])
def _choose_kernel(
    ranks_ptr: tl.tensor,
    table_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    chosen_ptr: tl.tensor,
    width: int,
    table_stride: int,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    token = tl.program_id(0).to(tl.int64)
    length = tl.load(lengths_ptr + token)
    slots_ptr = table_ptr + tl.load(rows_ptr + token).to(tl.int64) * table_stride
    ranks_ptr += token * width
    chosen_ptr += token * TOP_K
    lanes = tl.arange(0, BLOCK)
    if length <= TOP_K:
        for start in range(0, length, BLOCK):
            is_key = start + lanes < length
            tl.store(chosen_ptr + start + lanes, tl.load(slots_ptr + start + lanes, is_key), is_key)
        return

    # Find the last chosen rank digit by digit, and how many of the keys that have it are chosen.
    digits = tl.arange(0, DIGITS)
    threshold = tl.zeros((), tl.int64)
    wanted = tl.full((), TOP_K, tl.int32)
    for place in range(32 // DIGIT_BITS):
        shift = 32 - DIGIT_BITS * (place + 1)
        counts = tl.zeros((DIGITS,), tl.int32)
        for start in range(0, length, BLOCK):
            is_key = start + lanes < length
            ranks = tl.load(ranks_ptr + start + lanes, is_key, 0).to(tl.uint32, bitcast=True)
            leading = ranks.to(tl.int64) >> shift
            is_open = is_key & (leading >> DIGIT_BITS == threshold)
            own_digits = (leading % DIGITS).to(tl.int32)
            counts += tl.histogram(own_digits, DIGITS, is_open)
        at_least = tl.cumsum(counts, 0, reverse=True)
        digit = tl.max(tl.where(at_least >= wanted, digits, 0), 0)
        wanted -= tl.sum(tl.where(digits > digit, counts, 0), 0)
        threshold = threshold << DIGIT_BITS | digit

    written = tl.zeros((), tl.int32)
    for start in range(0, length, BLOCK):
        is_key = start + lanes < length
        ranks = tl.load(ranks_ptr + start + lanes, is_key, 0).to(tl.uint32, bitcast=True)
        is_tied = is_key & (ranks.to(tl.int64) == threshold)
        is_chosen = is_key & (ranks.to(tl.int64) > threshold)
        is_chosen |= is_tied & (tl.cumsum(is_tied.to(tl.int32), 0) <= wanted)
        places = written + tl.cumsum(is_chosen.to(tl.int32), 0) - 1
        tl.store(chosen_ptr + places, tl.load(slots_ptr + start + lanes, is_chosen), is_chosen)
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
    launch(
        _score_kernel,
        (tokens, ceil_div(width, KEYS_PER_PROGRAM)),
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
        KEYS_PER_PROGRAM,
        KEY_BLOCK,
        num_warps=4,
        num_stages=3 if index.q.itemsize < 4 else 1,
    )
    launch(
        _choose_kernel,
        (tokens,),
        ranks,
        table,
        rows,
        lengths,
        chosen,
        width,
        table.stride(0),
        top_k,
        CHOICE_BLOCK,
        num_warps=16,
    )
