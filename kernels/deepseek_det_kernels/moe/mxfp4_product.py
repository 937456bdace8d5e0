"""Products with MXFP4 weights, which are widened in registers and never stored so.

Reduction order: `matmul.py`'s. A weight is rounded to the activations' dtype, which is exact in
bfloat16 and float32, and each output has one float32 accumulator, walked along K from 0. On Hopper
that gives the widened weights' bits. For other chips the compiler regroups the terms within each
run of 32, alike for every tile.
"""

import triton
import triton.language as tl

from ..chips import Chip
from ..gemm.tiles import ANY, FLOAT32, Table, Tile, fitted, from_table

# By the mean number of rows an expert gets.
# The weight takes the instruction's wide side, which reads registers.
TILES: Table = (
    (8, Tile(16, 64, 128, 4, 4, True)),
    (48, Tile(64, 64, 64, 4, 4, True)),
    (ANY, Tile(128, 128, 64, 8, 3, True)),
)


def mxfp4_tile(rows_per_expert: int, item_size: int, chip: Chip) -> Tile:
    return (
        FLOAT32 if item_size == 4 else fitted(from_table(TILES, rows_per_expert), item_size, chip)
    )


@triton.jit
def _widened(leading: tl.tensor, factors: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The weights whose four bits lead each int32."""
    # The sign stays, and the rest become a float32's two lowest exponent bits and highest mantissa
    # bit.
    tiny = ((leading >> 6) & -0x7E400000).to(tl.float32, bitcast=True)
    return (tiny * 2.0**126 * factors).to(dtype)


@triton.jit
def mxfp4_tile_product(
    x_rows: tl.tensor,
    live_rows: tl.tensor,
    blocks_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    columns: tl.tensor,
    runs: int,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """The float32 products of the rows of x that start at the given pointers and the weight's rows
    `columns`.
    """
    BLOCK_N: tl.constexpr = columns.shape[0]
    RUNS: tl.constexpr = BLOCK_K // 32
    dtype: tl.constexpr = x_rows.dtype.element_ty
    inner = tl.arange(0, BLOCK_K)
    own_bytes = tl.arange(0, BLOCK_K // 2)
    own_runs = tl.arange(0, RUNS)
    x_ptrs = x_rows[None, :] + inner[:, None]
    block_ptrs = blocks_ptr + columns[:, None] * (runs * 16) + own_bytes[None, :]
    scale_ptrs = scales_ptr + columns[:, None] * runs + own_runs[None, :]
    total = tl.zeros((BLOCK_N, x_rows.shape[0]), tl.float32)
    # Scales are too narrow for the compiler to prefetch, so each step loads the next one's.
    scales = tl.load(scale_ptrs, mask=own_runs[None, :] < runs, other=0)
    for start in range(0, runs, RUNS):
        left = runs - start
        x = tl.load(x_ptrs, mask=live_rows[None, :] & (inner[:, None] < left * 32), other=0.0)
        packed = tl.load(block_ptrs, mask=own_bytes[None, :] < left * 16, other=0)
        factors = tl.maximum(scales.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)[
            :, :, None
        ]
        scale_ptrs += RUNS
        scales = tl.load(scale_ptrs, mask=own_runs[None, :] < left - RUNS, other=0)
        codes = tl.reshape(packed, (BLOCK_N, RUNS, 16)).to(tl.int32)
        pairs = tl.join(
            _widened(codes << 28, factors, dtype), _widened(codes << 24, factors, dtype)
        )
        total = tl.dot(tl.reshape(pairs, (BLOCK_N, BLOCK_K)), x, total, input_precision="ieee")
        x_ptrs += BLOCK_K
        block_ptrs += BLOCK_K // 2
    return tl.trans(total)
