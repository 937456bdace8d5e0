"""Around another kernel that attends segment by segment: repeat queries for it, and merge its results.

Reduction order: a token's segments are folded left to right by `attention.fold`, and the result is rounded once.
A token with one segment keeps that segment's output unchanged.
"""

import triton
import triton.language as tl
from torch import Tensor

from .attention import LOG2_E, NO_PEAK, fold, unrolled_segments
from .launch import ceil_div, launch, power_of_two
from .primitives import await_inputs


@triton.jit(
    do_not_specialize=["earlier_head", "earlier_step", "last_head"], do_not_specialize_on_alignment=["last_lse_ptr"]
)
def _merge_segments_kernel(
    earlier_ptr: tl.tensor, earlier_lse_ptr: tl.tensor, last_ptr: tl.tensor, last_lse_ptr: tl.tensor,
    out_ptr: tl.tensor, merges_ptr: tl.tensor, earlier_head: int, earlier_step: int, last_head: int,
    HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK: tl.constexpr, UNROLLED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    heads, dims = (tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H))[:, None], tl.arange(0, BLOCK)[None, :]
    offsets, live = heads * DIM + dims, (heads < HEADS) & (dims < DIM)
    await_inputs(PDL)
    merge = merges_ptr + token * 3
    first, stride, count = tl.load(merge).to(tl.int64), tl.load(merge + 1), tl.load(merge + 2)
    last = tl.load(last_ptr + token * (HEADS * DIM) + offsets, mask=live, other=0.0).to(tl.float32)
    last_lse = tl.load(last_lse_ptr + heads * last_head + token, mask=heads < HEADS, other=0.0)
    peak, total = tl.full((BLOCK_H, 1), NO_PEAK, tl.float32), tl.zeros((BLOCK_H, 1), tl.float32)
    values = tl.zeros((BLOCK_H, BLOCK), tl.float32)
    for start in range(0, count, UNROLLED):
        lses, parts = (), ()  # type: tuple, tuple
        for step in tl.static_range(UNROLLED):  # a missing segment is an empty state
            ahead, real = (start + step) * stride, start + step < count
            lse_ptrs = earlier_lse_ptr + heads * earlier_head + first + ahead * earlier_step
            lses += (tl.load(lse_ptrs, mask=real & (heads < HEADS), other=NO_PEAK),)
            parts += (tl.load(earlier_ptr + (first + ahead) * (HEADS * DIM) + offsets, mask=real & live, other=0.0),)
        tl.debug_barrier()  # or the assembler moves each load down to its use
        for step in tl.static_range(UNROLLED):
            peak, total, values = fold(peak, total, values, lses[step] * LOG2_E, 1.0, parts[step].to(tl.float32))
    peak, total, values = fold(peak, total, values, last_lse * LOG2_E, 1.0, last)
    tl.store(out_ptr + token * (HEADS * DIM) + offsets, values * tl.div_rn(1.0, total), mask=live)


def merge_segments(earlier: tuple[Tensor, Tensor], last: tuple[Tensor, Tensor], merges: Tensor, out: Tensor) -> None:
    """`earlier` and `last` are (outputs [rows, heads, dim], lse [heads, rows]); `last` has a row per token.

    A row of `merges` says which rows of `earlier` come before a token's last segment: (first, stride, count).
    `earlier` may also be (outputs [segments, tokens, heads, dim], lse [segments, heads, tokens]).
    """
    (tokens, heads, dim), lse = out.shape, earlier[1]
    block, unrolled = power_of_two(dim), unrolled_segments(tokens * heads)
    block_heads = max(4096 // unrolled // block, 1)
    launch(
        _merge_segments_kernel, (tokens, ceil_div(heads, block_heads)), *earlier, *last, out, merges, lse.stride(-2),
        heads if lse.dim() == 3 else 1, last[1].stride(0), heads, dim, block_heads, block, unrolled,
    )  # fmt: skip


@triton.jit
def _copy_row(
    source_ptr: tl.tensor, head_stride: int, target_ptr: tl.tensor, heads: tl.tensor, HEADS: tl.constexpr,
    DIM: tl.constexpr,
) -> None:  # fmt: skip
    dims = tl.arange(0, DIM)[None, :]
    row = tl.load(source_ptr + heads * head_stride + dims, mask=heads < HEADS)
    tl.store(target_ptr + heads * DIM + dims, row, mask=heads < HEADS)


@triton.jit
def _repeat_kernel(
    q_ptr: tl.tensor, q_rot_ptr: tl.tensor, out_ptr: tl.tensor, out_rot_ptr: tl.tensor, tokens_ptr: tl.tensor,
    q_token: int, q_head: int, HEADS: tl.constexpr, DIM: tl.constexpr, ROT_DIM: tl.constexpr, BLOCK_H: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    row, heads = tl.program_id(0).to(tl.int64), (tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H))[:, None]
    await_inputs(PDL)
    token = tl.load(tokens_ptr + row).to(tl.int64)
    _copy_row(q_ptr + token * q_token, q_head, out_ptr + row * (HEADS * DIM), heads, HEADS, DIM)
    if q_rot_ptr is not None:
        _copy_row(
            q_rot_ptr + token * (HEADS * ROT_DIM), ROT_DIM, out_rot_ptr + row * (HEADS * ROT_DIM), heads, HEADS, ROT_DIM
        )


def repeat_queries(q: Tensor, q_rot: Tensor | None, tokens: Tensor) -> tuple[Tensor, Tensor | None]:
    """q[tokens] and q_rot[tokens] in one launch. Their last dimensions are powers of two."""
    _, heads, dim = q.shape
    out, out_rot, rot_dim, block_heads = q.new_empty(len(tokens), heads, dim), None, 0, 16
    if q_rot is not None:
        q_rot, rot_dim = q_rot.contiguous(), q_rot.shape[2]
        out_rot = q.new_empty(len(tokens), heads, rot_dim)
    launch(
        _repeat_kernel, (len(tokens), ceil_div(heads, block_heads)), q, q_rot, out, out_rot, tokens, *q.stride()[:2],
        heads, dim, rot_dim, block_heads,
    )  # fmt: skip
    return out, out_rot
