"""DeepSeek-V4's clamped gate, and its FP4 experts, which stay packed.

Reduction order: `fp4_product.py`'s. Gate and up are rounded before they are clamped.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..gemm.tiles import ANY, Table, Tile, fitted, from_table
from ..launch import ceil_div, chip_of, has_hopper_kernels, launch, power_of_two
from ..mxfp4_format import Mxfp4Weight
from ..primitives import await_inputs, clamped
from .fp4_product import fp4_tile_product, reordered
from .grouping import Groups, block_of_picks, most_blocks

BLOCK = 1024
# By the mean rows of an expert. A depth is a multiple of 128, and a warp has 16 columns.
FP4_TILES: Table = (
    (8, Tile(16, 64, 256, 4, 4, swapped=True)),
    (24, Tile(32, 128, 128, 8, 4, swapped=True)),
    (56, Tile(64, 128, 128, 8, 4, swapped=True)),
    (ANY, Tile(128, 128, 128, 8, 3, swapped=True)),
)
FLOAT32_TILE = Tile(16, 32, 128, 2, 1)


@triton.jit
def _clamped_silu_mul_kernel(
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    width: int,
    LIMIT: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(x_ptr + 2 * row * width + columns, columns < width, 0.0)
    up = tl.load(x_ptr + (2 * row + 1) * width + columns, columns < width, 0.0)
    tl.store(out_ptr + row * width + columns, clamped(gate, up, LIMIT), columns < width)


def clamped_silu_mul(gate_up: Tensor, limit: float) -> Tensor:
    """As `silu_mul`, with the gate at most `limit`, and up within it."""
    tokens = len(gate_up)
    width = gate_up.shape[1] // 2
    out = gate_up.new_empty(tokens, width)
    grid = (tokens, ceil_div(width, BLOCK))
    launch(_clamped_silu_mul_kernel, grid, gate_up.contiguous(), out, width, limit, BLOCK)
    return out


@triton.jit(do_not_specialize=["tokens"])
def _fp4_expert_kernel(
    x_ptr: tl.tensor,
    words_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    out_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    members_ptr: tl.tensor,
    tokens: int,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    PICKS_PER_ROW: tl.constexpr,
    LIMIT: tl.constexpr,
    EXPERTS: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    FACTORS: tl.constexpr = 1 if LIMIT is None else 2
    OUT_N: tl.constexpr = BLOCK_N // FACTORS
    block = tl.program_id(0) // tl.cdiv(WIDTH, OUT_N)
    left = tl.program_id(0) % tl.cdiv(WIDTH, OUT_N) * OUT_N
    await_inputs(PDL)
    expert, picks, live = block_of_picks(
        block, ids_ptr, counts_ptr, members_ptr, tokens, EXPERTS, BLOCK_E, BLOCK_M
    )
    if expert >= EXPERTS:
        return
    lanes = tl.arange(0, BLOCK_N)  # the gate's rows, then the same rows of up
    columns = (expert * FACTORS + lanes // OUT_N) * WIDTH + (left + lanes % OUT_N) % WIDTH
    x_rows = x_ptr + picks // PICKS_PER_ROW * DEPTH
    total = fp4_tile_product(x_rows, live, words_ptr, scales_ptr, columns, DEPTH, BLOCK_K, STAGES)
    out = total.to(out_ptr.dtype.element_ty)
    if LIMIT is not None:
        gate, up = tl.split(out.reshape(BLOCK_M, 2, OUT_N).permute(0, 2, 1))
        out = clamped(gate, up, LIMIT)
    outputs = left + tl.arange(0, OUT_N)[None, :]
    tl.store(out_ptr + picks[:, None] * WIDTH + outputs, out, live[:, None] & (outputs < WIDTH))


def fp4_expert_linear(
    x: Tensor,
    weight: Mxfp4Weight,
    groups: Groups,
    limit: float | None = None,
    *,
    tile: Tile | None = None,
) -> Tensor:
    """As `expert_linear`. With a `limit`, the gate's rows come first, and it is clamped there."""
    experts, columns, depth = weight.shape
    picks = groups.ids.numel()
    out = x.new_empty(picks, columns if limit is None else columns // 2)
    if not picks:
        return out
    if tile is None and has_hopper_kernels(x.device):
        from ..hopper.few_rows_fp4 import few_fp4_rows_linear, suits_few_fp4_rows

        if suits_few_fp4_rows(x, weight, groups):
            return few_fp4_rows_linear(x, weight, groups, limit, out)
    if x.itemsize == 4:
        tile = tile or FLOAT32_TILE
    chip = chip_of(x.device)
    # Hopper's tiles are known to fit. Elsewhere all is counted at the size of x.
    tile = tile or fitted(from_table(FP4_TILES, picks // experts), 1 if chip.is_hopper else 2, chip)
    launch(
        _fp4_expert_kernel,
        (most_blocks(groups, experts, tile.rows) * ceil_div(columns, tile.columns),),
        reordered(x),
        weight.blocks.view(torch.int32),
        weight.scales.view(torch.int32),
        out,
        *groups,
        len(groups.ids),
        out.shape[1],
        depth,
        picks // len(x),
        limit,
        experts,
        power_of_two(experts),
        tile.rows,
        tile.columns,
        math.gcd(tile.depth, depth),
        tile.stages,
        num_warps=tile.warps,
    )
    return out
