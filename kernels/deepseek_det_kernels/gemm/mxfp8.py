"""Products with FP8 weights whose scales are powers of two. The weights are widened in registers.

Such a weight is exact in bfloat16, and the activations are not quantized. Blocks of 32 would leave
FP8 tensor cores no quicker than that, as each instruction's result would need scaling.

Reduction order: `matmul.py`'s, so the bits are those of the dequantized weight.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..chips import Chip
from ..launch import ceil_div, chip_of, has_hopper_kernels, launch
from ..primitives import await_inputs, opaque, prefetch
from ..weight_formats import MX_DEPTH, Mxfp8Weight, map_tensors
from ..widening import FOUR_NUMBERS, FP8_AS_NUMBERS, FP8_DEFICIT, TWICE, widened_slowly
from .matmul import matmul, tile_indices
from .tiles import ANY, Table, Tile, fitted, from_table

DEPTH = tl.constexpr(MX_DEPTH)  # whose scales are one int32
HALF = tl.constexpr(MX_DEPTH // 2)  # the columns that are shuffled together
# By the rows of x. A warp has 16 columns.
TILES: Table = (
    (16, Tile(16, 64, 128, 4, 6, swapped=True)),
    (32, Tile(32, 64, 128, 4, 6, swapped=True)),
    (128, Tile(64, 64, 128, 4, 5, swapped=True)),
    (ANY, Tile(128, 128, 128, 8, 3, swapped=True)),
)
MOST_ROWS = 384  # from here on it is quicker to dequantize the whole weight first
PREFETCHED_LINES = 32  # of each row, while the kernel before still runs
DEQUANTIZED_ROWS = 32  # to a program


def mxfp8_tile(rows: int, chip: Chip) -> Tile:
    tile = fitted(from_table(TILES, rows), 1 if chip.is_hopper else 2, chip)
    # Triton cannot pipeline `opaque` in front of this instruction.
    return tile._replace(stages=1) if chip.abilities.instruction == "tcgen05" else tile


@triton.jit
def _widened(
    words: tl.tensor, scales: tl.tensor, HALF_INDEX: tl.constexpr, dtype: tl.constexpr
) -> tl.tensor:
    """The weights [rows, 64] of words [rows, 16], in the order of the sum."""
    lanes = tl.arange(0, HALF // 4)[None, :]
    scales = scales >> (16 * HALF_INDEX + lanes % 4 // 2 * 8) & 255
    if dtype == tl.bfloat16:
        operands = [words, (scales + FP8_DEFICIT) * TWICE]
        code: tl.constexpr = FP8_AS_NUMBERS
        w = tl.inline_asm_elementwise(code[0], code[1], operands, FOUR_NUMBERS, True, 1)
    else:
        w = widened_slowly(words, scales, 8, dtype)
    weights = tl.join(tl.join(w[0], w[2]), tl.join(w[1], w[3]))
    weights = tl.reshape(weights, (words.shape[0], 4, 4, 2, 2))
    return tl.reshape(tl.permute(weights, (0, 2, 3, 1, 4)), (words.shape[0], HALF))


@triton.jit
def mxfp8_tile_product(
    x_rows: tl.tensor,
    live_rows: tl.tensor,
    words_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    columns: tl.tensor,
    depth: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tensor:
    """The float32 products of the rows that start at the given pointers, and the weight's rows
    `columns`. Its codes and its scales are both read as int32.
    """
    BLOCK_N: tl.constexpr = columns.shape[0]
    WARPS: tl.constexpr = BLOCK_N // 16  # if the launch has another number, it is only slower
    dtype: tl.constexpr = x_rows.dtype.element_ty
    # A load gives each warp 8 rows in turn, and the instruction 16. Loading the rows in the order
    # that undoes this keeps the weights in their registers.
    columns = tl.reshape(tl.permute(tl.reshape(columns, (WARPS, 2, 8)), (1, 0, 2)), (BLOCK_N, 1))
    x_ptrs = x_rows[None, :] + tl.arange(0, HALF)[:, None]
    word_ptrs = words_ptr + columns * (depth // 4) + tl.arange(0, HALF // 4)[None, :]
    scale_ptrs = scales_ptr + columns // BLOCK_ROWS * (depth // DEPTH)
    total = tl.zeros((BLOCK_N, x_rows.shape[0]), tl.float32)
    for block in tl.range(depth // DEPTH, num_stages=STAGES):
        scales = tl.load(scale_ptrs + block)
        for half in tl.static_range(2):
            start = block * DEPTH + half * HALF
            x = tl.load(x_ptrs + start, live_rows[None, :], 0.0)
            weights = _widened(tl.load(word_ptrs + start // 4), scales, half, dtype)
            weights = tl.permute(tl.reshape(weights, (2, WARPS, 8, HALF)), (1, 0, 2, 3))
            weights = opaque(tl.reshape(weights, (BLOCK_N, HALF)))
            total = tl.dot(weights, x, total, input_precision="ieee")
    return tl.trans(total)


@triton.jit(do_not_specialize=["height"])
def _mxfp8_linear_kernel(
    x_ptr: tl.tensor,
    words_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    out_ptr: tl.tensor,
    height: int,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    STAGES: tl.constexpr,
    LINES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    rows, columns = tile_indices(tl.program_id(0), height, WIDTH, BLOCK_M, BLOCK_N)
    group = tl.program_id(1)
    stacked = group * WIDTH + columns % WIDTH
    if PDL:
        prefetch(words_ptr + stacked * (SIZE // 4), SIZE // 4, LINES)
    await_inputs(PDL)
    x_rows = x_ptr + (rows * GROUPS + group) * SIZE
    total = mxfp8_tile_product(
        x_rows, rows < height, words_ptr, scales_ptr, stacked, SIZE, BLOCK_ROWS, STAGES
    )
    targets = out_ptr + (rows[:, None] * GROUPS + group) * WIDTH + columns[None, :]
    tl.store(targets, total, (rows[:, None] < height) & (columns[None, :] < WIDTH))


@triton.jit
def _dequantize_kernel(
    words_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    out_ptr: tl.tensor,
    height: int,
    SIZE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    rows = (tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    live = rows < height
    scales = tl.load(scales_ptr + rows // BLOCK_ROWS * (SIZE // DEPTH) + tl.program_id(0), live, 0)
    for half in tl.static_range(2):
        starts = rows * SIZE + tl.program_id(0) * DEPTH + half * HALF
        words = tl.load(words_ptr + starts // 4 + tl.arange(0, HALF // 4)[None, :], live, 0)
        weights = _widened(words, scales, half, out_ptr.dtype.element_ty)
        tl.store(out_ptr + starts + tl.arange(0, HALF)[None, :], weights, live)


def _dequantized(weight: Mxfp8Weight, like: Tensor) -> Tensor:
    out = like.new_empty(weight.shape)
    depth = weight.shape[-1]
    height = out.numel() // depth
    grid = (depth // MX_DEPTH, ceil_div(height, DEQUANTIZED_ROWS))
    sizes = (height, depth, weight.block_rows, DEQUANTIZED_ROWS)
    launch(_dequantize_kernel, grid, *weight.words(), out, *sizes)
    return out


def mxfp8_group_linear(x: Tensor, weight: Mxfp8Weight, *, tile: Tile | None = None) -> Tensor:
    """Multiply x [tokens, groups, depth] by each group's matrix [groups, width, depth]."""
    height, groups, depth = x.shape
    width = weight.shape[1]
    x = x.contiguous()
    out = x.new_empty(height, groups, width)
    if tile is None and has_hopper_kernels(x.device):
        from ..hopper.few_rows_mxfp8 import few_mxfp8_rows_linear, suits_few_mxfp8_rows

        if suits_few_mxfp8_rows(x, weight):
            return few_mxfp8_rows_linear(x, weight, out)
    if tile is None and height > MOST_ROWS:
        matmul(x.transpose(0, 1), _dequantized(weight, x).mT, out=out.transpose(0, 1))
        return out
    tile = tile or mxfp8_tile(height, chip_of(x.device))
    launch(
        _mxfp8_linear_kernel,
        (ceil_div(height, tile.rows) * ceil_div(width, tile.columns), groups),
        *(x, *weight.words(), out, height, groups, width, depth, weight.block_rows),
        *(tile.rows, tile.columns, tile.stages, PREFETCHED_LINES),
        num_warps=tile.warps,
    )
    return out


def mxfp8_linear(x: Tensor, weight: Mxfp8Weight, *, tile: Tile | None = None) -> Tensor:
    one_group = map_tensors(weight, lambda tensor: tensor[None])
    return mxfp8_group_linear(x[:, None], one_group, tile=tile)[:, 0]
