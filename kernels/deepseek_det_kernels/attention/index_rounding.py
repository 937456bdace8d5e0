"""Rounds the indexer's queries and keys as DeepSeek-V3.2 does: a Hadamard rotation, then FP8.

Each head has one scale, a power of two, so the results are exact in the model's dtype.

Reduction order: `hadamard`'s, which adds and subtracts neighbours level by level.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..compressed.rows import FP8, encoded, from_fp8, hadamard, powers, rounded
from ..formats import IndexOperands
from ..launch import ceil_div, launch
from ..primitives import await_inputs

HEADS_PER_PROGRAM = 8


@triton.jit
def _round_rows(
    rotary_rows: tl.tensor,
    plain_rows: tl.tensor,
    live: tl.tensor,
    ROT_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    columns = tl.arange(0, WIDTH)[None, :]
    is_rotary = columns < ROT_DIM
    x = tl.load(rotary_rows + columns, live & is_rotary, 0.0)
    x = tl.where(is_rotary, x, tl.load(plain_rows + (columns - ROT_DIM), live & ~is_rotary, 0.0))
    turned = rounded(hadamard(x.to(tl.float32)), x.dtype)
    codes, scales = encoded(turned, FP8)
    out = tl.where(turned == turned, from_fp8(codes, False) * powers(scales)[:, None], turned)
    tl.debug_barrier()  # several warps may have read what one now writes
    tl.store(rotary_rows + columns, out, live & is_rotary)
    tl.store(plain_rows + (columns - ROT_DIM), out, live & ~is_rotary)


@triton.jit
def _round_index_kernel(
    q_ptr: tl.tensor,
    q_rot_ptr: tl.tensor,
    k_ptr: tl.tensor,
    k_rot_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    q_token: int,
    q_head: int,
    k_slot: int,
    HEADS: tl.constexpr,
    ROT_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_H: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    token = tl.program_id(0).to(tl.int64)
    lanes = tl.arange(0, BLOCK_H)[:, None]
    if tl.program_id(1) == 0:
        start = tl.load(slots_ptr + token).to(tl.int64) * k_slot + 0 * lanes
        _round_rows(k_rot_ptr + start, k_ptr + start, lanes == 0, ROT_DIM, WIDTH)
    else:
        heads = (tl.program_id(1) - 1) * BLOCK_H + lanes
        rotary_rows = q_rot_ptr + (token * HEADS + heads) * ROT_DIM
        plain_rows = q_ptr + token * q_token + heads * q_head
        _round_rows(rotary_rows, plain_rows, heads < HEADS, ROT_DIM, WIDTH)


def round_index(index: IndexOperands, slots: Tensor) -> None:
    """Round the queries, and the keys in `slots`, in place. A head's width is a power of two."""
    tokens, heads, dim = index.q.shape
    rot_dim = index.q_rot.shape[2]
    launch(
        _round_index_kernel,
        (tokens, 1 + ceil_div(heads, HEADS_PER_PROGRAM)),
        *(index.q, index.q_rot, index.k, index.k_rot, slots),
        *(*index.q.stride()[:2], index.k.stride(0)),
        HEADS=heads,
        ROT_DIM=rot_dim,
        WIDTH=rot_dim + dim,
        BLOCK_H=HEADS_PER_PROGRAM,
    )
