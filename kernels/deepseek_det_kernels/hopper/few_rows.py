"""A linear layer for a few tokens.

Such a product waits for memory twice, and then for one long chain of sums. So a program copies its
whole share of the weight while the kernel before it still runs, and then has only the chain left.

Reduction order: that of `gemm/matmul.py`, and the same bits.
"""

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from ..launch import ceil_div, chip_of, launch
from ..primitives import await_inputs

MOST_ROWS = 8
ROWS = gl.constexpr(MOST_ROWS)
WARP_COLUMNS = gl.constexpr(16)
STEP = gl.constexpr(256)
MOST_SHARED_BYTES = 192 * 2**10


@gluon.jit(do_not_specialize=["height"])
def _few_rows_kernel(
    x_ptr: gl.tensor,
    weight_ptr: gl.tensor,
    out_ptr: gl.tensor,
    height: int,
    x_row: int,
    WIDTH: gl.constexpr,
    DEPTH: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    WARPS: gl.constexpr = gl.num_warps()
    COLUMNS: gl.constexpr = WARP_COLUMNS * WARPS
    STEPS: gl.constexpr = DEPTH // STEP
    copying: gl.constexpr = gl.BlockedLayout([1, 8], [1, 32], [WARPS, 1], [1, 0])
    memory: gl.constexpr = gl.SwizzledSharedLayout(8, 1, 8, [1, 0])
    product: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [WARPS, 1], [16, 8])
    kind: gl.constexpr = weight_ptr.dtype.element_ty
    weights = gl.allocate_shared_memory(kind, [STEPS, COLUMNS, STEP], memory)
    xs = gl.allocate_shared_memory(kind, [STEPS, ROWS, STEP], memory)

    left = gl.program_id(0) * COLUMNS
    inner = gl.arange(0, STEP, gl.SliceLayout(0, copying))[None, :]
    columns = gl.minimum(left + gl.arange(0, COLUMNS, gl.SliceLayout(1, copying)), WIDTH - 1)
    weight_ptrs = weight_ptr + columns[:, None] * DEPTH + inner
    for step in gl.static_range(STEPS):
        async_copy.async_copy_global_to_shared(weights.index(step), weight_ptrs + step * STEP)
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, copying))[:, None]
    x_ptrs = x_ptr + rows * x_row + inner
    await_inputs(PDL)
    for step in gl.static_range(STEPS):
        async_copy.async_copy_global_to_shared(xs.index(step), x_ptrs + step * STEP, rows < height)
    async_copy.commit_group()
    async_copy.wait_group(0)
    gl.thread_barrier()

    total = gl.zeros([COLUMNS, ROWS], gl.float32, product)  # transposed
    for step in gl.static_range(STEPS):
        weight = weights.index(step).load(gl.DotOperandLayout(0, product, 2))
        x = xs.index(step).permute((1, 0)).load(gl.DotOperandLayout(1, product, 2))
        total = mma_v2(weight, x, total)
    out_columns = left + gl.arange(0, COLUMNS, gl.SliceLayout(1, product))[:, None]
    out_rows = gl.arange(0, ROWS, gl.SliceLayout(0, product))[None, :]
    live = (out_rows < height) & (out_columns < WIDTH)
    gl.store(out_ptr + out_rows * WIDTH + out_columns, total.to(out_ptr.dtype.element_ty), live)


def _warps(weight: Tensor) -> int:
    """So that there is at most a program for each processor."""
    processors = chip_of(weight.device).processors
    return 1 if len(weight) <= WARP_COLUMNS.value * processors else 2


def suits_few_rows(x: Tensor, weight: Tensor) -> bool:
    width, depth = weight.shape
    columns = _warps(weight) * WARP_COLUMNS.value
    return (
        0 < len(x) <= MOST_ROWS
        and x.dtype in (torch.bfloat16, torch.float16)
        and 0 < width <= columns * chip_of(x.device).processors
        and 0 < (columns + MOST_ROWS) * depth * 2 <= MOST_SHARED_BYTES
        and depth % STEP.value == 0
        and weight.is_contiguous()
        and x.stride(1) == 1
        and not (x.stride(0) % 16 or x.data_ptr() % 16 or weight.data_ptr() % 16)
    )


def few_rows_linear(x: Tensor, weight: Tensor, out: Tensor) -> Tensor:
    """Fill the contiguous `out`. The kernel before this one must not be writing the weight."""
    width, depth = weight.shape
    warps = _warps(weight)
    grid = (ceil_div(width, warps * WARP_COLUMNS.value),)
    launch(
        _few_rows_kernel, grid, x, weight, out, len(x), x.stride(0), width, depth, num_warps=warps
    )
    return out
