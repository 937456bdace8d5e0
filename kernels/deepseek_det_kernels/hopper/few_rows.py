"""A linear layer, or a matrix for each head, for a few tokens.

Such a product waits for memory twice, and then for one long chain of sums. So a program copies its
share of the weight while the kernel before it still runs, and then has only the chain left.

Reduction order: that of `gemm/matmul.py`, and the same bits.
"""

import functools
from typing import NamedTuple, cast

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from ..launch import ceil_div, chip_of, launch, power_of_two
from ..primitives import await_briefly, await_inputs

WARP_COLUMNS = gl.constexpr(16)
STEP = gl.constexpr(256)
MOST_SHARED_BYTES = 192 * 2**10
MOST_HEAD_ROWS = 16


class _Tile(NamedTuple):
    rows: int
    warps: int
    stages: int  # steps along the depth that it holds at once


@gluon.jit(do_not_specialize=["height"])
def _few_rows_kernel(
    x_ptr: gl.tensor,
    weight_ptr: gl.tensor,
    out_ptr: gl.tensor,
    height: int,
    x_row: int,
    HEAD_WIDTH: gl.constexpr,
    WIDTH: gl.constexpr,
    DEPTH: gl.constexpr,
    ROWS: gl.constexpr,
    STAGES: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    WARPS: gl.constexpr = gl.num_warps()
    COLUMNS: gl.constexpr = WARP_COLUMNS * WARPS
    STEPS: gl.constexpr = DEPTH // STEP
    copying: gl.constexpr = gl.BlockedLayout([1, 8], [1, 32], [WARPS, 1], [1, 0])
    memory: gl.constexpr = gl.SwizzledSharedLayout(8, 1, 8, [1, 0])
    product: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [WARPS, 1], [16, 8])
    kind: gl.constexpr = weight_ptr.dtype.element_ty
    weights = ()  # type: tuple
    xs = ()  # type: tuple
    for _ in gl.static_range(STAGES):  # apart, or the compiler puts a barrier between their copies
        weights += (gl.allocate_shared_memory(kind, [COLUMNS, STEP], memory),)
        xs += (gl.allocate_shared_memory(kind, [ROWS, STEP], memory),)

    left = gl.program_id(0) * COLUMNS
    top = gl.program_id(1) * ROWS
    inner = gl.arange(0, STEP, gl.SliceLayout(0, copying))[None, :]
    columns = gl.minimum(left + gl.arange(0, COLUMNS, gl.SliceLayout(1, copying)), WIDTH - 1)
    weight_ptrs = weight_ptr + columns[:, None] * DEPTH + inner
    for step in gl.static_range(STAGES):
        async_copy.async_copy_global_to_shared(weights[step], weight_ptrs + step * STEP)
    rows = top + gl.arange(0, ROWS, gl.SliceLayout(1, copying))[:, None]
    x_ptrs = x_ptr + left // HEAD_WIDTH * DEPTH + rows * x_row + inner
    await_inputs(PDL)
    for step in gl.static_range(STAGES):
        async_copy.async_copy_global_to_shared(xs[step], x_ptrs + step * STEP, rows < height)
        async_copy.commit_group()

    total = gl.zeros([COLUMNS, ROWS], gl.float32, product)  # transposed
    for step in gl.static_range(STEPS):
        if step == 0 or STAGES < STEPS:
            async_copy.wait_group(STAGES - 1 if STAGES < STEPS else 0)
            gl.thread_barrier()
        weight = weights[step % STAGES].load(gl.DotOperandLayout(0, product, 2))
        x = xs[step % STAGES].permute((1, 0)).load(gl.DotOperandLayout(1, product, 2))
        if step + STAGES < STEPS:
            gl.thread_barrier()
            ahead = (step + STAGES) * STEP
            async_copy.async_copy_global_to_shared(weights[step % STAGES], weight_ptrs + ahead)
            async_copy.async_copy_global_to_shared(xs[step % STAGES], x_ptrs + ahead, rows < height)
        if STAGES < STEPS:
            async_copy.commit_group()
        total = mma_v2(weight, x, total)
    out_columns = left + gl.arange(0, COLUMNS, gl.SliceLayout(1, product))[:, None]
    out_rows = top + gl.arange(0, ROWS, gl.SliceLayout(0, product))[None, :]
    live = (out_rows < height) & (out_columns < WIDTH)
    gl.store(out_ptr + out_rows * WIDTH + out_columns, total.to(out_ptr.dtype.element_ty), live)


