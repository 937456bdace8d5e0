"""Products with FP4 weights, in the order in which a thread widens them with the fewest steps.

Reduction order: each output has one float32 accumulator, walked along K in blocks of 128. Within a
block, weight 32 a + 8 b + 4 c + d comes in place 32 b + 8 d + 2 a + c. A thread's share of the
instruction's operand is then one run of 32 weights, and two of a word make one register.
"""

import itertools

import triton
import triton.language as tl
from torch import Tensor

from ..chips import Chip
from ..compressed.rows import from_fp4
from ..gemm.tiles import ANY, Table, Tile, fitted, from_table
from ..launch import ceil_div, launch
from ..primitives import await_inputs
from ..weight_formats import MX_DEPTH

DEPTH = tl.constexpr(MX_DEPTH)
BLOCKS_PER_PROGRAM = 8
# In bfloat16 the widened weights are this power of two too small, and the total makes up for it.
# So one factor holds both a scale up to 2 ** 33 and the 2 ** 126 that the codes lack.
SHORTFALL = tl.constexpr(32)
WIDENED_TYPES = tl.constexpr((tl.bfloat16,) * 8)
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


def _widening(word: str, factors: str, pairs: list[str]) -> str:
    """Each multiplication copies two codes twice: to a bfloat16's sign, and to its leading bits."""
    code = f"{{ .reg .b32 upper, pair, zero; shr.u32 upper, {word}, 8; mov.b32 zero, 0x80008000;"
    places = itertools.product((word, "upper"), ((0x000F000F, 0x1040), (0x00F000F0, 0x104)))
    for target, (source, (mask, copies)) in zip(pairs, places, strict=True):
        code += f"and.b32 pair, {source}, {mask}; mul.lo.u32 pair, pair, {copies};"
        code += f"and.b32 pair, pair, 0x81C081C0; fma.rn.bf16x2 pair, pair, {factors}, zero;"
        code += f"mov.b32 {target}, pair;"
    return code + "}"


WIDEN = tl.constexpr(_widening("$8", "$9", [f"{{${at}, ${at + 4}}}" for at in range(4)]))
WIDEN_PAIRS = _widening("$4", "$5", [f"${at}" for at in range(4)])


@triton.jit(do_not_specialize=["blocks"])
def _reorder_kernel(
    x_ptr: tl.tensor, out_ptr: tl.tensor, blocks: int, BLOCKS: tl.constexpr, PDL: tl.constexpr
) -> None:
    await_inputs(PDL)
    own = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)[:, None]
    cells = own * DEPTH + tl.arange(0, DEPTH)[None, :]
    x = tl.reshape(tl.load(x_ptr + cells, own < blocks), (BLOCKS, 4, 4, 2, 4))
    x = tl.reshape(tl.permute(x, (0, 2, 4, 1, 3)), (BLOCKS, DEPTH))
    tl.store(out_ptr + cells, x, own < blocks)


def reordered(x: Tensor) -> Tensor:
    """x [rows, depth], in the order of the sum."""
    out = x.new_empty(x.shape)
    blocks = x.numel() // MX_DEPTH
    grid = (ceil_div(blocks, BLOCKS_PER_PROGRAM),)
    launch(_reorder_kernel, grid, x.contiguous(), out, blocks, BLOCKS_PER_PROGRAM)
    return out


@triton.jit
def _widened(words: tl.tensor, scales: tl.tensor, dtype: tl.constexpr) -> tl.tuple:
    """The eight weights of each int32, from its lowest bits up."""
    if dtype == tl.bfloat16:
        factors = tl.minimum(scales + (126 - SHORTFALL), 255) * 0x800080
        return tl.inline_asm_elementwise(
            WIDEN, "=h,=h,=h,=h,=h,=h,=h,=h,r,r", [words, factors], WIDENED_TYPES, True, pack=1
        )
    else:
        factors = tl.maximum(scales << 23, 1 << 22).to(tl.float32, bitcast=True)
        weights = ()  # type: tuple
        for place in tl.static_range(8):
            weights += ((from_fp4(words >> 4 * place) * factors).to(dtype),)
        return weights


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
            weights = tl.reshape(tl.join(even, odd), (2, WARPS, 8, 4, 4, 2, 4))
            weights = tl.reshape(tl.permute(weights, (1, 0, 2, 4, 6, 3, 5)), (BLOCK_N, DEPTH))
            total = tl.dot(weights, x, total, input_precision="ieee")
    if dtype == tl.bfloat16:
        total *= 2.0**SHORTFALL
    return tl.trans(total)
