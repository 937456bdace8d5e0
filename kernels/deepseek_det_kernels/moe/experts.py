"""The grouped product of a layer's experts, in any weight format, and the sum over a token's picks.

Reduction order: that of the format's tile product, so an expert's rows equal a dense layer's. A
bias is added in float32. Gate and up are rounded before the activation. `combine` adds weight *
output in float32, pick by pick within a leaf, and rounds. Then it adds the leaves likewise.
"""

import math
from functools import singledispatch
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..formats import Activation, Mixture
from ..gemm.fp8 import scale_span, scaled_tile_product
from ..gemm.matmul import tile_options, tile_product
from ..gemm.mxfp8 import mxfp8_tile, mxfp8_tile_product
from ..gemm.quantize import quantize
from ..gemm.split_fp8 import split_fp8_linear, suits_split
from ..gemm.tiles import SPECIALIZED_EXPERT_ROWS, Tile, expert_tile
from ..gemm.tma import fits_tma, tiles_of
from ..launch import ceil_div, chip_of, has_hopper_kernels, launch, power_of_two
from ..primitives import activated, await_inputs, mixed
from ..weight_formats import Fp4Weight, Fp8Weight, Mxfp4Weight, Mxfp8Weight, Weight, tensors_of
from .fp4_product import fp4_tile, fp4_tile_product, reordered
from .grouping import Groups, block_of_picks, list_blocks, most_blocks
from .mxfp4_product import mxfp4_tile, mxfp4_tile_product
from .persistent import persistent_expert_linear