@functools.lru_cache(maxsize=4096)
def _tile(height: int, width: int, depth: int, processors: int) -> _Tile | None:
    """The smallest that needs at most a program for each processor."""
    for rows, warps in ((8, 1), (8, 2), (16, 2), (8, 4)):
        columns = warps * WARP_COLUMNS.value
        if ceil_div(height, rows) * ceil_div(width, columns) <= processors:
            room = MOST_SHARED_BYTES // ((rows + columns) * STEP.value * 2)
            return _Tile(rows, warps, min(depth // STEP.value, room))
    return None


def _is_aligned(x: Tensor, weight: Tensor) -> bool:
    strides = [stride for stride in (*x.stride(), *weight.stride()) if stride != 1]
    return (
        x.dtype in (torch.bfloat16, torch.float16)
        and 0 not in (x.numel(), weight.numel())
        and x.stride(-1) == 1
        and not any(number % 16 for number in (*strides, x.data_ptr(), weight.data_ptr()))
    )


def suits_few_rows(x: Tensor, weight: Tensor) -> bool:
    width, depth = weight.shape
    return (
        _tile(len(x), width, depth, chip_of(x.device).processors) is not None
        and depth % STEP.value == 0
        and weight.is_contiguous()
        and _is_aligned(x, weight)
    )


def few_rows_linear(x: Tensor, weight: Tensor, out: Tensor) -> Tensor:
    """Fill the contiguous `out`. No kernel in flight may be writing the weight.

    x may hold several heads side by side. Each then has its share of the weight's rows.
    """
    width, depth = weight.shape
    head_width = width * depth // x.shape[1]
    tile = cast(_Tile, _tile(len(x), width, depth, chip_of(x.device).processors))
    launch(
        _few_rows_kernel,
        (ceil_div(width, tile.warps * WARP_COLUMNS.value), ceil_div(len(x), tile.rows)),
        *(x, weight, out, len(x), x.stride(0), head_width, width, depth, tile.rows, tile.stages),
        num_warps=tile.warps,
    )
    return out


@gluon.jit(do_not_specialize=["height"])
def _few_heads_kernel(
    x_ptr: gl.tensor,
    weight_ptr: gl.tensor,
    out_ptr: gl.tensor,
    height: int,
    x_row: int,
    x_head: int,
    weight_head: int,
    WIDTH: gl.constexpr,
    DEPTH: gl.constexpr,
    ROWS: gl.constexpr,
    BY_DEPTH: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    """With BY_DEPTH, a head's matrix lies as [depth, width]."""
    WARPS: gl.constexpr = gl.num_warps()
    COLUMNS: gl.constexpr = WARP_COLUMNS * WARPS
    copying: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [WARPS, 1], [1, 0])
    down: gl.constexpr = gl.SliceLayout(1, copying)
    across: gl.constexpr = gl.SliceLayout(0, copying)
    memory: gl.constexpr = gl.SwizzledSharedLayout(8, 1, 8, [1, 0])
    product: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [WARPS, 1], [16, 8])
    kind: gl.constexpr = weight_ptr.dtype.element_ty
    left = gl.program_id(0) * COLUMNS
    head = gl.program_id(1)
    weight_ptr += head * weight_head
    inner = gl.arange(0, DEPTH, across)[None, :]
    if BY_DEPTH:
        cells = gl.arange(0, DEPTH, down)[:, None] * WIDTH + gl.arange(0, COLUMNS, across)[None, :]
        cells += left
    else:
        cells = (left + gl.arange(0, COLUMNS, down))[:, None] * DEPTH + inner
    weights = gl.allocate_shared_memory(kind, cells.shape, memory)
    xs = gl.allocate_shared_memory(kind, [ROWS, DEPTH], memory)
    async_copy.async_copy_global_to_shared(weights, weight_ptr + cells)
    rows = gl.arange(0, ROWS, down)[:, None]
    x_ptrs = x_ptr + head * x_head + rows * x_row + inner
    await_briefly(PDL)
    async_copy.async_copy_global_to_shared(xs, x_ptrs, rows < height)
    async_copy.commit_group()
    async_copy.wait_group(0)
    gl.thread_barrier()

    tall = weights.permute((1, 0)) if BY_DEPTH else weights
    weight = tall.load(gl.DotOperandLayout(0, product, 2))
    x = xs.permute((1, 0)).load(gl.DotOperandLayout(1, product, 2))
    total = mma_v2(weight, x, gl.zeros([COLUMNS, ROWS], gl.float32, product))
    out_columns = left + gl.arange(0, COLUMNS, gl.SliceLayout(1, product))[:, None]
    out_rows = gl.arange(0, ROWS, gl.SliceLayout(0, product))[None, :]
    out_ptrs = out_ptr + (out_rows * gl.num_programs(1) + head) * WIDTH + out_columns
    gl.store(out_ptrs, total.to(kind), out_rows < height)


def suits_few_heads(x: Tensor, matrices: Tensor) -> bool:
    _, depth, width = matrices.shape
    return (
        len(x) <= MOST_HEAD_ROWS
        and depth in (128, 256, 512)
        and width % 64 == 0
        and matrices.stride()[1:] in ((width, 1), (1, depth))
        and _is_aligned(x, matrices)
    )


def few_heads_product(x: Tensor, matrices: Tensor, out: Tensor) -> Tensor:
    """Fill out [tokens, heads, width], from matrices [heads, depth, width] that are at rest."""
    heads, depth, width = matrices.shape
    by_depth = matrices.stride(2) == 1
    warps = 4 if by_depth else 1
    launch(
        _few_heads_kernel,
        (width // (warps * WARP_COLUMNS.value), heads),
        *(x, matrices, out, len(x), *x.stride()[:2], matrices.stride(0), width, depth),
        ROWS=power_of_two(len(x), 8),
        BY_DEPTH=by_depth,
        num_warps=warps,
    )
    return out
