"""Large products, dense or by expert, in 16 bits, block FP8 or FP4.

A program walks many tiles of 128 rows by 256 columns. One group of warps only loads, and two more
each multiply half of a tile at their own pace: one scales or stores while the other multiplies.

Reduction order: that of `gemm/matmul.py`, `gemm/fp8.py` or `product_fp4.py`, and the same bits.
"""

from typing import Any

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from ..formats import Activation
from ..gemm.quantize import quantize
from ..launch import ceil_div, chip_of, launch
from ..moe.fp4_product import reordered
from ..moe.grouping import Blocks
from ..primitives import activated, await_inputs
from ..weight_formats import FP8_BLOCK, MX_DEPTH, Fp4Weight, Fp8Rows, Fp8Weight, Weight, tensors_of
from .product_fp4 import multiply_fp4_tile
from .product_ring import (
    CLAIMS,
    COPYING_THREADS,
    HALF,
    ROWS,
    STAGES,
    TILE_ROWS,
    Problem,
    Ring,
    await_stage,
    load_tiles,
    next_tile,
    output_rows,
    place,
    release,
)
from .rounding import rounded

OWN_ROWS = gl.constexpr(64)  # of one multiplying group
STEP_BYTES = 128  # of a row, at each step along the depth


@gluon.jit
def _plain_product(
    problem: Problem, ring: Ring, count: gl.tensor, GROUP: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 2 * HALF, 16])
    total = gl.zeros([OWN_ROWS, 2 * HALF], gl.float32, layout)
    STEPS: gl.constexpr = problem.depth // ring.x.shape[2]
    for step in range(STEPS):
        stage = await_stage(ring, count + step)
        x = ring.x.index(stage).slice(GROUP * OWN_ROWS, OWN_ROWS)
        total = warpgroup_mma(x, ring.weight.index(stage).permute((1, 0)), total, is_async=True)
        total = warpgroup_mma_wait(1, deps=[total])
        release(ring, count + step - 1, step > 0)
    result = warpgroup_mma_wait(0, deps=[total])
    release(ring, count + STEPS - 1, True)
    result = rounded(result, problem.out_ptr.dtype.element_ty)
    return gl.split(result.reshape(OWN_ROWS, 2, HALF).permute(0, 2, 1))


@gluon.jit
def _run_scales(scale_ptrs: gl.tuple, run: gl.tensor) -> gl.tuple:
    """The rows' scales, and each half's."""
    return gl.load(scale_ptrs[0] + run), gl.load(scale_ptrs[1] + run), gl.load(scale_ptrs[2] + run)


@gluon.jit
def _scaled_product(
    problem: Problem,
    ring: Ring,
    count: gl.tensor,
    top: gl.tensor,
    firsts: gl.tuple,
    GROUP: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, HALF, 32])
    RUNS: gl.constexpr = problem.depth // HALF
    rows = gl.maximum(output_rows(problem, top, OWN_ROWS, layout), 0) // problem.picks_per_row
    last_row = problem.weight_tiles.shape[0] - 1
    scale_ptrs = (
        problem.x_scales_ptr + rows * RUNS,
        problem.weight_scales_ptr + firsts[0] // HALF * RUNS,
        problem.weight_scales_ptr + gl.minimum(firsts[1], last_row) // HALF * RUNS,
    )
    zeros = gl.zeros([OWN_ROWS, HALF], gl.float32, layout)
    totals = (zeros, zeros)
    scales = _run_scales(scale_ptrs, 0)
    for run in range(RUNS):
        following = _run_scales(scale_ptrs, gl.minimum(run + 1, RUNS - 1))
        stage = await_stage(ring, count + run)
        x = ring.x.index(stage).slice(GROUP * OWN_ROWS, OWN_ROWS)
        updated = ()  # type: tuple
        for side in gl.static_range(2):
            weight = ring.weight.index(stage).slice(side * HALF, HALF).permute((1, 0))
            product = warpgroup_mma(x, weight, zeros, use_acc=False, is_async=True)
            product = warpgroup_mma_wait(0, deps=[product])
            if side:
                release(ring, count + run, True)
            scale = (scales[0] * scales[1 + side])[:, None]
            updated += (_fma_in_place(product, scale, totals[side]),)
        totals = updated
        scales = following
    kind: gl.constexpr = problem.out_ptr.dtype.element_ty
    return rounded(totals[0], kind), rounded(totals[1], kind)


