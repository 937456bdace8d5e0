"""Grouped expert matmuls, and the sum over a token's experts.

Reduction order: each product is `matmul.py`'s (or `fp8.py`'s), so an expert's rows equal a dense layer's. Gate and up
are rounded before the activation. `combine` adds weight * output in float32, pick by pick, and rounds once.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .formats import Fp8Weight, Weight
from .fp8 import quantize, scale_span, scaled_tile_product
from .launch import ceil_div, chip_of, launch, power_of_two
from .matmul import tile_options, tile_product
from .primitives import await_inputs, gated, mixed
from .streamed import streamable, tiles_of
from .tiles import Tile, expert_tile


class Groups(NamedTuple):
    """A batch's picks by expert. A pick's number is token * picks_per_token + rank."""

    ids: Tensor  # [tokens, picks_per_token], distinct within a token
    counts: Tensor | None  # [experts]; a lone token needs no sorting, and has neither this nor members
    members: Tensor | None  # [experts, tokens]: the first `counts` of each row are pick numbers


@triton.jit(do_not_specialize=["tokens"])
def _group_kernel(
    ids_ptr: tl.tensor, counts_ptr: tl.tensor, members_ptr: tl.tensor, tokens: int,
    PICKS: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(PDL)
    expert, count, ranks = tl.program_id(0), 0, tl.arange(0, BLOCK_P)[None, :]
    for start in range(0, tokens, BLOCK):
        rows = start + tl.arange(0, BLOCK)[:, None]
        ids = tl.load(ids_ptr + rows * PICKS + ranks, mask=(rows < tokens) & (ranks < PICKS), other=-1)
        numbers = tl.max(tl.where(ids == expert, rows * PICKS + ranks, -1), 1)  # a token picks an expert once at most
        hits = (numbers >= 0).to(tl.int32)
        tl.store(members_ptr + expert.to(tl.int64) * tokens + count + tl.cumsum(hits, 0) - 1, numbers, mask=hits > 0)
        count += tl.sum(hits, 0)
    tl.store(counts_ptr + expert, count)


def group(ids: Tensor, experts: int) -> Groups:
    (tokens, picks), ids = ids.shape, ids.contiguous()
    if tokens == 1:
        return Groups(ids, None, None)
    counts, members = ids.new_empty(experts), ids.new_empty(experts, tokens)
    block, warps = (64, 4) if tokens <= 64 else (256, 8) if tokens <= 512 else (2048, 16)
    launch(_group_kernel, (experts,), ids, counts, members, tokens, picks, power_of_two(picks), block, num_warps=warps)
    return Groups(ids, counts, members)


@triton.jit
def block_of_picks(
    block: tl.tensor, ids_ptr: tl.tensor, counts_ptr: tl.tensor, members_ptr: tl.tensor, tokens: int,
    EXPERTS: tl.constexpr, BLOCK_E: tl.constexpr, BLOCK_M: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """A block's expert (EXPERTS or more for a spare block), its pick numbers, and which of those are real."""
    lanes = tl.arange(0, BLOCK_M)
    if counts_ptr is None:
        expert, picks, live = tl.load(ids_ptr + block), block + 0 * lanes, lanes == 0
    else:
        experts = tl.arange(0, BLOCK_E)
        blocks = tl.cdiv(tl.load(counts_ptr + experts, mask=experts < EXPERTS, other=0), BLOCK_M)
        passed = tl.cumsum(blocks, 0) <= block
        expert = tl.sum(passed.to(tl.int32), 0)
        lanes += (block - tl.sum(tl.where(passed, blocks, 0), 0)) * BLOCK_M
        live = lanes < tl.load(counts_ptr + expert, mask=expert < EXPERTS, other=0)
        picks = tl.load(members_ptr + expert.to(tl.int64) * tokens + lanes, mask=live, other=0)
    return expert.to(tl.int64), picks.to(tl.int64), live


