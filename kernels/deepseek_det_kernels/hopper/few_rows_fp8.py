"""A block FP8 linear layer for a few tokens, or a lone token's narrow down projections.

Each run of 128 channels starts from zero, so several are multiplied at once, and only their scaled
sum is a chain. The first weights are copied while the kernel before this one still quantizes.

Reduction order: that of `gemm/fp8.py`, and the same bits.
"""

from typing import cast

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from ..gemm.quantize import quantize
from ..launch import ceil_div, chip_of, launch, power_of_two
from ..primitives import await_inputs
from ..weight_formats import FP8_BLOCK, Fp8Weight, Rows

FEWEST_ROWS = 8
ALWAYS_ROWS = 16  # up to so many it is quicker even if programs must share processors
COLUMNS = gl.constexpr(64)
RUN = gl.constexpr(FP8_BLOCK)
STAGE_RUNS = gl.constexpr(4)
STAGE_DEPTH = STAGE_RUNS.value * FP8_BLOCK
# Of shared memory, for a program that has a processor to itself and for one that does not.
LONE_BYTES = 200 * 2**10
SHARED_BYTES = 80 * 2**10


@gluon.jit
def _copy_stage(
    tiles: gl.tensor, top: gl.tensor, step: gl.tensor, ring: gl.tuple, loaded: gl.tensor
) -> None:
    stage = step % loaded.shape[0]
    for run in gl.static_range(STAGE_RUNS):
        corner = [top, (step * STAGE_RUNS + run) * RUN]
        tma.async_copy_global_to_shared(tiles, corner, loaded.index(stage), ring[run].index(stage))


@gluon.jit
def _stage_scales(x_ptrs: gl.tensor, weight_ptr: gl.tensor, step: gl.tensor) -> gl.tuple:
    scales = ()  # type: tuple
    for run in gl.static_range(STAGE_RUNS):
        at = step * STAGE_RUNS + run
        scales += (gl.load(x_ptrs + at), gl.load(weight_ptr + at))
    return scales


