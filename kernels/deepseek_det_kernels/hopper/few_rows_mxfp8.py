"""A product with an `Mxfp8Weight` for a few tokens.

A warp has 16 rows of the weight, so that even a narrow weight keeps most processors busy. The first
weights are copied while the kernel before this one still runs.

Reduction order: that of `gemm/matmul.py`, and the same bits.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from ..gemm.mxfp8 import FACTOR_BIAS, WIDEN
from ..launch import ceil_div, chip_of, launch
from ..primitives import await_inputs
from ..weight_formats import MX_DEPTH, Mxfp8Weight

WARP_COLUMNS = gl.constexpr(16)
BLOCK = gl.constexpr(MX_DEPTH)  # whose scales are one int32
STEP = gl.constexpr(2 * MX_DEPTH)
WIDENED_TYPES = gl.constexpr((gl.bfloat16,) * 4)
MOST_ROWS = 32
SHARED_BYTES = 108 * 2**10  # of a processor, which leaves as much for the next kernel's weights


class FewRowsTile(NamedTuple):
    rows: int
    warps: int
    stages: int


@gluon.constexpr_function
def _words_layout(warps: int) -> gl.DistributedLinearLayout:
    """Thread 4g + t holds the words 4t to 4t + 3 of each 16, in rows g and g + 8."""
    return gl.DistributedLinearLayout(
        reg_bases=[[0, 1], [0, 2], [8, 0], [0, 16]],
        lane_bases=[[0, 4], [0, 8], [1, 0], [2, 0], [4, 0]],
        warp_bases=[[16 << level, 0] for level in range(warps.bit_length() - 1)],
        block_bases=[],
        shape=[16 * warps, 32],
    )


@gluon.jit
def _widened(words: gl.tensor, scales: gl.tensor, operand: gl.constexpr) -> gl.tensor:
    """A block's weights, in the registers where the instruction wants them."""
    COLUMNS: gl.constexpr = words.shape[0]
    places = gl.arange(0, BLOCK // 4, gl.SliceLayout(0, words.type.layout))[None, :]
    exponents = scales[:, None] >> ((places & 16) + (places & 2) * 4) & 255
    factors = (exponents + FACTOR_BIAS) * 0x800080
    w = gl.inline_asm_elementwise(
        WIDEN, "=h,=h,=h,=h,r,r", [words, factors], WIDENED_TYPES, True, 1
    )
    weights = gl.join(gl.join(w[0], w[1]), gl.join(w[2], w[3])).reshape(COLUMNS, 2, 4, 4, 2, 2)
    weights = weights.permute(0, 1, 3, 4, 2, 5).reshape(COLUMNS, BLOCK)
    return gl.convert_layout(weights, operand, assert_trivial=True)


@gluon.jit(do_not_specialize=["height"])
def _few_mxfp8_rows_kernel(
    x_ptr: gl.tensor,
    words_ptr: gl.tensor,
    scales_ptr: gl.tensor,
    out_ptr: gl.tensor,
    height: int,
    GROUPS: gl.constexpr,
    WIDTH: gl.constexpr,
    DEPTH: gl.constexpr,
    BLOCK_ROWS: gl.constexpr,
    ROWS: gl.constexpr,
    STAGES: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    WARPS: gl.constexpr = gl.num_warps()
    COLUMNS: gl.constexpr = WARP_COLUMNS * WARPS
    STEPS: gl.constexpr = DEPTH // STEP
    copying_words: gl.constexpr = gl.BlockedLayout([1, 4], [2, 16], [WARPS, 1], [1, 0])
    copying_x: gl.constexpr = gl.BlockedLayout([1, 8], [1, 32], [WARPS, 1], [1, 0])
    widening: gl.constexpr = _words_layout(WARPS)
    product: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [WARPS, 1], [16, 8])  # transposed
    words_memory: gl.constexpr = gl.SwizzledSharedLayout(16, 1, 2, [1, 0])
    x_memory: gl.constexpr = gl.SwizzledSharedLayout(8, 1, 8, [1, 0])
    words = gl.allocate_shared_memory(gl.int32, [STAGES, COLUMNS, STEP // 4], words_memory)
    xs = gl.allocate_shared_memory(gl.bfloat16, [STAGES, ROWS, STEP], x_memory)

    left = gl.program_id(0) * COLUMNS  # among the rows of all groups
    top = gl.program_id(1) * ROWS
    columns = left + gl.arange(0, COLUMNS, gl.SliceLayout(1, copying_words))[:, None]
    inner = gl.arange(0, STEP // 4, gl.SliceLayout(0, copying_words))[None, :]
    word_ptrs = words_ptr + columns * (DEPTH // 4) + inner
    for step in range(STAGES):
        async_copy.async_copy_global_to_shared(words.index(step), word_ptrs + step * (STEP // 4))
    scale_rows = (left + gl.arange(0, COLUMNS, gl.SliceLayout(1, widening))) // BLOCK_ROWS
    scale_ptrs = scales_ptr + scale_rows * (DEPTH // BLOCK)
    scales = gl.load(scale_ptrs), gl.load(scale_ptrs + 1)
    rows = top + gl.arange(0, ROWS, gl.SliceLayout(1, copying_x))[:, None]
    x_ptrs = x_ptr + (rows * GROUPS + left // WIDTH) * DEPTH
    x_ptrs += gl.arange(0, STEP, gl.SliceLayout(0, copying_x))[None, :]
    await_inputs(PDL)
    for step in range(STAGES):
        async_copy.async_copy_global_to_shared(xs.index(step), x_ptrs + step * STEP, rows < height)
        async_copy.commit_group()

    total = gl.zeros([COLUMNS, ROWS], gl.float32, product)
    for step in range(STEPS):
        following = scale_ptrs + 2 * gl.minimum(step + 1, STEPS - 1)
        next_scales = gl.load(following), gl.load(following + 1)
        stage = step % STAGES
        async_copy.wait_group(STAGES - 1)
        gl.thread_barrier()
        loaded = ()  # type: tuple
        for block in gl.static_range(2):
            own_words = words.index(stage).slice(block * (BLOCK // 4), BLOCK // 4, 1)
            own_x = xs.index(stage).slice(block * BLOCK, BLOCK, 1).permute((1, 0))
            loaded += ((own_words.load(widening), own_x.load(gl.DotOperandLayout(1, product, 2))),)
        gl.thread_barrier()
        ahead = step + STAGES
        if ahead < STEPS:
            more_words = word_ptrs + ahead * (STEP // 4)
            async_copy.async_copy_global_to_shared(words.index(stage), more_words)
            more_x = x_ptrs + ahead * STEP
            async_copy.async_copy_global_to_shared(xs.index(stage), more_x, rows < height)
        async_copy.commit_group()
        for block in gl.static_range(2):
            weights = _widened(loaded[block][0], scales[block], gl.DotOperandLayout(0, product, 2))
            total = mma_v2(weights, loaded[block][1], total)
        scales = next_scales
    out_columns = left + gl.arange(0, COLUMNS, gl.SliceLayout(1, product))[:, None]
    out_rows = top + gl.arange(0, ROWS, gl.SliceLayout(0, product))[None, :]
    out_ptrs = out_ptr + out_rows * (GROUPS * WIDTH) + out_columns
    gl.store(out_ptrs, total.to(gl.bfloat16), out_rows < height)


@functools.lru_cache(maxsize=4096)
def _tile(height: int, groups: int, width: int, depth: int, processors: int) -> FewRowsTile:
    """The fewest warps that need at most a program for each processor, or else four."""
    rows = 8 if height <= 8 else 16
    total = ceil_div(height, rows) * groups * width // WARP_COLUMNS.value
    suitable = [warps for warps in (1, 2, 4) if width % (warps * WARP_COLUMNS.value) == 0]
    warps = next((warps for warps in suitable if total <= warps * processors), suitable[-1])
    sharing = min(ceil_div(total, warps * processors), 2)
    room = SHARED_BYTES // sharing // ((warps * WARP_COLUMNS.value + 2 * rows) * STEP.value)
    return FewRowsTile(rows, warps, min(depth // STEP.value, room))


def suits_few_mxfp8_rows(x: Tensor, weight: Mxfp8Weight) -> bool:
    _, width, depth = weight.shape
    return (
        0 < len(x) <= MOST_ROWS
        and x.dtype == torch.bfloat16
        and depth % STEP.value == 0
        and depth > STEP.value  # Triton fails on a ring of one stage
        and width % WARP_COLUMNS.value == 0
        and x.data_ptr() % 16 == 0
    )


def few_mxfp8_rows_linear(
    x: Tensor, weight: Mxfp8Weight, out: Tensor, tile: FewRowsTile | None = None
) -> Tensor:
    """Fill out [tokens, groups, width] from the contiguous x. No kernel may write the weight."""
    groups, width, depth = weight.shape
    tile = tile or _tile(len(x), groups, width, depth, chip_of(x.device).processors)
    launch(
        _few_mxfp8_rows_kernel,
        (groups * width // (tile.warps * WARP_COLUMNS.value), ceil_div(len(x), tile.rows)),
        *(x, *weight.words(), out, len(x), groups, width, depth, weight.block_rows),
        *(tile.rows, tile.stages),
        num_warps=tile.warps,
    )
    return out
