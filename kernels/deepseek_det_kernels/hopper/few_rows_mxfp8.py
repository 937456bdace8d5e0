"""A product with an `Mxfp8Weight` for a few tokens.

One warp only loads, and starts on the weights while the kernel before this one still runs. Four
more widen one block of weights while the tensor cores multiply the block before.

Reduction order: that of `gemm/matmul.py`, and the same bits.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_init,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from ..launch import ceil_div, chip_of, launch, power_of_two
from ..primitives import await_inputs
from ..weight_formats import MX_DEPTH, Mxfp8Weight
from ..widening import FOUR_NUMBERS, FP8_AS_NUMBERS, FP8_DEFICIT, TWICE

COLUMNS = gl.constexpr(64)
BLOCK = gl.constexpr(MX_DEPTH)  # whose scales are one int32
STEP = gl.constexpr(2 * MX_DEPTH)
# Thread 4g + t holds the words 4t to 4t + 3 of each 16, in rows g and g + 8 of its warp's.
WORDS_LAYOUT = gl.constexpr(
    gl.DistributedLinearLayout(
        reg_bases=[[0, 1], [0, 2], [8, 0], [0, 16]],
        lane_bases=[[0, 4], [0, 8], [1, 0], [2, 0], [4, 0]],
        warp_bases=[[16, 0], [32, 0]],
        block_bases=[],
        shape=[64, 32],
    )
)
PREFETCH = gl.constexpr("prefetch.global.L1 [$1];")
MOST_ROWS = 256
MEAN_REGISTERS = 128  # of the two groups of warps, so that two programs fit a processor
# Of shared memory, for a program that has a processor to itself and for one that does not.
LONE_BYTES = 120 * 2**10
SHARED_BYTES = 74 * 2**10
LONE_STAGES = 4  # at least


class FewRowsTile(NamedTuple):
    rows: int
    stages: int


class _Ring(NamedTuple):
    words: gl.tuple  # for each of a step's two blocks, as are the next
    xs: gl.tuple
    loaded: gl.shared_memory_descriptor
    free: gl.shared_memory_descriptor


@gluon.jit
def _widened(words: gl.tensor, scales: gl.tensor, operand: gl.constexpr) -> gl.tensor:
    """A block's weights, in the registers where the instruction wants them."""
    places = gl.arange(0, BLOCK // 4, gl.SliceLayout(0, WORDS_LAYOUT))[None, :]
    exponents = scales[:, None] >> ((places & 16) + (places & 2) * 4) & 255
    operands = [words, (exponents + FP8_DEFICIT) * TWICE]
    code: gl.constexpr = FP8_AS_NUMBERS
    w = gl.inline_asm_elementwise(code[0], code[1], operands, FOUR_NUMBERS, True, 1)
    weights = gl.join(gl.join(w[0], w[2]), gl.join(w[1], w[3])).reshape(COLUMNS, 2, 4, 4, 2, 2)
    weights = weights.permute(0, 1, 3, 4, 2, 5).reshape(COLUMNS, BLOCK)
    return gl.convert_layout(weights, operand, assert_trivial=True)


@gluon.jit
def _copy_stage(
    tiles: gl.tensor,
    top: gl.tensor,
    left: gl.tensor,
    step: gl.tensor,
    blocks: gl.tuple,
    loaded: gl.shared_memory_descriptor,
) -> None:
    stage = step % loaded.shape[0]
    for block in gl.static_range(2):
        corner = [top, left + (2 * step + block) * tiles.block_shape[1]]
        target = blocks[block].index(stage)
        tma.async_copy_global_to_shared(tiles, corner, loaded.index(stage), target)


@gluon.jit
def _load_steps(
    ring: _Ring,
    x_tiles: gl.tensor,
    word_tiles: gl.tensor,
    WIDTH: gl.constexpr,
    STEPS: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    ROWS: gl.constexpr = x_tiles.block_shape[0]
    STAGES: gl.constexpr = ring.loaded.shape[0]
    STAGE_BYTES: gl.constexpr = (COLUMNS + 2 * ROWS) * STEP
    top = gl.program_id(0) * ROWS
    left = gl.program_id(1) * COLUMNS  # among the rows of all groups
    x_left = left // WIDTH * (STEPS * STEP)
    for step in range(STAGES):
        mbarrier.expect(ring.loaded.index(step), STAGE_BYTES)
        _copy_stage(word_tiles, left, 0, step, ring.words, ring.loaded)
    await_inputs(PDL)
    for step in range(STEPS):
        if step >= STAGES:
            mbarrier.wait(ring.free.index(step % STAGES), step // STAGES & 1 ^ 1)
            mbarrier.expect(ring.loaded.index(step % STAGES), STAGE_BYTES)
            _copy_stage(word_tiles, left, 0, step, ring.words, ring.loaded)
        _copy_stage(x_tiles, top, x_left, step, ring.xs, ring.loaded)


@gluon.jit
def _multiply_steps(
    ring: _Ring,
    scales_ptr: gl.tensor,
    out_ptr: gl.tensor,
    height: gl.tensor,
    ALL_COLUMNS: gl.constexpr,
    STEPS: gl.constexpr,
    BLOCK_ROWS: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    STAGES: gl.constexpr = ring.loaded.shape[0]
    ROWS: gl.constexpr = ring.xs[0].shape[1]
    product: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, ROWS, 16])  # transposed
    left = gl.program_id(1) * COLUMNS
    columns = left + gl.arange(0, COLUMNS, gl.SliceLayout(1, WORDS_LAYOUT))
    scale_ptrs = scales_ptr + gl.minimum(columns, ALL_COLUMNS - 1) // BLOCK_ROWS * (2 * STEPS)
    for sector in gl.static_range(8, 2 * STEPS, 8):
        gl.inline_asm_elementwise(PREFETCH, "=r,l", [scale_ptrs + sector], gl.int32, False, 1)
    scales = gl.load(scale_ptrs), gl.load(scale_ptrs + 1)
    await_inputs(PDL)
    total = warpgroup_mma_init(gl.zeros([COLUMNS, ROWS], gl.float32, product))
    for step in range(STEPS):
        following = scale_ptrs + 2 * gl.minimum(step + 1, STEPS - 1)
        next_scales = gl.load(following), gl.load(following + 1)
        stage = step % STAGES
        mbarrier.wait(ring.loaded.index(stage), step // STAGES & 1)
        words = [blocks.index(stage).load(WORDS_LAYOUT) for blocks in ring.words]
        for block in gl.static_range(2):
            weights = _widened(words[block], scales[block], gl.DotOperandLayout(0, product, 2))
            x = ring.xs[block].index(stage).permute((1, 0))
            total = warpgroup_mma(weights, x, total, is_async=True)
            total = warpgroup_mma_init(warpgroup_mma_wait(1, deps=[total]))
            if block == 0:
                gl.thread_barrier()  # every warp has finished the step before
                mbarrier.arrive(ring.free.index((step + STAGES - 1) % STAGES), pred=step > 0)
        scales = next_scales
    result = warpgroup_mma_wait(0, deps=[total])
    out_columns = left + gl.arange(0, COLUMNS, gl.SliceLayout(1, product))[:, None]
    rows = gl.program_id(0) * ROWS + gl.arange(0, ROWS, gl.SliceLayout(0, product))[None, :]
    live = (rows < height) & (out_columns < ALL_COLUMNS)
    gl.store(out_ptr + rows * ALL_COLUMNS + out_columns, result.to(gl.bfloat16), live)


@gluon.jit(do_not_specialize=["height"])
def _few_mxfp8_rows_kernel(
    x_tiles: gl.tensor,
    word_tiles: gl.tensor,
    scales_ptr: gl.tensor,
    out_ptr: gl.tensor,
    height: int,
    ALL_COLUMNS: gl.constexpr,
    WIDTH: gl.constexpr,
    STEPS: gl.constexpr,
    BLOCK_ROWS: gl.constexpr,
    STAGES: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    ROWS: gl.constexpr = x_tiles.block_shape[0]
    words = ()  # type: tuple
    xs = ()  # type: tuple
    for _ in gl.static_range(2):
        words += (
            gl.allocate_shared_memory(gl.int32, [STAGES, COLUMNS, BLOCK // 4], word_tiles.layout),
        )
        xs += (gl.allocate_shared_memory(gl.bfloat16, [STAGES, ROWS, BLOCK], x_tiles.layout),)
    loaded = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(loaded.index(stage), 1)
        mbarrier.init(free.index(stage), 1)
    fence_async_shared()
    ring = _Ring(words, xs, loaded, free)
    gl.warp_specialize(
        [
            (
                _multiply_steps,
                (ring, scales_ptr, out_ptr, height, ALL_COLUMNS, STEPS, BLOCK_ROWS, PDL),
            ),
            (_load_steps, (ring, x_tiles, word_tiles, WIDTH, STEPS, PDL)),
        ],
        worker_num_warps=[1],
        worker_num_regs=[40],
    )


@functools.lru_cache(maxsize=4096)
def _tile(height: int, width: int, depth: int, processors: int) -> FewRowsTile:
    """The fewest rows that need at most a program for each processor, or else up to 64."""
    across = ceil_div(width, COLUMNS.value)
    most = min(power_of_two(height, 8), 64)
    rows = next((n for n in (16, 32) if across * ceil_div(height, n) <= processors), most)
    rows = min(rows, most)
    room = LONE_BYTES if across * ceil_div(height, rows) <= processors else SHARED_BYTES
    fewest = LONE_STAGES if room == LONE_BYTES else 2
    stages = max(room // ((COLUMNS.value + 2 * rows) * STEP.value), fewest)
    return FewRowsTile(rows, min(stages, depth // STEP.value))


def _tiles_of(matrix: Tensor, rows: int, columns: int) -> TensorDescriptor:
    layout = gl.NVMMASharedLayout(128, element_bitwidth=8 * matrix.itemsize, rank=2)
    return TensorDescriptor.from_tensor(matrix, [rows, columns], layout)


def suits_few_mxfp8_rows(x: Tensor, weight: Mxfp8Weight) -> bool:
    groups, width, depth = weight.shape
    return (
        0 < len(x) <= MOST_ROWS
        and x.dtype == torch.bfloat16
        and depth % STEP.value == 0
        and (groups == 1 or width % COLUMNS.value == 0)
        and x.data_ptr() % 16 == 0
    )


def few_mxfp8_rows_linear(
    x: Tensor, weight: Mxfp8Weight, out: Tensor, tile: FewRowsTile | None = None
) -> Tensor:
    """Fill out [tokens, groups, width] from the contiguous x. No kernel may write the weight."""
    groups, width, depth = weight.shape
    words, scales = weight.words()
    tile = tile or _tile(len(x), groups * width, depth, chip_of(x.device).processors)
    launch(
        _few_mxfp8_rows_kernel,
        (ceil_div(len(x), tile.rows), ceil_div(groups * width, COLUMNS.value)),
        _tiles_of(x.flatten(1), tile.rows, MX_DEPTH),
        _tiles_of(words.flatten(0, 1), COLUMNS.value, MX_DEPTH // 4),
        *(scales, out, len(x), groups * width, width, depth // STEP.value),
        *(weight.block_rows, tile.stages),
        num_warps=4,
        maxnreg=MEAN_REGISTERS,
    )
    return out