@gluon.jit(do_not_specialize=["height"])
def _few_fp8_rows_kernel(
    x_tiles: gl.tensor,
    x_scales_ptr: gl.tensor,
    weight_tiles: gl.tensor,
    weight_scales_ptr: gl.tensor,
    experts_ptr: gl.tensor,
    out_ptr: gl.tensor,
    height: int,
    WIDTH: gl.constexpr,
    STEPS: gl.constexpr,
    BLOCK_ROWS: gl.constexpr,
    STAGES: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    ROWS: gl.constexpr = x_tiles.block_shape[0]
    RUNS: gl.constexpr = STEPS * STAGE_RUNS
    STAGE_BYTES: gl.constexpr = STAGE_RUNS * (COLUMNS + ROWS) * RUN
    product: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, ROWS, 32])  # transposed
    kind: gl.constexpr = weight_tiles.dtype
    weights = ()  # type: tuple
    xs = ()  # type: tuple
    for _ in gl.static_range(STAGE_RUNS):
        weights += (gl.allocate_shared_memory(kind, [STAGES, COLUMNS, RUN], weight_tiles.layout),)
        xs += (gl.allocate_shared_memory(kind, [STAGES, ROWS, RUN], x_tiles.layout),)
    loaded = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(loaded.index(stage), 1)
    fence_async_shared()
    left = gl.program_id(0) * COLUMNS
    top = gl.program_id(1) * ROWS
    weight_top = left
    if experts_ptr is not None:  # a program takes one row
        top = gl.program_id(1)
        height = top + 1
        expert = gl.load(experts_ptr + top, cache_modifier=".cg")
        weight_top += expert * WIDTH
        weight_scales_ptr += expert * ((WIDTH + BLOCK_ROWS - 1) // BLOCK_ROWS * RUNS)
    for step in range(STAGES):
        mbarrier.expect(loaded.index(step), STAGE_BYTES)
        _copy_stage(weight_tiles, weight_top, step, weights, loaded)
    await_inputs(PDL)
    for step in range(STAGES):
        _copy_stage(x_tiles, top, step, xs, loaded)

    rows = top + gl.arange(0, ROWS, gl.SliceLayout(0, product))[None, :]
    x_scale_ptrs = x_scales_ptr + gl.minimum(rows, height - 1) * RUNS
    weight_scales_ptr += left // BLOCK_ROWS * RUNS
    zeros = gl.zeros([COLUMNS, ROWS], gl.float32, product)
    total = zeros
    scales = _stage_scales(x_scale_ptrs, weight_scales_ptr, 0)
    for step in range(STEPS):
        following = _stage_scales(x_scale_ptrs, weight_scales_ptr, gl.minimum(step + 1, STEPS - 1))
        own = step % STAGES
        mbarrier.wait(loaded.index(own), step // STAGES & 1)
        products = ()  # type: tuple
        for run in gl.static_range(STAGE_RUNS):
            weight = weights[run].index(own)
            x = xs[run].index(own).permute((1, 0))
            products += (warpgroup_mma(weight, x, zeros, use_acc=False, is_async=True),)
        products = warpgroup_mma_wait(0, deps=products)
        if step + STAGES < STEPS:
            gl.thread_barrier()
            mbarrier.expect(loaded.index(own), STAGE_BYTES)
            _copy_stage(weight_tiles, weight_top, step + STAGES, weights, loaded)
            _copy_stage(x_tiles, top, step + STAGES, xs, loaded)
        for run in gl.static_range(STAGE_RUNS):
            total = gl.fma(products[run], scales[2 * run] * scales[2 * run + 1], total)
        scales = following
    columns = left + gl.arange(0, COLUMNS, gl.SliceLayout(1, product))[:, None]
    live = (rows < height) & (columns < WIDTH)
    gl.store(out_ptr + rows * WIDTH + columns, total.to(out_ptr.dtype.element_ty), live)


def _tiles_of(matrix: Tensor, rows: int) -> TensorDescriptor:
    layout = gl.NVMMASharedLayout(FP8_BLOCK, element_bitwidth=8, rank=2)
    return TensorDescriptor.from_tensor(matrix, [rows, FP8_BLOCK], layout)


def _tile_rows(x: Rows, weight: Fp8Weight) -> int | None:
    room = chip_of(x.device).processors // ceil_div(weight.shape[-2], COLUMNS.value)
    if len(weight.shape) == 3:
        return FEWEST_ROWS if len(x) <= room else None
    if len(x) <= ALWAYS_ROWS:
        return power_of_two(len(x), FEWEST_ROWS)
    return next((rows for rows in (16, 32) if len(x) <= rows * room), None)


def suits_few_fp8_rows(x: Rows, weight: Fp8Weight) -> bool:
    return (
        0 not in (len(x), *weight.shape)
        and _tile_rows(x, weight) is not None
        and x.dtype in (torch.bfloat16, torch.float16)
        and x.shape[1] % STAGE_DEPTH == 0
        and weight.block_rows % COLUMNS.value == 0
        and weight.values.is_contiguous()
        and weight.values.data_ptr() % 16 == 0
    )


def few_fp8_rows_linear(
    x: Rows, weight: Fp8Weight, out: Tensor, experts: Tensor | None = None
) -> Tensor:
    """Fill the contiguous `out`. With `experts`, the weight is a stack, and each row has its own.

    No kernel in flight may be writing the weight or `experts`.
    """
    width, depth = weight.shape[-2:]
    rows = cast(int, _tile_rows(x, weight))
    values, x_scales = quantize(x, weight.power_of_two_scales)
    grid = ceil_div(width, COLUMNS.value), ceil_div(len(x), rows if experts is None else 1)
    is_lone = grid[0] <= chip_of(x.device).processors
    stages = (LONE_BYTES if is_lone else SHARED_BYTES) // ((COLUMNS.value + rows) * STAGE_DEPTH)
    steps = depth // STAGE_DEPTH
    launch(
        _few_fp8_rows_kernel,
        grid,
        _tiles_of(values, rows),
        x_scales,
        _tiles_of(weight.values.flatten(0, -2), COLUMNS.value),
        weight.scales,
        experts,
        out,
        len(x),
        WIDTH=width,
        STEPS=steps,
        BLOCK_ROWS=weight.block_rows,
        STAGES=min(steps, stages),
        num_warps=4,
    )
    return out
