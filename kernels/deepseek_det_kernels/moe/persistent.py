"""Expert matmuls for a large batch.

A program stays on its processor and walks many tiles,
so that one tile's operands arrive while the tile before is being stored.

Reduction order: `experts.py`'s, and the same bits.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..formats import Activation
from ..gemm.tiles import Tile
from ..launch import chip_of, launch
from ..primitives import activated, await_inputs
from .grouping import Blocks


@triton.jit
def _store_rows(
    out_ptr: tl.tensor, picks: tl.tensor, left: tl.tensor, values: tl.tensor, WIDTH: tl.constexpr
) -> None:
    rows = picks[:, None].to(tl.int64)
    columns = left + tl.arange(0, values.shape[1])[None, :]
    tl.store(out_ptr + rows * WIDTH + columns, values, mask=(rows >= 0) & (columns < WIDTH))


@triton.jit
def _persistent_expert_kernel(
    x_ptr: tl.tensor,
    weight_tiles: tl.tensor,
    out_ptr: tl.tensor,
    picks_ptr: tl.tensor,
    experts_ptr: tl.tensor,
    used_ptr: tl.tensor,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    PICKS_PER_ROW: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    FACTORS: tl.constexpr,
    OUT_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    BLOCK_N: tl.constexpr = FACTORS * OUT_N
    ACROSS: tl.constexpr = (WIDTH + OUT_N - 1) // OUT_N
    await_inputs(PDL)
    picks_ptrs = picks_ptr + tl.arange(0, BLOCK_M)
    # Counted apart, so that the next tile's loads can run ahead.
    stored = tl.program_id(0) - tl.num_programs(0)
    for index in tl.range(
        tl.program_id(0), tl.load(used_ptr) * ACROSS, tl.num_programs(0), flatten=True
    ):
        expert = tl.load(experts_ptr + index // ACROSS)
        picks = tl.load(picks_ptrs + index // ACROSS * BLOCK_M)
        rows = (tl.maximum(picks, 0) // PICKS_PER_ROW).to(tl.int64)
        live = picks >= 0
        total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for step in range(DEPTH // BLOCK_K):
            inner = step * BLOCK_K + tl.arange(0, BLOCK_K)
            # Multiplied outside this loop, the rows would lose their known alignment,
            # and x its asynchronous copy.
            x = tl.load(
                x_ptr + rows[:, None] * DEPTH + inner[None, :], mask=live[:, None], other=0.0
            )
            weight = weight_tiles.load([expert * FACTORS, index % ACROSS * OUT_N, step * BLOCK_K])
            total = tl.dot(x, weight.reshape(BLOCK_N, BLOCK_K).T, total)
        stored += tl.num_programs(0)
        targets = tl.load(picks_ptrs + stored // ACROSS * BLOCK_M)
        left = stored % ACROSS * OUT_N
        first, second = tl.split(
            total.to(out_ptr.dtype.element_ty).reshape(BLOCK_M, 2, BLOCK_N // 2).permute(0, 2, 1)
        )
        if FACTORS == 2:
            _store_rows(
                out_ptr, targets, left, activated(first, second, ACTIVATION).to(first.dtype), WIDTH
            )
        else:  # in halves, which leaves shared memory for one more stage
            _store_rows(out_ptr, targets, left, first, WIDTH)
            _store_rows(out_ptr, targets, left + BLOCK_N // 2, second, WIDTH)


def persistent_expert_linear(
    x: Tensor,
    weight_tiles: TensorDescriptor,
    blocks: Blocks,
    activation: Activation | None,
    out: Tensor,
    tile: Tile,
) -> Tensor:
    """Fill `out`, a row per pick.

    A tile of the weights is [1, columns, depth], or [2, ...] for gate and up.
    """
    launch(
        _persistent_expert_kernel,
        (tile.persistent * chip_of(x.device).processors,),
        x.contiguous(),
        weight_tiles,
        out,
        *blocks,
        out.shape[1],
        x.shape[1],
        len(out) // len(x),
        activation and tuple(activation),
        tile.rows,
        *weight_tiles.block_shape,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out