@triton.jit(do_not_specialize=["tokens"])
def _expert_kernel(
    x_ptr: tl.tensor,
    x_scales_ptr: tl.tensor,
    weight_ptr: tl.tensor,  # a descriptor for the product "tma"
    scales_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    members_ptr: tl.tensor,
    tokens: int,
    PRODUCT: tl.constexpr,
    SIZES: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    PICKS_PER_ROW: tl.constexpr,
    ACTIVATION: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    EXPERTS: tl.constexpr,
    BLOCK_E: tl.constexpr,
    STAGES: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EVEN_K: tl.constexpr,
    SWAPPED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    FACTORS: tl.constexpr = 1 if ACTIVATION is None else 2
    OUT_N: tl.constexpr = BLOCK_N // FACTORS
    block = tl.program_id(0) // tl.cdiv(WIDTH, OUT_N)
    left = tl.program_id(0) % tl.cdiv(WIDTH, OUT_N) * OUT_N
    await_inputs(PDL)
    expert, picks, live = block_of_picks(
        block, ids_ptr, counts_ptr, members_ptr, tokens, EXPERTS, BLOCK_E, BLOCK_M
    )
    if expert >= EXPERTS:
        return
    # The tile's rows of the expert's matrix. Spare ones wrap around, and are not stored.
    lanes = tl.arange(0, BLOCK_N)
    if INTERLEAVED:
        columns = ((2 * left + lanes) % (2 * WIDTH)).to(tl.int64)
    else:  # the gate's rows, and then the same rows of up
        columns = ((left + lanes % OUT_N) % WIDTH + lanes // OUT_N * WIDTH).to(tl.int64)
    stacked = expert * (FACTORS * WIDTH) + columns
    rows = picks // PICKS_PER_ROW
    x_rows = x_ptr + rows * DEPTH
    if PRODUCT == "tma":
        x_ptrs = x_ptr + rows[:, None] * DEPTH + tl.arange(0, BLOCK_K)[None, :]
        total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for start in range(0, DEPTH, BLOCK_K):
            x = tl.load(x_ptrs + start, mask=live[:, None], other=0.0)
            weight = weight_ptr.load([expert.to(tl.int32) * FACTORS, left, start])
            total = tl.dot(x, weight.reshape(BLOCK_N, BLOCK_K).T, total)
    elif PRODUCT == "plain":
        starts = weight_ptr + expert * SIZES[0] + columns * SIZES[1]
        total = tile_product(x_rows, live, starts, 1, SIZES[2], DEPTH, BLOCK_K, EVEN_K, SWAPPED)
    elif PRODUCT == "fp8":
        total = scaled_tile_product(
            x_ptr,
            x_scales_ptr,
            rows,
            live,
            weight_ptr + expert * (FACTORS * WIDTH * DEPTH),
            scales_ptr + expert * SIZES[0],
            columns,
            DEPTH,
            SIZES[1],
            SIZES[2],
            EVEN_K,
            STAGES,
        )
    elif PRODUCT == "mxfp8":
        total = mxfp8_tile_product(
            x_rows, live, weight_ptr, scales_ptr, stacked, DEPTH, SIZES[0], STAGES
        )
    elif PRODUCT == "mxfp4":
        runs: tl.constexpr = DEPTH // 32
        total = mxfp4_tile_product(x_rows, live, weight_ptr, scales_ptr, stacked, runs, BLOCK_K)
    else:
        total = fp4_tile_product(
            x_rows, live, weight_ptr, scales_ptr, stacked, DEPTH, BLOCK_K, STAGES
        )
    if bias_ptr is not None:
        total += tl.load(bias_ptr + stacked).to(tl.float32)[None, :]
    out = total.to(out_ptr.dtype.element_ty)
    if ACTIVATION is not None:
        if INTERLEAVED:
            gate, up = tl.split(out.reshape(BLOCK_M, OUT_N, 2))
        else:
            gate, up = tl.split(out.reshape(BLOCK_M, 2, OUT_N).permute(0, 2, 1))
        out = activated(gate, up, ACTIVATION).to(out_ptr.dtype.element_ty)
    outputs = left + tl.arange(0, OUT_N)[None, :]
    tl.store(out_ptr + picks[:, None] * WIDTH + outputs, out, live[:, None] & (outputs < WIDTH))


class _Job(NamedTuple):
    """What a weight format needs to know to choose its product."""

    x: Tensor
    rows_per_expert: int
    factors: int  # 2 for gate and up
    is_plain: bool  # whether it has neither a bias nor interleaved rows
    tile: Tile | None


class _Product(NamedTuple):
    name: str
    tile: Tile
    operands: tuple[Any, ...]  # x and its scales, and the weight and its scales
    sizes: tuple[int, ...] = ()


@singledispatch
def _product(weight: Any, job: _Job) -> _Product:
    """The product of a plain tensor. The quantized formats follow."""
    x = job.x.contiguous()
    _, rows, depth = weight.shape
    tile = job.tile or expert_tile(job.rows_per_expert, x.itemsize, chip_of(x.device), depth)
    suits_tma = job.is_plain and depth % tile.depth == 0 and weight.is_contiguous()
    if tile.tma and suits_tma and fits_tma(weight):
        parts = weight.view(-1, rows // job.factors, depth)
        tiles = tiles_of(parts, job.factors, tile.columns // job.factors, tile.depth)
        return _Product("tma", tile, (x, None, tiles, None))
    return _Product("plain", tile, (x, None, weight, None), weight.stride())


@_product.register
def _fp8_product(weight: Fp8Weight, job: _Job) -> _Product:
    tile = job.tile or expert_tile(job.rows_per_expert, 1, chip_of(job.x.device), weight.shape[2])
    operands = *quantize(job.x, weight.power_of_two_scales), weight.values, weight.scales
    sizes = weight.scales.stride(0), weight.block_rows, scale_span(tile, weight, job.factors)
    return _Product("fp8", tile, operands, sizes)


@_product.register
def _mxfp8_product(weight: Mxfp8Weight, job: _Job) -> _Product:
    tile = job.tile or mxfp8_tile(job.rows_per_expert, chip_of(job.x.device))
    operands = job.x.contiguous(), None, *weight.words()
    return _Product("mxfp8", tile, operands, (weight.block_rows,))


@_product.register
def _mxfp4_product(weight: Mxfp4Weight, job: _Job) -> _Product:
    x = job.x.contiguous()
    tile = job.tile or mxfp4_tile(job.rows_per_expert, x.itemsize, chip_of(x.device))
    operands = x, None, weight.values.contiguous(), weight.scales.contiguous()
    return _Product("mxfp4", tile, operands)


@_product.register
def _fp4_product(weight: Fp4Weight, job: _Job) -> _Product:
    tile = job.tile or fp4_tile(job.rows_per_expert, job.x.itemsize, chip_of(job.x.device))
    tile = tile._replace(depth=math.gcd(tile.depth, weight.shape[2]))
    return _Product("fp4", tile, (reordered(job.x), None, *weight.words()))


def _on_hopper(
    x: Tensor, weight: Weight, groups: Groups, activation: Activation | None, out: Tensor
) -> Tensor | None:
    """Use a quicker kernel with the same bits, if one suits the shapes."""
    from ..hopper.few_rows_fp4 import few_fp4_rows_linear, suits_few_fp4_rows
    from ..hopper.few_rows_fp8 import few_fp8_rows_linear, suits_few_fp8_rows
    from ..hopper.products import TILE_ROWS, can_multiply, specialized_product

    if isinstance(weight, Fp4Weight) and suits_few_fp4_rows(x, weight, groups):
        return few_fp4_rows_linear(x, weight, groups, activation, out)
    if isinstance(weight, Fp8Weight) and groups.counts is None:  # a lone token
        if len(x) == 1 and suits_split(x, weight, out):
            return split_fp8_linear(x, weight, out, groups.ids, activation)
        # A row for each pick comes from an earlier product, which has waited for the ids.
        if len(x) > 1 and activation is None and suits_few_fp8_rows(x, weight):
            return few_fp8_rows_linear(x, weight, out, groups.ids)
    experts = weight.shape[0]
    is_large = len(out) // experts >= SPECIALIZED_EXPERT_ROWS[tensors_of(weight)[0].itemsize]
    if is_large and groups.counts is not None and can_multiply(x, weight, activation is not None):
        blocks = list_blocks(groups, experts, TILE_ROWS)
        return specialized_product(x, weight, out, blocks, activation)
    return None


def expert_linear(
    x: Tensor,
    weight: Weight,
    groups: Groups,
    activation: Activation | None = None,
    bias: Tensor | None = None,
    *,
    tile: Tile | None = None,
) -> Tensor:
    """Apply each pick's expert to x, which has a row per token or per pick. Returns a row per pick.

    `weight` is [experts, rows, depth], and `bias` [experts, rows]. With an activation the rows are
    gate and up, and the result is half as wide. For an FP8 weight, x may be `Fp8Rows`.
    """
    experts, rows, depth = weight.shape
    picks = groups.ids.numel()
    factors = 2 if activation else 1
    out = x.new_empty(picks, rows // factors)
    if not picks:
        return out
    is_interleaved = bool(activation and activation.interleaved)
    is_plain = bias is None and not is_interleaved
    may_specialize = tile is None and is_plain and has_hopper_kernels(x.device)
    if may_specialize and _on_hopper(x, weight, groups, activation, out) is not None:
        return out
    product = _product(weight, _Job(x, picks // experts, factors, is_plain, tile))
    tile = product.tile
    if product.name == "tma" and tile.persistent and groups.counts is not None:
        blocks = list_blocks(groups, experts, tile.rows)
        return persistent_expert_linear(x, product.operands[2], blocks, activation, out, tile)
    launch(
        _expert_kernel,
        (most_blocks(groups, experts, tile.rows) * ceil_div(rows, tile.columns),),
        *product.operands,
        None if bias is None else bias.contiguous(),
        out,
        *groups,
        len(groups.ids),
        PRODUCT=product.name,
        SIZES=product.sizes,
        WIDTH=out.shape[1],
        DEPTH=depth,
        PICKS_PER_ROW=picks // len(x),
        ACTIVATION=activation and tuple(activation),
        INTERLEAVED=is_interleaved,
        EXPERTS=experts,
        BLOCK_E=power_of_two(experts),
        STAGES=tile.stages,
        **tile_options(tile, depth),
    )
    return out


@triton.jit
def _combine_kernel(
    outputs_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    shared_ptr: tl.tensor,
    out_ptr: tl.tensor,
    width: int,
    PICKS: tl.constexpr,
    EXPERTS: tl.constexpr,
    FIRST_LEAF: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = mixed(
        outputs_ptr,
        weights_ptr,
        ids_ptr,
        shared_ptr,
        token,
        token >= 0,
        columns,
        width,
        PICKS,
        EXPERTS,
        None if FIRST_LEAF is None else FIRST_LEAF + tl.program_id(2),
    )
    row = token * tl.num_programs(2) + tl.program_id(2)
    tl.store(out_ptr + row * width + columns, total, mask=columns < width)


def combine(mixture: Mixture, leaves: range | None = None) -> Tensor:
    """Each token's sum [tokens, width], or with `leaves` their sums [tokens * leaves, width].

    The outputs of other leaves' picks are not read, and an empty leaf's sum is zero.
    """
    tokens, picks = mixture.weights.shape
    width = mixture.outputs.shape[1]
    first_leaf, rows = (leaves.start, len(leaves)) if leaves else (None, 1)
    block = 1024
    out = mixture.outputs.new_empty(tokens * rows, width)
    launch(
        _combine_kernel,
        (tokens, ceil_div(width, block), rows),
        *mixture.operands(),
        out,
        width,
        picks,
        mixture.experts,
        first_leaf,
        block,
    )
    return out
