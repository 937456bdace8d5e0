"""Around another kernel that attends segment by segment:
repeat queries for it, and merge its results.

Reduction order: a token's segments are folded left to right by `paged.fold`,
and the result is rounded once. A token with one segment keeps that segment's output unchanged.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..launch import ceil_div, launch, power_of_two
from ..primitives import await_briefly, await_inputs
from .paged import LOG2_E, NO_PEAK, fold, unrolled_segments


class Partial(NamedTuple):
    """Attention over some of the keys."""

    out: Tensor  # [rows, heads, dim]
    lse: Tensor  # [heads, rows]: the scores' log-sum-exp


@triton.jit(
    do_not_specialize=["earlier_head", "earlier_step", "last_head", "has_moved"],
    do_not_specialize_on_alignment=["last_lse_ptr"],
)
def _merge_segments_kernel(
    earlier_ptr: tl.tensor,
    earlier_lse_ptr: tl.tensor,
    last_ptr: tl.tensor,
    last_lse_ptr: tl.tensor,
    out_ptr: tl.tensor,
    merges_ptr: tl.tensor,
    moved_ptr: tl.tensor,
    earlier_head: int,
    earlier_step: int,
    last_head: int,
    has_moved: int,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK: tl.constexpr,
    UNROLLED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    heads = (tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H))[:, None]
    dims = tl.arange(0, BLOCK)[None, :]
    offsets = heads * DIM + dims
    live = (heads < HEADS) & (dims < DIM)
    merge = merges_ptr + token * 3  # written before the forward pass, so it needs no wait
    first = tl.load(merge).to(tl.int64)
    stride = tl.load(merge + 1)
    count = tl.load(merge + 2)
    await_briefly(PDL)
    last = tl.load(last_ptr + token * (HEADS * DIM) + offsets, mask=live, other=0.0).to(tl.float32)
    last_lse = tl.load(last_lse_ptr + heads * last_head + token, mask=heads < HEADS, other=0.0)
    peak = tl.full((BLOCK_H, 1), NO_PEAK, tl.float32)
    total = tl.zeros((BLOCK_H, 1), tl.float32)
    values = tl.zeros((BLOCK_H, BLOCK), tl.float32)
    for start in range(0, count, UNROLLED):
        lses = ()  # type: tuple
        parts = ()  # type: tuple
        for step in tl.static_range(UNROLLED):  # a missing segment is an empty state
            ahead = (start + step) * stride
            real = start + step < count
            row = (first + ahead).to(tl.int32)
            ahead = tl.load(moved_ptr + row, real & (has_moved > 0), row) - first
            lse_ptrs = earlier_lse_ptr + heads * earlier_head + first + ahead * earlier_step
            lses += (tl.load(lse_ptrs, mask=real & (heads < HEADS), other=NO_PEAK),)
            parts += (
                tl.load(
                    earlier_ptr + (first + ahead) * (HEADS * DIM) + offsets,
                    mask=real & live,
                    other=0.0,
                ),
            )
        tl.debug_barrier()  # or the assembler moves each load down to its use
        for step in tl.static_range(UNROLLED):
            peak, total, values = fold(
                peak, total, values, lses[step] * LOG2_E, 1.0, parts[step].to(tl.float32)
            )
    peak, total, values = fold(peak, total, values, last_lse * LOG2_E, 1.0, last)
    tl.store(out_ptr + token * (HEADS * DIM) + offsets, values * tl.div_rn(1.0, total), mask=live)


def merge_segments(
    earlier: Partial, last: Partial, merges: Tensor, out: Tensor, moved: Tensor | None = None
) -> None:
    """Merge each token's segments. `last` has a row for each token.

    A row of `merges` says which rows of `earlier` come before a token's last segment: (first,
    stride, count). `earlier` may also be out [segments, tokens, heads, dim] and lse [segments,
    heads, tokens]. With `moved`, the result that `merges` calls row i lies in row moved[i].
    """
    tokens, heads, dim = out.shape
    lse = earlier.lse
    block = power_of_two(dim)
    unrolled = unrolled_segments(tokens * heads)
    block_heads = max(4096 // unrolled // block, 1)
    launch(
        _merge_segments_kernel,
        (tokens, ceil_div(heads, block_heads)),
        *earlier,
        *last,
        out,
        merges,
        merges if moved is None else moved,  # one kernel serves both
        lse.stride(-2),
        heads if lse.dim() == 3 else 1,
        last.lse.stride(0),
        int(moved is not None),
        heads,
        dim,
        block_heads,
        block,
        unrolled,
    )


@triton.jit
def _copy_row(
    source_ptr: tl.tensor,
    head_stride: int,
    target_ptr: tl.tensor,
    heads: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    dims = tl.arange(0, DIM)[None, :]
    row = tl.load(source_ptr + heads * head_stride + dims, mask=heads < HEADS)
    tl.store(target_ptr + heads * DIM + dims, row, mask=heads < HEADS)


@triton.jit
def _repeat_kernel(
    q_ptr: tl.tensor,
    q_rot_ptr: tl.tensor,
    out_ptr: tl.tensor,
    out_rot_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    q_token: int,
    q_head: int,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROT_DIM: tl.constexpr,
    BLOCK_H: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    heads = (tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H))[:, None]
    await_inputs(PDL)
    token = tl.load(tokens_ptr + row).to(tl.int64)
    _copy_row(q_ptr + token * q_token, q_head, out_ptr + row * (HEADS * DIM), heads, HEADS, DIM)
    if q_rot_ptr is not None:
        _copy_row(
            q_rot_ptr + token * (HEADS * ROT_DIM),
            ROT_DIM,
            out_rot_ptr + row * (HEADS * ROT_DIM),
            heads,
            HEADS,
            ROT_DIM,
        )


def repeat_queries(q: Tensor, q_rot: Tensor | None, tokens: Tensor) -> tuple[Tensor, Tensor | None]:
    """q[tokens] and q_rot[tokens] in one launch. Their last dimensions are powers of two."""
    _, heads, dim = q.shape
    out = q.new_empty(len(tokens), heads, dim)
    out_rot = None
    rot_dim = 0
    block_heads = 16
    if q_rot is not None:
        q_rot = q_rot.contiguous()
        rot_dim = q_rot.shape[2]
        out_rot = q.new_empty(len(tokens), heads, rot_dim)
    launch(
        _repeat_kernel,
        (len(tokens), ceil_div(heads, block_heads)),
        q,
        q_rot,
        out,
        out_rot,
        tokens,
        *q.stride()[:2],
        heads,
        dim,
        rot_dim,
        block_heads,
    )
    return out, out_rot
