"""Block FP8: activations quantized per token and 128 channels, times weights with 128 x 128 scales.

Reduction order: one product per run of 128 channels, from a zero accumulator. The token's scale
times the weight's multiplies it as it is added to a float32 total (one FMA), from the first run to
the last.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from ..launch import ceil_div, chip_of, has_hopper_kernels, launch
from ..primitives import await_inputs
from ..weight_formats import FP8_BLOCK, Fp8Weight, Rows
from .matmul import tile_indices
from .quantize import RUN, quantize
from .split_fp8 import split_fp8_linear, suits_split
from .tiles import Tile, dense_tile, fills_specialized_tiles, fitted, swapped


@triton.jit
def scaled_tile_product(
    x_ptr: tl.tensor,
    x_scales_ptr: tl.tensor,
    rows: tl.tensor,
    live_rows: tl.tensor,
    weight_ptr: tl.tensor,
    weight_scales_ptr: tl.tensor,
    columns: tl.tensor,
    depth: int,
    BLOCK_ROWS: tl.constexpr,
    SPAN: tl.constexpr,
    EVEN_K: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tensor:
    """The float32 products of the given rows of x and of the weight. `scale_span` gives SPAN."""
    inner = tl.arange(0, RUN)[None, :]
    runs = tl.cdiv(depth, RUN)
    lanes = tl.arange(0, columns.shape[0])
    x_ptrs = x_ptr + rows[:, None] * depth + inner
    weight_ptrs = weight_ptr + columns[:, None] * depth + inner
    scale_rows = columns // BLOCK_ROWS * runs
    if SPAN:
        total = tl.zeros((rows.shape[0], columns.shape[0]), tl.float32)
        span_ptrs = ()  # type: tuple
        for first in tl.static_range(0, columns.shape[0], SPAN):
            span_ptrs += (weight_scales_ptr + tl.sum(tl.where(lanes == first, scale_rows, 0), 0),)
    else:
        total = tl.zeros((columns.shape[0], rows.shape[0]), tl.float32)
    for run in tl.range(runs, num_stages=STAGES):
        start = run * RUN
        if EVEN_K:
            x = tl.load(x_ptrs + start, mask=live_rows[:, None], other=0.0)
            weight = tl.load(weight_ptrs + start)
        else:
            x = tl.load(
                x_ptrs + start, mask=live_rows[:, None] & (inner < depth - start), other=0.0
            )
            weight = tl.load(weight_ptrs + start, mask=inner < depth - start, other=0.0)
        x_scales = tl.load(x_scales_ptr + rows * runs + run, mask=live_rows, other=0.0)
        if SPAN:
            scales = (x_scales * tl.load(span_ptrs[0] + run))[:, None]
            for span in tl.static_range(1, len(span_ptrs)):
                later = (x_scales * tl.load(span_ptrs[span] + run))[:, None]
                scales = tl.where(lanes[None, :] >= span * SPAN, later, scales)
            total = tl.fma(tl.dot(x, weight.T), scales, total)
        else:
            scales = x_scales[None, :] * tl.load(weight_scales_ptr + scale_rows + run)[:, None]
            total = tl.fma(tl.dot(weight, x.T), scales, total)
    if not SPAN:
        total = total.T
    return total


def scale_span(tile: Tile, weight: Fp8Weight, factors: int = 1) -> int:
    """How many neighbouring columns of the tile share a scale;
    0 asks for the swapped form, which needs no sharing.
    """
    span = math.gcd(tile.columns // factors, weight.block_rows)
    return 0 if tile.swapped or span < 32 else span


@triton.jit(do_not_specialize=["height"])
def _fp8_linear_kernel(
    x_ptr: tl.tensor,
    x_scales_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    weight_scales_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    height: int,
    width: int,
    depth: int,
    BLOCK_ROWS: tl.constexpr,
    SPAN: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    EVEN_K: tl.constexpr,
    STAGES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    rows, columns = tile_indices(tl.program_id(0), height, width, BLOCK_M, BLOCK_N)
    await_inputs(PDL)
    total = scaled_tile_product(
        x_ptr,
        x_scales_ptr,
        rows,
        rows < height,
        weight_ptr,
        weight_scales_ptr,
        columns % width,
        depth,
        BLOCK_ROWS,
        SPAN,
        EVEN_K,
        STAGES,
    )
    if bias_ptr is not None:
        total += tl.load(bias_ptr + columns % width).to(tl.float32)[None, :]
    live = (rows[:, None] < height) & (columns[None, :] < width)
    tl.store(out_ptr + rows[:, None] * width + columns[None, :], total, mask=live)


def fp8_linear(
    x: Rows, weight: Fp8Weight, bias: Tensor | None = None, *, tile: Tile | None = None
) -> Tensor:
    height = len(x)
    width, depth = weight.shape
    if x.shape[1] != depth:
        raise ValueError(
            f"cannot apply a weight of shape {(width, depth)} to inputs of shape {tuple(x.shape)}"
        )
    out = x.new_empty(height, width)
    if tile is None and bias is None and suits_split(x, weight, out):
        return split_fp8_linear(x, weight, out)
    if tile is None and bias is None and has_hopper_kernels(x.device):
        from ..hopper.few_rows_fp8 import few_fp8_rows_linear, suits_few_fp8_rows
        from ..hopper.products import can_multiply, specialized_product

        if suits_few_fp8_rows(x, weight):
            return few_fp8_rows_linear(x, weight, out)
        if fills_specialized_tiles(height, width, x.device) and can_multiply(x, weight):
            return specialized_product(x, weight, out)
    tile = tile or dense_tile(1, height, width, 1, chip_of(x.device))
    if not scale_span(tile, weight):
        tile = fitted(swapped(tile), 1, chip_of(x.device))
    launch(
        _fp8_linear_kernel,
        (ceil_div(height, tile.rows) * ceil_div(width, tile.columns),),
        *quantize(x, weight.power_of_two_scales),
        weight.values,
        weight.scales,
        bias,
        out,
        height,
        width,
        depth,
        weight.block_rows,
        scale_span(tile, weight),
        tile.rows,
        tile.columns,
        depth % FP8_BLOCK == 0,
        tile.stages,
        num_warps=tile.warps,
    )
    return out
