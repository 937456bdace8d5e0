"""Grouped expert matmuls, and the sum over a token's experts.

Reduction order: each product is `matmul.py`'s (or `fp8.py`'s), so an expert's rows equal a dense
layer's. Gate and up are rounded before the activation. `combine` adds weight * output in float32,
pick by pick, and rounds once.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..formats import Fp8Weight, Weight
from ..gemm.fp8 import quantize, scale_span, scaled_tile_product
from ..gemm.matmul import tile_options, tile_product
from ..gemm.tiles import SPECIALIZED_EXPERT_ROWS, Tile, expert_tile
from ..gemm.tma import fits_tma, tiles_of
from ..launch import ceil_div, chip_of, has_hopper_kernels, launch, power_of_two
from ..primitives import await_inputs, gated, mixed
from .grouping import Groups, block_of_picks, list_blocks, most_blocks
from .persistent import persistent_expert_linear


@triton.jit(do_not_specialize=["tokens"])
def _expert_kernel(
    x_ptr: tl.tensor,
    x_scales_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    weight_scales_ptr: tl.tensor,
    weight_tiles: tl.tensor,
    out_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    members_ptr: tl.tensor,
    tokens: int,
    width: int,
    depth: int,
    expert_scales: int,
    PICKS_PER_ROW: tl.constexpr,
    GATED: tl.constexpr,
    EXPERTS: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    SPAN: tl.constexpr,
    STAGES: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EVEN_K: tl.constexpr,
    SWAPPED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    FACTORS: tl.constexpr = 2 if GATED else 1
    OUT_N: tl.constexpr = BLOCK_N // FACTORS
    block = tl.program_id(0) // tl.cdiv(width, OUT_N)
    left = tl.program_id(0) % tl.cdiv(width, OUT_N) * OUT_N
    await_inputs(PDL)
    expert, picks, live = block_of_picks(
        block, ids_ptr, counts_ptr, members_ptr, tokens, EXPERTS, BLOCK_E, BLOCK_M
    )
    if expert >= EXPERTS:
        return
    lanes = tl.arange(0, BLOCK_N)  # the gate's rows, then the same rows of up
    columns = ((left + lanes % OUT_N) % width + lanes // OUT_N * width).to(tl.int64)
    weight_ptr += expert * FACTORS * width * depth
    rows = picks // PICKS_PER_ROW
    if weight_tiles is not None:
        x_ptrs = x_ptr + rows[:, None] * depth + tl.arange(0, BLOCK_K)[None, :]
        total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for start in range(0, depth, BLOCK_K):
            x = tl.load(x_ptrs + start, mask=live[:, None], other=0.0)
            weight = weight_tiles.load([expert.to(tl.int32) * FACTORS, left, start]).reshape(
                BLOCK_N, BLOCK_K
            )
            total = tl.dot(x, weight.T, total)
    elif x_scales_ptr is None:
        total = tile_product(
            x_ptr + rows * depth,
            live,
            weight_ptr + columns * depth,
            1,
            1,
            depth,
            BLOCK_K,
            EVEN_K,
            SWAPPED,
        )
    else:
        total = scaled_tile_product(
            x_ptr,
            x_scales_ptr,
            rows,
            live,
            weight_ptr,
            weight_scales_ptr + expert * expert_scales,
            columns,
            depth,
            BLOCK_ROWS,
            SPAN,
            EVEN_K,
            STAGES,
        )
    out = total.to(out_ptr.dtype.element_ty)
    if GATED:
        gate, up = tl.split(out.reshape(BLOCK_M, 2, OUT_N).permute(0, 2, 1))
        out = gated(gate, up).to(out_ptr.dtype.element_ty)
    outputs = left + tl.arange(0, OUT_N)[None, :]
    tl.store(
        out_ptr + picks[:, None] * width + outputs, out, mask=live[:, None] & (outputs < width)
    )


def expert_linear(
    x: Tensor, weight: Weight, groups: Groups, gate: bool = False, *, tile: Tile | None = None
) -> Tensor:
    """Apply each pick's expert. x has a row per token or a row per pick;
    the result has a row per pick.

    `weight` is [experts, width, depth], or with `gate` [experts,
    2 * width, depth], gate rows first.
    """
    experts, columns, depth = weight.shape
    picks = groups.ids.numel()
    factors = 2 if gate else 1
    out = x.new_empty(picks, width := columns // factors)
    if not picks:
        return out
    item_size = 1 if isinstance(weight, Fp8Weight) else x.element_size()
    is_large = picks // experts >= SPECIALIZED_EXPERT_ROWS[item_size] and groups.counts is not None
    if tile is None and is_large and has_hopper_kernels(x.device):
        from ..hopper.products import TILE_ROWS, can_multiply, specialized_product

        if can_multiply(x, weight, gate):
            blocks = list_blocks(groups, experts, TILE_ROWS)
            scales = None
            if isinstance(weight, Fp8Weight):
                x, scales = quantize(x, weight.power_of_two_scales)
            return specialized_product(x, scales, weight, out, blocks, gate)
    tile = tile or expert_tile(picks // experts, item_size, chip_of(x.device), depth)
    operands: tuple[object, ...]
    if isinstance(weight, Fp8Weight):
        operands = (*quantize(x, weight.power_of_two_scales), weight.values, weight.scales, None)
        expert_scales = weight.scales.stride(0)
        block_rows = weight.block_rows
        span = scale_span(tile, weight, factors)
    else:
        weight = weight.contiguous()
        weight_tiles = None
        if tile.tma and depth % tile.depth == 0 and fits_tma(weight):
            weight_tiles = tiles_of(
                weight.view(-1, width, depth), factors, tile.columns // factors, tile.depth
            )
            if tile.persistent and groups.counts is not None:
                return persistent_expert_linear(
                    x, weight_tiles, list_blocks(groups, experts, tile.rows), out, tile
                )
        operands = (x.contiguous(), None, weight, None, weight_tiles)
        expert_scales = 0
        block_rows = 0
        span = 0
    launch(
        _expert_kernel,
        (most_blocks(groups, experts, tile.rows) * ceil_div(columns, tile.columns),),
        *operands,
        out,
        *groups,
        len(groups.ids),
        width,
        depth,
        expert_scales,
        picks // len(x),
        gate,
        experts,
        power_of_two(experts),
        block_rows,
        span,
        tile.stages,
        **tile_options(tile, depth),
    )
    return out


@triton.jit
def _combine_kernel(
    outputs_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    out_ptr: tl.tensor,
    width: int,
    PICKS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = mixed(outputs_ptr, weights_ptr, token, columns, width, PICKS)
    tl.store(out_ptr + token * width + columns, total, mask=columns < width)


def combine(outputs: Tensor, weights: Tensor) -> Tensor:
    """The weighted sum of outputs [tokens * picks, width] over each token's picks."""
    tokens, picks = weights.shape
    width = outputs.shape[1]
    block = 1024
    out = outputs.new_empty(tokens, width)
    grid = (tokens, ceil_div(width, block))
    launch(
        _combine_kernel, grid, outputs.contiguous(), weights.contiguous(), out, width, picks, block
    )
    return out
