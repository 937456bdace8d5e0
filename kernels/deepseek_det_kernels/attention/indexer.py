"""Sparse attention's indexer: each token scores its keys, and keeps the best.

Reduction order: a score is the sum over heads of weight * relu(q . k), in float32. A product has
one block of keys, and the heads of one token or of several side by side. Either way the same four
threads hold a score's terms, so every sum has one order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..formats import IndexOperands
from ..launch import ceil_div, chip_of, launch, power_of_two
from ..primitives import await_inputs
from .choice import aligned_width, choose_best

KEYS_PER_TOKEN = 512  # that a program scores, for each token that it may have
SHARING_TOKENS = 4  # of one sequence, for which a program of a large step reads each key once
MOST_SHARING_HEADS = 64  # with which they fill the widest instruction
LARGE_STEP = 320  # tokens
KEY_BLOCK = 64  # part of the numerics, as are the warps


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


def choose_keys(
    index: IndexOperands, table: Tensor, rows: Tensor, lengths: Tensor, width: int, chosen: Tensor
) -> None:
    """Fill chosen [tokens, top_k] with the slots of each token's best keys, by position.

    A token has the first `lengths` keys of its row of `table`, which are at most `width`.
    """
    tokens, heads, dim = index.q.shape
    rot_dim = index.q_rot.shape[2]
    top_k = chosen.shape[1]
    width = aligned_width(width)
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