@gluon.jit
def _fma_in_place(x: gl.tensor, y: gl.tensor, total: gl.tensor) -> gl.tensor:
    """A multiply-add in assembly, so that it stays before the next product and frees registers."""
    code: gl.constexpr = "fma.rn.f32 $0, $1, $2, $3;"
    return gl.inline_asm_elementwise(code, "=f,f,f,f", [x, y, total], gl.float32, False, 1)


@gluon.jit
def _store(problem: Problem, rows: gl.tensor, left: gl.tensor, values: gl.tensor) -> None:
    layout: gl.constexpr = rows.type.layout
    columns = left + gl.arange(0, HALF, gl.SliceLayout(0, layout))[None, :]
    targets = problem.out_ptr + rows.to(gl.int64) * problem.width + columns
    gl.store(targets, gl.convert_layout(values, layout), (rows >= 0) & (columns < problem.width))


@gluon.jit
def _multiply_tile(
    problem: Problem, ring: Ring, count: gl.tensor, index: gl.tensor, GROUP: gl.constexpr
) -> None:
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [2, 16], [4, 1], [1, 0])
    top, left, first_row, second_row = place(problem, index)
    top += GROUP * OWN_ROWS
    left = gl.multiple_of(left, HALF)
    if problem.picks_ptr is None:
        has_rows = top < problem.height
    else:
        has_rows = gl.load(problem.picks_ptr + top) >= 0
    if has_rows:
        if problem.x_scales_ptr is None:
            first, second = _plain_product(problem, ring, count, GROUP)
        else:
            firsts = (first_row, second_row)
            first, second = _scaled_product(problem, ring, count, top, firsts, GROUP)
        rows = output_rows(problem, top, OWN_ROWS, layout)[:, None]
        if problem.activation is not None:
            inner = activated(first, second, problem.activation)
            _store(problem, rows, left, rounded(inner, first.dtype))
        else:
            _store(problem, rows, left, first)
            _store(problem, rows, left + HALF, second)
    else:
        for step in range(problem.depth // ring.x.shape[2]):
            await_stage(ring, count + step)
            release(ring, count + step, True)


@gluon.jit
def _multiply_tiles(problem: Problem, ring: Ring, GROUP: gl.constexpr) -> None:
    STEPS: gl.constexpr = problem.depth // ring.x.shape[2]
    count = 0
    index = gl.program_id(0)
    while index < problem.tiles:
        if ring.weight.dtype == gl.int32:
            multiply_fp4_tile(problem, ring, count, index, GROUP)
        else:
            _multiply_tile(problem, ring, count, index, GROUP)
        index = next_tile(problem, ring, index, count // STEPS)
        count += STEPS


@gluon.jit
def _share_out(ring: Ring, problem: Problem) -> None:
    gl.warp_specialize(
        [
            (_multiply_tiles, (problem, ring, gl.constexpr(0))),
            (_multiply_tiles, (problem, ring, gl.constexpr(1))),
            (load_tiles, (problem, ring)),
        ],
        worker_num_warps=[4, 4],
        worker_num_regs=[224, 56] if ring.weight.dtype == gl.int32 else [232, 40],
    )


@gluon.jit(do_not_specialize=["height"])
def _specialized_product_kernel(
    x_ptr: gl.tensor,
    x_tiles: gl.tensor,
    x_scales_ptr: gl.tensor,
    weight_tiles: gl.tensor,
    weight_scales_ptr: gl.tensor,
    out_ptr: gl.tensor,
    picks_ptr: gl.tensor,
    experts_ptr: gl.tensor,
    used_ptr: gl.tensor,
    height: int,
    WIDTH: gl.constexpr,
    DEPTH: gl.constexpr,
    X_WIDTH: gl.constexpr,
    PICKS_PER_ROW: gl.constexpr,
    ACTIVATION: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    STEP: gl.constexpr = weight_tiles.block_shape[1]
    X_STEP: gl.constexpr = STEP * (8 if weight_tiles.dtype == gl.int32 else 1)
    kind: gl.constexpr = x_ptr.dtype.element_ty
    memory: gl.constexpr = gl.NVMMASharedLayout(128, kind.primitive_bitwidth, rank=2)
    ring = Ring(
        gl.allocate_shared_memory(kind, [STAGES, ROWS, X_STEP], memory),
        gl.allocate_shared_memory(
            weight_tiles.dtype, [STAGES, 2 * HALF, STEP], weight_tiles.layout
        ),
        gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int32, [CLAIMS, 1], gl.SwizzledSharedLayout(1, 1, 1, [0])),
    )
    for stage in gl.static_range(STAGES):
        mbarrier.init(ring.loaded.index(stage), 1 + COPYING_THREADS if x_tiles is None else 1)
        mbarrier.init(ring.free.index(stage), 2)
    fence_async_shared()
    await_inputs(PDL)
    blocks = gl.cdiv(height, ROWS) if used_ptr is None else gl.load(used_ptr)
    OUTPUTS: gl.constexpr = HALF if ACTIVATION is not None else 2 * HALF
    # Not through a variable, in which its constants would become run-time values.
    _share_out(
        ring,
        Problem(
            x_ptr=x_ptr,
            x_tiles=x_tiles,
            x_scales_ptr=x_scales_ptr,
            weight_tiles=weight_tiles,
            weight_scales_ptr=weight_scales_ptr,
            out_ptr=out_ptr,
            picks_ptr=picks_ptr,
            experts_ptr=experts_ptr,
            claimed_ptr=None if used_ptr is None else used_ptr + 1,
            height=height,
            x_rows=height // PICKS_PER_ROW,
            tiles=blocks * ((WIDTH + OUTPUTS - 1) // OUTPUTS),
            width=WIDTH,
            depth=DEPTH,
            x_width=X_WIDTH,
            picks_per_row=PICKS_PER_ROW,
            activation=ACTIVATION,
        ),
    )


def _tiles_of(matrix: Tensor, step_bytes: int = STEP_BYTES) -> TensorDescriptor:
    size = matrix.element_size()
    layout = gl.NVMMASharedLayout(step_bytes, element_bitwidth=8 * size, rank=2)
    return TensorDescriptor.from_tensor(matrix, [TILE_ROWS, step_bytes // size], layout)


def can_multiply(x: Any, weight: Weight, gate: bool = False) -> bool:
    """Whether the shapes suit `specialized_product`."""
    values = tensors_of(weight)[0]
    *stack, rows, depth = weight.shape
    if isinstance(weight, Fp8Weight):
        width = rows // 2 if gate else rows
        fits = weight.block_rows == FP8_BLOCK and not (stack and width % FP8_BLOCK)
    elif isinstance(weight, Fp4Weight):
        fits = x.dtype == torch.bfloat16 and weight.scales.is_contiguous()
    else:
        fits = values is weight and x.is_contiguous() and x.data_ptr() % 16 == 0
    return (
        fits
        and x.dtype in (torch.bfloat16, torch.float16)
        and 0 < x.shape.numel() < 2**31
        and depth * values.element_size() % STEP_BYTES == 0
        and values.is_contiguous()
        and values.data_ptr() % 16 == 0
    )


def specialized_product(
    x: Any,
    weight: Weight,
    out: Tensor,
    blocks: Blocks | None = None,
    activation: Activation | None = None,
) -> Tensor:
    """Fill the contiguous `out`. With `blocks`, of TILE_ROWS picks, the weight stacks experts."""
    values, *scales = tensors_of(weight)
    x_rows, depth = x.shape
    x_scales = None
    step_bytes = STEP_BYTES
    if isinstance(x, Fp8Rows):
        x_scales = x.scales
        x = x.values
    elif isinstance(weight, Fp8Weight):
        x, x_scales = quantize(x, weight.power_of_two_scales)
    elif isinstance(weight, Fp4Weight):
        x = reordered(x)
        words, *scales = weight.words()
        values = words.flatten(-2)
        step_bytes = MX_DEPTH // 2
    height, width = out.shape
    row_blocks = ceil_div(height, TILE_ROWS) if blocks is None else len(blocks.experts)
    tiles = row_blocks * ceil_div(values.shape[-2], 2 * HALF.value)
    launch(
        _specialized_product_kernel,
        (min(tiles, chip_of(x.device).processors),),
        x,
        _tiles_of(x) if blocks is None else None,
        x_scales,
        _tiles_of(values.flatten(0, -2), step_bytes),
        scales[0] if scales else None,
        out,
        *(blocks or (None, None, None)),
        height,
        WIDTH=width,
        DEPTH=depth,
        X_WIDTH=x.shape[1],
        PICKS_PER_ROW=height // x_rows,
        ACTIVATION=activation and tuple(activation),
        num_warps=4,
        maxnreg=168,
    )
    return out
