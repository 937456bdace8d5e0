"""gpt-oss's expert matmuls: biased, with a clamped gate, and with plain or MXFP4 weights.

Reduction order: each product is `matmul.py`'s.
The bias is added in float32, and gate and up are rounded before the activation.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..gemm.matmul import tile_options, tile_product
from ..gemm.tiles import Tile, expert_tile
from ..launch import ceil_div, chip_of, launch, power_of_two
from ..mxfp4_format import GATE_SLOPE, Mxfp4Weight
from ..primitives import await_inputs
from .grouping import Groups, block_of_picks, most_blocks
from .mxfp4 import mxfp4_tile, mxfp4_tile_product


@triton.jit
def _clamped_gate(
    gate: tl.tensor, up: tl.tensor, LIMIT: tl.constexpr, SLOPE: tl.constexpr
) -> tl.tensor:
    gate = gate.to(tl.float32)
    up = up.to(tl.float32)
    gate = tl.where(gate > LIMIT, LIMIT, gate)  # unlike a minimum, this keeps a NaN
    up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
    return gate / (1.0 + tl.exp(gate * -SLOPE)) * (up + 1.0)


@triton.jit(do_not_specialize=["tokens"])
def _biased_expert_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    members_ptr: tl.tensor,
    tokens: int,
    width: int,
    depth: int,
    # `int` would hide a stride of 1.
    weight_expert: tl.tensor,
    weight_column: tl.tensor,
    weight_step: tl.tensor,
    PICKS_PER_ROW: tl.constexpr,
    LIMIT: tl.constexpr,
    SLOPE: tl.constexpr,
    EXPERTS: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EVEN_K: tl.constexpr,
    SWAPPED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    block = tl.program_id(0) // tl.cdiv(width, BLOCK_N)
    left = tl.program_id(0) % tl.cdiv(width, BLOCK_N) * BLOCK_N
    await_inputs(PDL)
    expert, picks, live = block_of_picks(
        block, ids_ptr, counts_ptr, members_ptr, tokens, EXPERTS, BLOCK_E, BLOCK_M
    )
    if expert >= EXPERTS:
        return
    # Spare columns wrap, and are not stored.
    columns = ((left + tl.arange(0, BLOCK_N)) % width).to(tl.int64)
    x_rows = x_ptr + picks // PICKS_PER_ROW * depth
    if scales_ptr is None:
        weights = weight_ptr + expert * weight_expert + columns * weight_column
        total = tile_product(x_rows, live, weights, 1, weight_step, depth, BLOCK_K, EVEN_K, SWAPPED)
    else:
        total = mxfp4_tile_product(
            x_rows, live, weight_ptr, scales_ptr, expert * width + columns, depth // 32, BLOCK_K
        )
    total += tl.load(bias_ptr + expert * width + columns).to(tl.float32)[None, :]
    out = total.to(out_ptr.dtype.element_ty)
    if LIMIT is None:
        outputs = left + tl.arange(0, BLOCK_N)[None, :]
        tl.store(
            out_ptr + picks[:, None] * width + outputs, out, mask=live[:, None] & (outputs < width)
        )
    else:
        gate, up = tl.split(tl.reshape(out, (BLOCK_M, BLOCK_N // 2, 2)))
        outputs = left // 2 + tl.arange(0, BLOCK_N // 2)[None, :]
        out_ptrs = out_ptr + picks[:, None] * (width // 2) + outputs
        tl.store(
            out_ptrs,
            _clamped_gate(gate, up, LIMIT, SLOPE),
            mask=live[:, None] & (outputs < width // 2),
        )


def biased_expert_linear(
    x: Tensor,
    weight: Tensor | Mxfp4Weight,
    bias: Tensor,
    groups: Groups,
    limit: float | None = None,
    *,
    tile: Tile | None = None,
) -> Tensor:
    """Apply each pick's expert. x has a row per token or a row per pick;
    the result has a row per pick.

    `weight` is [experts, width, depth], with any strides, and `bias` [experts, width]. With a
    `limit`, gate and up rows alternate, and the result is their clamped activation, half as wide.
    """
    experts, width, depth = weight.shape
    picks = groups.ids.numel()
    out = x.new_empty(picks, width if limit is None else width // 2)
    if not picks:
        return out
    operands: tuple[Tensor, Tensor | None]
    if isinstance(weight, Mxfp4Weight):
        operands = (weight.blocks.contiguous(), weight.scales.contiguous())
        strides = (0, 0, 0)
        tile = tile or mxfp4_tile(picks // experts, x.element_size(), chip_of(x.device))
    else:
        operands = (weight, None)
        strides = (weight.stride(0), weight.stride(1), weight.stride(2))
        tile = tile or expert_tile(picks // experts, x.element_size(), chip_of(x.device))
    grid = (most_blocks(groups, experts, tile.rows) * ceil_div(width, tile.columns),)
    launch(
        _biased_expert_kernel,
        grid,
        x.contiguous(),
        *operands,
        bias.contiguous(),
        out,
        *groups,
        len(groups.ids),
        width,
        depth,
        *strides,
        picks // len(x),
        limit,
        GATE_SLOPE,
        experts,
        power_of_two(experts),
        **tile_options(tile, depth),
    )
    return out
