"""DeepSeek-V4's clamped gate, and its FP4 experts, which stay packed.

Reduction order: `mxfp4.py`'s. Gate and up are rounded before they are clamped.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..gemm.tiles import Tile
from ..launch import ceil_div, chip_of, launch, power_of_two
from ..mxfp4_format import RUN, Mxfp4Weight
from ..primitives import await_inputs, gated
from .grouping import Groups, block_of_picks, most_blocks
from .mxfp4 import mxfp4_tile, mxfp4_tile_product

BLOCK = 1024


@triton.jit
def _clamped(gate: tl.tensor, up: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    gate = gate.to(tl.float32)
    up = up.to(tl.float32)
    gate = tl.where(gate > LIMIT, LIMIT, gate)  # unlike a minimum, this keeps a NaN
    return gated(gate, tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up)))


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
    tl.store(out_ptr + row * width + columns, _clamped(gate, up, LIMIT), columns < width)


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
    blocks_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    out_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    members_ptr: tl.tensor,
    tokens: int,
    WIDTH: tl.constexpr,
    RUNS: tl.constexpr,
    PICKS_PER_ROW: tl.constexpr,
    LIMIT: tl.constexpr,
    EXPERTS: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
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
    x_rows = x_ptr + picks // PICKS_PER_ROW * (RUNS * 32)
    total = mxfp4_tile_product(x_rows, live, blocks_ptr, scales_ptr, columns, RUNS, BLOCK_K)
    out = total.to(out_ptr.dtype.element_ty)
    if LIMIT is not None:
        gate, up = tl.split(out.reshape(BLOCK_M, 2, OUT_N).permute(0, 2, 1))
        out = _clamped(gate, up, LIMIT)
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
    tile = tile or mxfp4_tile(picks // experts, x.element_size(), chip_of(x.device))
    launch(
        _fp4_expert_kernel,
        (most_blocks(groups, experts, tile.rows) * ceil_div(columns, tile.columns),),
        x.contiguous(),
        weight.blocks,
        weight.scales,
        out,
        *groups,
        len(groups.ids),
        out.shape[1],
        depth // RUN,
        picks // len(x),
        limit,
        experts,
        power_of_two(experts),
        tile.rows,
        tile.columns,
        tile.depth,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out
