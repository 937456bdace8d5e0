"""mm, bmm and linear.

Reduction order: each output has one float32 accumulator, walked along K from 0. K is never split,
so an output's bits depend on neither the rows nor the columns beside it. Bias is added in float32,
and the result is rounded once.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..checks import product_output
from ..launch import ceil_div, chip_of, launch
from ..primitives import await_inputs, prefetch, tile_corner
from .tiles import Tile, dense_tile, for_product
from .tma import fits_tma, tma_matmul

# A product this small waits for memory, not for arithmetic,
# so it asks for the start of its weights early.
PREFETCH_ROWS = 64
PREFETCH_BLOCKS = 512
PREFETCH_LINES = 32


@triton.jit
def tile_product(
    a_rows: tl.tensor,
    live_rows: tl.tensor,
    b_columns: tl.tensor,
    a_step: int,
    b_step: int,
    depth: int,
    BLOCK_K: tl.constexpr,
    EVEN_K: tl.constexpr,
    SWAPPED: tl.constexpr,
) -> tl.tensor:
    """The float32 products of the rows and columns that start at the given pointers."""
    inner = tl.arange(0, BLOCK_K)
    a_ptrs = a_rows[:, None] + inner[None, :].to(tl.int64) * a_step
    b_ptrs = b_columns[None, :] + inner[:, None].to(tl.int64) * b_step
    total = tl.zeros((a_rows.shape[0], b_columns.shape[0]), tl.float32)
    if SWAPPED:
        total = tl.trans(total)
    for start in range(0, depth, BLOCK_K):
        if EVEN_K:
            a = tl.load(a_ptrs, mask=live_rows[:, None], other=0.0)
            b = tl.load(b_ptrs)
        else:
            a = tl.load(
                a_ptrs, mask=live_rows[:, None] & (inner[None, :] < depth - start), other=0.0
            )
            b = tl.load(b_ptrs, mask=inner[:, None] < depth - start, other=0.0)
        if SWAPPED:
            total = tl.dot(tl.trans(b), tl.trans(a), total, input_precision="ieee")
        else:
            total = tl.dot(a, b, total, input_precision="ieee")
        a_ptrs += BLOCK_K * tl.cast(a_step, tl.int64)
        b_ptrs += BLOCK_K * tl.cast(b_step, tl.int64)
    if SWAPPED:
        total = tl.trans(total)
    return total


@triton.jit
def tile_indices(
    index: tl.tensor, height: int, width: int, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    top, left = tile_corner(index, height, width, BLOCK_M, BLOCK_N)
    return top.to(tl.int64) + tl.arange(0, BLOCK_M), left.to(tl.int64) + tl.arange(0, BLOCK_N)


@triton.jit(do_not_specialize=["height"])
def _matmul_kernel(
    a_ptr: tl.tensor,
    b_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    height: int,
    width: int,
    depth: int,
    # Not annotated as int, which would fix them at 32 bits and hide a stride of 1 from the
    # compiler.
    a_batch: tl.tensor,
    a_row: tl.tensor,
    a_step: tl.tensor,
    b_batch: tl.tensor,
    b_step: tl.tensor,
    b_column: tl.tensor,
    out_batch: tl.tensor,
    out_row: tl.tensor,
    out_column: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EVEN_K: tl.constexpr,
    SWAPPED: tl.constexpr,
    LINES: tl.constexpr,
    B_ALONG_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    tiles = tl.cdiv(height, BLOCK_M) * tl.cdiv(width, BLOCK_N)
    batch = (tl.program_id(0) // tiles).to(tl.int64)
    rows, columns = tile_indices(tl.program_id(0) % tiles, height, width, BLOCK_M, BLOCK_N)
    a_rows = a_ptr + batch * a_batch + rows * a_row
    # Spare columns wrap, and are not stored.
    b_columns = b_ptr + batch * b_batch + columns % width * b_column
    if PDL and LINES:  # the weights start on their way while the kernel before this one runs
        if B_ALONG_K:
            prefetch(b_columns, depth, LINES)
        else:
            starts = (
                tl.min(b_columns.to(tl.int64), 0).to(b_ptr.dtype)
                + tl.arange(0, 128) % depth * b_step
            )
            prefetch(starts, 1, 1)
    await_inputs(PDL)
    total = tile_product(
        a_rows, rows < height, b_columns, a_step, b_step, depth, BLOCK_K, EVEN_K, SWAPPED
    )
    if bias_ptr is not None:
        total += tl.load(bias_ptr + columns % width).to(tl.float32)[None, :]
    out_ptrs = out_ptr + batch * out_batch + rows[:, None] * out_row + columns[None, :] * out_column
    tl.store(out_ptrs, total, mask=(rows[:, None] < height) & (columns[None, :] < width))


def tile_options(tile: Tile, depth: int) -> dict[str, int]:
    return {
        "BLOCK_M": tile.rows,
        "BLOCK_N": tile.columns,
        "BLOCK_K": tile.depth,
        "EVEN_K": depth % tile.depth == 0,
        "SWAPPED": tile.swapped,
        "num_warps": tile.warps,
        "num_stages": tile.stages,
    }


def matmul(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    *,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    tile: Tile | None = None,
) -> Tensor:
    """a @ b + bias for two matrices or two batches of them, with any strides."""
    out = product_output(a, b, bias, out, out_dtype)
    batch, height, depth = (1, *a.shape)[-3:]
    width = b.shape[-1]
    tile = tile or dense_tile(batch, height, width, a.element_size(), chip_of(a.device))
    tile = for_product(tile, depth, out.element_size())
    bias = None if bias is None else bias.contiguous()
    if tile.tma and all(map(fits_tma, (a, b if b.stride(-1) == 1 else b.mT, out))):
        tma_matmul(a, b, bias, out, tile)
        return out
    grid = (batch * ceil_div(height, tile.rows) * ceil_div(width, tile.columns),)
    strides = [stride for tensor in (a, b, out) for stride in (0, *tensor.stride())[-3:]]
    lines = (
        PREFETCH_LINES if height <= PREFETCH_ROWS and grid[0] <= PREFETCH_BLOCKS and depth else 0
    )
    launch(
        _matmul_kernel,
        grid,
        a,
        b,
        bias,
        out,
        height,
        width,
        depth,
        *strides,
        LINES=lines,
        B_ALONG_K=b.stride(-2) == 1,
        **tile_options(tile, depth),
    )
    return out
