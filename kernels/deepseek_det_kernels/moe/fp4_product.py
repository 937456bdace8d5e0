"""Products with FP4 weights, in the order in which a thread widens them with the fewest steps.

Reduction order: each output has one float32 accumulator, walked along K in blocks of 128. Within a
block, weight 32 a + 2 b + c comes in place 8 b + 2 a + c. A thread's
share of the instruction's operand is then one run of 32 weights, and a pair makes one register.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..chips import Chip
from ..gemm.tiles import ANY, Table, Tile, fitted, from_table
from ..launch import ceil_div, launch
from ..primitives import await_inputs
from ..weight_formats import MX_DEPTH
from ..widening import EIGHT_NUMBERS, FP4_AS_NUMBERS, FP4_DEFICIT, TWICE, widened_slowly

DEPTH = tl.constexpr(MX_DEPTH)
BLOCKS_PER_PROGRAM = 8
# In bfloat16 the widened weights are this power of two too small, and the total makes up for it.
# So one factor holds both a scale up to 2 ** 33 and the 2 ** 126 that the codes lack.
SHORTFALL = tl.constexpr(32)
# By the mean rows of an expert. A depth is a multiple of 128, and a warp has 16 columns.
TILES: Table = (
    (8, Tile(16, 64, 256, 4, 4, swapped=True)),
    (24, Tile(32, 128, 128, 8, 4, swapped=True)),
    (56, Tile(64, 128, 128, 8, 4, swapped=True)),
    (ANY, Tile(128, 128, 128, 8, 3, swapped=True)),
)
FLOAT32_TILE = Tile(16, 32, 128, 2, 1)


def fp4_tile(rows_per_expert: int, item_size: int, chip: Chip) -> Tile:
    if item_size == 4:
        return FLOAT32_TILE
    # Hopper's tiles are known to fit. Elsewhere the weights are counted at the size of x.
    return fitted(from_table(TILES, rows_per_expert), 1 if chip.is_hopper else 2, chip)


@triton.jit(do_not_specialize=["blocks"])
def _reorder_kernel(
    x_ptr: tl.tensor, out_ptr: tl.tensor, blocks: int, BLOCKS: tl.constexpr, PDL: tl.constexpr
) -> None:
    await_inputs(PDL)
    own = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)[:, None]
    cells = own * DEPTH + tl.arange(0, DEPTH)[None, :]
    x = tl.reshape(tl.load(x_ptr + cells, own < blocks), (BLOCKS, 4, 16, 2))
    x = tl.reshape(tl.permute(x, (0, 2, 1, 3)), (BLOCKS, DEPTH))
    tl.store(out_ptr + cells, x, own < blocks)


def reordered(x: Tensor) -> Tensor:
    """Reorder the columns of x [rows, depth] into the order of the sum."""
    out = x.new_empty(x.shape)
    blocks = x.numel() // MX_DEPTH
    grid = (ceil_div(blocks, BLOCKS_PER_PROGRAM),)
    launch(_reorder_kernel, grid, x.contiguous(), out, blocks, BLOCKS_PER_PROGRAM)
    return out


@triton.jit
def _widened(words: tl.tensor, scales: tl.tensor, dtype: tl.constexpr) -> tl.tuple:
    """The eight weights of each int32."""
    if dtype == tl.bfloat16:
        operands = [words, tl.minimum(scales + (FP4_DEFICIT - SHORTFALL), 255) * TWICE]
        code: tl.constexpr = FP4_AS_NUMBERS
        return tl.inline_asm_elementwise(code[0], code[1], operands, EIGHT_NUMBERS, True, 1)
    else:
        return widened_slowly(words, scales, 4, dtype)


@triton.jit
def fp4_tile_product(
    x_rows: tl.tensor,
    live_rows: tl.tensor,
    words_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    columns: tl.tensor,
    depth: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tensor:
    """The float32 products of `reordered` rows that start at the given pointers, and the weight's
    rows `columns`. Its codes and its scales are both read as int32.
    """
    BLOCK_N: tl.constexpr = columns.shape[0]
    WARPS: tl.constexpr = BLOCK_N // 16  # if the launch has another number, it is only slower
    dtype: tl.constexpr = x_rows.dtype.element_ty
    # A load gives each warp 8 rows in turn, and the instruction 16. Loading the rows in the order
    # that undoes this keeps the weights in their registers.
    columns = tl.reshape(tl.permute(tl.reshape(columns, (WARPS, 2, 8)), (1, 0, 2)), (BLOCK_N, 1))
    x_ptrs = x_rows[None, :] + tl.arange(0, DEPTH)[:, None]
    word_ptrs = words_ptr + columns * (depth // 8) + tl.arange(0, DEPTH // 8)[None, :]
    scale_ptrs = scales_ptr + columns * (depth // DEPTH)
    shifts = tl.arange(0, DEPTH // 8)[None, :] // 4 * 8
    total = tl.zeros((BLOCK_N, x_rows.shape[0]), tl.float32)
    for first in tl.range(0, depth // DEPTH, BLOCK_K // DEPTH, num_stages=STAGES):
        for ahead in tl.static_range(BLOCK_K // DEPTH):
            block = first + ahead
            x = tl.load(x_ptrs + block * DEPTH, live_rows[None, :], 0.0)
            words = tl.load(word_ptrs + block * (DEPTH // 8))
            w = _widened(words, tl.load(scale_ptrs + block) >> shifts & 255, dtype)
            even = tl.join(tl.join(w[0], w[4]), tl.join(w[2], w[6]))
            odd = tl.join(tl.join(w[1], w[5]), tl.join(w[3], w[7]))
            weights = tl.reshape(tl.join(even, odd), (2, WARPS, 8, 4, 16, 2))
            weights = tl.reshape(tl.permute(weights, (1, 0, 2, 4, 3, 5)), (BLOCK_N, DEPTH))
            total = tl.dot(weights, x, total, input_precision="ieee")
    if dtype == tl.bfloat16:
        total *= 2.0**SHORTFALL
    return tl.trans(total)