def most_blocks(groups: Groups, experts: int, block_rows: int) -> int:
    picks = groups.ids.numel()
    return min(picks, experts + picks // block_rows)


@triton.jit(do_not_specialize=["tokens"])
def _expert_kernel(
    x_ptr: tl.tensor, x_scales_ptr: tl.tensor, weight_ptr: tl.tensor, weight_scales_ptr: tl.tensor,
    weight_tiles: tl.tensor, out_ptr: tl.tensor, ids_ptr: tl.tensor, counts_ptr: tl.tensor, members_ptr: tl.tensor,
    tokens: int, width: int, depth: int, expert_scales: int,
    PICKS_PER_ROW: tl.constexpr, GATED: tl.constexpr, EXPERTS: tl.constexpr, BLOCK_E: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, SPAN: tl.constexpr, STAGES: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr, EVEN_K: tl.constexpr, SWAPPED: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    FACTORS: tl.constexpr = 2 if GATED else 1
    OUT_N: tl.constexpr = BLOCK_N // FACTORS
    block, left = tl.program_id(0) // tl.cdiv(width, OUT_N), tl.program_id(0) % tl.cdiv(width, OUT_N) * OUT_N
    await_inputs(PDL)
    expert, picks, live = block_of_picks(block, ids_ptr, counts_ptr, members_ptr, tokens, EXPERTS, BLOCK_E, BLOCK_M)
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
            weight = weight_tiles.load([expert.to(tl.int32) * FACTORS, left, start]).reshape(BLOCK_N, BLOCK_K)
            total = tl.dot(x, weight.T, total)
    elif x_scales_ptr is None:
        total = tile_product(
            x_ptr + rows * depth, live, weight_ptr + columns * depth, 1, 1, depth, BLOCK_K, EVEN_K, SWAPPED
        )
    else:
        total = scaled_tile_product(
            x_ptr, x_scales_ptr, rows, live, weight_ptr, weight_scales_ptr + expert * expert_scales, columns, depth,
            BLOCK_ROWS, SPAN, EVEN_K, STAGES,
        )  # fmt: skip
    out = total.to(out_ptr.dtype.element_ty)
    if GATED:
        gate, up = tl.split(out.reshape(BLOCK_M, 2, OUT_N).permute(0, 2, 1))
        out = gated(gate, up).to(out_ptr.dtype.element_ty)
    outputs = left + tl.arange(0, OUT_N)[None, :]
    tl.store(out_ptr + picks[:, None] * width + outputs, out, mask=live[:, None] & (outputs < width))


def expert_linear(x: Tensor, weight: Weight, groups: Groups, gate: bool = False, *, tile: Tile | None = None) -> Tensor:
    """Apply each pick's expert. x has a row per token or a row per pick; the result has a row per pick.

    `weight` is [experts, width, depth], or with `gate` [experts, 2 * width, depth], gate rows first.
    """
    experts, columns, depth = weight.shape
    picks, factors = groups.ids.numel(), 2 if gate else 1
    out = x.new_empty(picks, width := columns // factors)
    if not picks:
        return out
    item_size = 1 if isinstance(weight, Fp8Weight) else x.element_size()
    tile = tile or expert_tile(picks // experts, item_size, chip_of(x.device))
    operands: tuple[object, ...]
    if isinstance(weight, Fp8Weight):
        operands = (*quantize(x, weight.power_of_two_scales), weight.values, weight.scales, None)
        expert_scales, block_rows, span = weight.scales.stride(0), weight.block_rows, scale_span(tile, weight, factors)
    else:
        weight, weight_tiles = weight.contiguous(), None
        if tile.streamed and depth % tile.depth == 0 and streamable(weight):
            weight_tiles = tiles_of(weight.view(-1, width, depth), factors, tile.columns // factors, tile.depth)
        operands, expert_scales, block_rows, span = (x.contiguous(), None, weight, None, weight_tiles), 0, 0, 0
    launch(
        _expert_kernel, (most_blocks(groups, experts, tile.rows) * ceil_div(columns, tile.columns),), *operands, out,
        *groups, len(groups.ids), width, depth, expert_scales, picks // len(x), gate, experts, power_of_two(experts),
        block_rows, span, tile.stages, **tile_options(tile, depth),
    )  # fmt: skip
    return out


@triton.jit
def _combine_kernel(
    outputs_ptr: tl.tensor, weights_ptr: tl.tensor, out_ptr: tl.tensor, width: int,
    PICKS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(PDL)
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = mixed(outputs_ptr, weights_ptr, token, columns, width, PICKS)
    tl.store(out_ptr + token * width + columns, total, mask=columns < width)


def combine(outputs: Tensor, weights: Tensor) -> Tensor:
    """The weighted sum of outputs [tokens * picks, width] over each token's picks."""
    (tokens, picks), width, block = weights.shape, outputs.shape[1], 1024
    out = outputs.new_empty(tokens, width)
    grid = (tokens, ceil_div(width, block))
    launch(_combine_kernel, grid, outputs.contiguous(), weights.contiguous(), out, width, picks, block)
    return out
