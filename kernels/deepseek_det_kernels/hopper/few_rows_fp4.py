"""FP4 experts that get a few tokens each.

Widening a weight takes longer than reading it unless every instruction counts, so this is written
for one thread. A warp has 8 tokens, and 8 rows from each of two places in a weight. Thread 4g + t
holds run t of each block of both rows g and of token g, and ends with the totals of those rows for
tokens 2t and 2t + 1.

The weights pass through shared memory. Plain loads need room in L1 while they are in flight, and a
kernel that starts early keeps the small L1 of the kernel before it.

Reduction order: that of `moe/fp4_product.py`, and the same bits.
"""

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from ..formats import Activation
from ..launch import launch
from ..moe.fp4_product import SHORTFALL
from ..moe.grouping import Groups
from ..primitives import activated, await_inputs
from ..weight_formats import MX_DEPTH, Fp4Weight
from ..widening import FP4_AS_PAIRS, FP4_DEFICIT, TWICE

MOST_MEAN_ROWS = 8  # of an expert; from there on `products.py` is quicker
STAGES = gl.constexpr(3)
WARPS = gl.constexpr(4)
ROWS = gl.constexpr(8 * WARPS.value)  # of a program, from each of two places
TOKENS = gl.constexpr(8)
BLOCK = gl.constexpr(MX_DEPTH)
STEP_BLOCKS = gl.constexpr(4)  # whose scales are 16 bytes
STEP = gl.constexpr(STEP_BLOCKS.value * MX_DEPTH)
WORDS = gl.constexpr((gl.int32,) * 4)
TWO_WORDS = gl.constexpr((gl.int32,) * 2)
TOTALS = gl.constexpr((gl.float32,) * 4)
# Two blocks of 32 rows, in words. Thread 4g + t of a warp holds run t of the warp's row g.
CODES_LAYOUT = gl.constexpr(
    gl.DistributedLinearLayout(
        reg_bases=[[0, 1], [0, 2], [0, 16]],
        lane_bases=[[0, 4], [0, 8], [1, 0], [2, 0], [4, 0]],
        warp_bases=[[8, 0], [16, 0]],
        block_bases=[],
        shape=[32, 32],
    )
)
# Totals, four pairs of weights, and two pairs of x.
MULTIPLY = gl.constexpr(
    "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
    " {$0, $1, $2, $3}, {$8, $9, $10, $11}, {$12, $13}, {$4, $5, $6, $7};"
)
MULTIPLIED = gl.constexpr("=f,=f,=f,=f,f,f,f,f,r,r,r,r,r,r")


@gluon.jit
def _two_words(ptrs: gl.tensor) -> gl.tuple:
    code: gl.constexpr = "ld.global.v2.b32 {$0, $1}, [$2];"
    first, second = gl.inline_asm_elementwise(code, "=r,=r,l", [ptrs], TWO_WORDS, False, 1)
    return first, second


@gluon.jit
def _step_scales(scale_ptrs: gl.tensor, step: gl.tensor, DEPTH: gl.constexpr) -> gl.tuple:
    """A word of scales for each block of a row's step. A last step of two blocks has them twice."""
    first = step * STEP_BLOCKS
    if DEPTH % STEP == 0:
        code: gl.constexpr = "ld.global.v4.b32 {$0, $1, $2, $3}, [$4];"
        ptrs = scale_ptrs + first * 4
        return gl.inline_asm_elementwise(code, "=r,=r,=r,=r,l", [ptrs], WORDS, False, 1)
    else:  # the rows' scales start at multiples of only 8 bytes
        third = gl.minimum(first + 2, DEPTH // BLOCK - 2)
        return _two_words(scale_ptrs + first * 4) + _two_words(scale_ptrs + third * 4)


@gluon.jit
def _split(words: gl.tensor, BITS: gl.constexpr) -> gl.tuple:
    """Take apart the last BITS axes, of which the last is the highest bit of a word's number."""
    parts = (words,)  # type: tuple
    for _ in gl.static_range(BITS):
        halves = ()  # type: tuple
        for index in gl.static_range(len(parts)):
            lower, upper = gl.split(parts[index])
            halves += (lower, upper)
        parts = halves
    return parts


@gluon.jit
def _own_x(xs: gl.shared_memory_descriptor, like: gl.tensor) -> gl.tuple:
    """Each lane's row of `xs`, word by word."""
    layout: gl.constexpr = gl.BlockedLayout([1, 32], [32, 1], [1, WARPS], [1, 0])
    words = _split(xs.load(layout).reshape(32, 2, 2, 2, 2, 2).permute(0, 5, 4, 3, 2, 1), 5)
    lanes: gl.constexpr = gl.SliceLayout(0, like.type.layout)
    return [gl.convert_layout(word, lanes, assert_trivial=True)[None, :] for word in words]


@gluon.jit
def _own_codes(codes: gl.shared_memory_descriptor, like: gl.tensor) -> gl.tuple:
    """Each thread's run of two blocks of its row, word by word."""
    by_run = codes.load(CODES_LAYOUT).reshape(WARPS, 8, 2, 4, 2, 2).permute(0, 1, 3, 5, 4, 2)
    words = _split(by_run.reshape(WARPS, 32, 2, 2, 2), 3)
    return [gl.convert_layout(word, like.type.layout, assert_trivial=True) for word in words]


@gluon.jit
def _widened(word: gl.tensor, scales: gl.tensor, run: gl.tensor) -> gl.tuple:
    factors = gl.minimum((scales >> 8 * run & 255) + (FP4_DEFICIT - SHORTFALL), 255) * TWICE
    operands = [word, factors]
    return gl.inline_asm_elementwise(FP4_AS_PAIRS[0], FP4_AS_PAIRS[1], operands, WORDS, True, 1)


@gluon.jit
def _add_step(
    totals: gl.tuple,
    rings: gl.tuple,
    stage: gl.tensor,
    scales: gl.tuple,
    run: gl.tensor,
    BLOCKS: gl.constexpr,
) -> gl.tuple:
    """Add the products of a stage's first blocks to the totals, two blocks at a time."""
    for pair in gl.static_range(BLOCKS // 2):
        x = _own_x(rings[0].index(stage).slice(32 * pair, 32, 1), run)
        first = _own_codes(rings[1].index(stage).slice(32 * pair, 32, 1), scales[0][0])
        second = _own_codes(rings[2].index(stage).slice(32 * pair, 32, 1), scales[0][0])
        for word in gl.static_range(8):
            upper = _widened(first[word], scales[0][2 * pair + word // 4], run)
            lower = _widened(second[word], scales[1][2 * pair + word // 4], run)
            for at in gl.static_range(0, 4, 2):
                operands = totals + (upper[at], lower[at], upper[at + 1], lower[at + 1])
                operands += x[4 * word + at], x[4 * word + at + 1]
                totals = gl.inline_asm_elementwise(MULTIPLY, MULTIPLIED, operands, TOTALS, False, 1)
    return totals


@gluon.jit
def _start_step(sources: gl.tuple, rings: gl.tuple, step: gl.tensor, DEPTH: gl.constexpr) -> None:
    """Start to copy a step of x and of both sets of rows, if there is such a step."""
    x_ptrs, is_token, code_ptrs, is_first_half = sources
    if step * STEP < DEPTH:
        stage = step % STAGES
        is_inside = None if DEPTH % STEP == 0 else is_first_half | (step < DEPTH // STEP)
        for side in gl.static_range(2):
            target = rings[1 + side].index(stage)
            ptrs = code_ptrs[side] + step * (STEP // 8)
            async_copy.async_copy_global_to_shared(target, ptrs, is_inside)
        is_read = is_token if DEPTH % STEP == 0 else is_token & is_inside
        ptrs = x_ptrs + step * (STEP // 2)
        async_copy.async_copy_global_to_shared(rings[0].index(stage), ptrs, is_read)
    async_copy.commit_group()


@gluon.jit
def _totals(
    sources: gl.tuple, scale_ptrs: gl.tuple, run: gl.tensor, DEPTH: gl.constexpr
) -> gl.tuple:
    LAST: gl.constexpr = (DEPTH - 1) // STEP
    shape: gl.constexpr = [STAGES, 32, 64]
    xs = gl.allocate_shared_memory(gl.int32, shape, gl.SwizzledSharedLayout(4, 1, 8, [1, 0]))
    first = gl.allocate_shared_memory(gl.int32, shape, gl.SwizzledSharedLayout(16, 1, 2, [1, 0]))
    second = gl.allocate_shared_memory(gl.int32, shape, gl.SwizzledSharedLayout(16, 1, 2, [1, 0]))
    rings = xs, first, second
    gl.thread_barrier()  # other warps may still read the last step of the tokens before
    for ahead in gl.static_range(STAGES - 1):
        _start_step(sources, rings, gl.to_tensor(ahead), DEPTH)
    scales = [_step_scales(ptrs, 0, DEPTH) for ptrs in scale_ptrs]
    zero = gl.zeros_like(scale_ptrs[0], dtype=gl.float32)
    totals = (zero, zero, zero, zero)
    for step in range(LAST):
        following = [_step_scales(ptrs, step + 1, DEPTH) for ptrs in scale_ptrs]
        async_copy.wait_group(STAGES - 2)
        gl.thread_barrier()
        _start_step(sources, rings, step + STAGES - 1, DEPTH)
        totals = _add_step(totals, rings, step % STAGES, scales, run, STEP_BLOCKS)
        scales = following
    async_copy.wait_group(0)
    gl.thread_barrier()
    return _add_step(totals, rings, LAST % STAGES, scales, run, DEPTH // BLOCK - LAST * STEP_BLOCKS)


@gluon.jit
def _picks(
    members_ptr: gl.tensor, place: gl.tensor, members: gl.tensor, count: gl.tensor
) -> gl.tensor:
    if members_ptr is None:
        return place + 0 * members
    else:
        return gl.load(members_ptr + members, members < count, 0)


@gluon.jit(do_not_specialize=["tokens"])
def _few_fp4_rows_kernel(
    x_ptr: gl.tensor,
    codes_ptr: gl.tensor,
    scales_ptr: gl.tensor,
    out_ptr: gl.tensor,
    ids_ptr: gl.tensor,
    counts_ptr: gl.tensor,
    members_ptr: gl.tensor,
    tokens: int,
    WIDTH: gl.constexpr,
    DEPTH: gl.constexpr,
    PICKS_PER_ROW: gl.constexpr,
    ACTIVATION: gl.constexpr,
    EXPERTS: gl.constexpr,
    BY_PICK: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    """With BY_PICK, an expert's first pick stands for it in the grid."""
    threads: gl.constexpr = gl.BlockedLayout([1, 1], [1, 32], [WARPS, 1], [1, 0])
    copying: gl.constexpr = gl.BlockedLayout([1, 4], [2, 16], [WARPS, 1], [1, 0])
    lanes = gl.arange(0, 32, gl.SliceLayout(0, threads))[None, :]
    own_row = 8 * gl.arange(0, WARPS, gl.SliceLayout(1, threads))[:, None] + lanes // 4
    run = lanes % 4
    # A step is copied in words. Of x it has a row for each lane that reads it.
    copied = gl.arange(0, 32, gl.SliceLayout(1, copying))[:, None]
    words = gl.arange(0, 64, gl.SliceLayout(0, copying))
    x_words = gl.max_contiguous(gl.multiple_of(words // 16 * (BLOCK // 2) + words % 16, 16), 16)
    x_ptrs = x_ptr.to(gl.pointer_type(gl.int32)) + (copied % 4 * 16 + x_words[None, :])
    await_inputs(PDL)
    place = gl.program_id(1)
    expert = gl.load(ids_ptr + place) if BY_PICK else place
    is_own = expert < EXPERTS
    count = gl.where(is_own, 1, 0)
    if counts_ptr is not None:
        members_ptr += expert * tokens
        count = gl.load(counts_ptr + expert, is_own, 0)
        if BY_PICK:
            count *= (gl.load(members_ptr, is_own, -1) == place).to(gl.int32)
    if ACTIVATION is None:
        left = gl.program_id(0) * (2 * ROWS)
        top = expert.to(gl.int64) * WIDTH + left
        tops = top, top + ROWS
    else:
        left = gl.program_id(0) * ROWS
        top = expert.to(gl.int64) * (2 * WIDTH) + left
        tops = top, top + WIDTH
    kind: gl.constexpr = out_ptr.dtype.element_ty
    cells = codes_ptr.to(gl.pointer_type(gl.int32)) + (copied * (DEPTH // 8) + words[None, :])
    code_ptrs = [cells + top * (DEPTH // 8) for top in tops]
    scale_ptrs = [scales_ptr + (top + own_row) * (DEPTH // 32) for top in tops]
    for first in range(0, count, TOKENS):
        read = first + copied // 4
        starts = _picks(members_ptr, place, read, count) // PICKS_PER_ROW * (DEPTH // 2)
        sources = x_ptrs + starts, read < count, code_ptrs, words[None, :] < 32
        totals = _totals(sources, scale_ptrs, run, DEPTH)
        for side in gl.static_range(2):
            upper = (totals[side] * 2.0**SHORTFALL).to(kind)
            lower = (totals[2 + side] * 2.0**SHORTFALL).to(kind)
            written = first + 2 * run + side
            out_ptrs = out_ptr + _picks(members_ptr, place, written, count) * WIDTH
            out_ptrs += left + own_row
            live = written < count
            if ACTIVATION is None:
                gl.store(out_ptrs, upper, live)
                gl.store(out_ptrs + ROWS, lower, live)
            else:
                gl.store(out_ptrs, activated(upper, lower, ACTIVATION).to(kind), live)


def suits_few_fp4_rows(x: Tensor, weight: Fp4Weight, groups: Groups) -> bool:
    experts, rows, depth = weight.shape
    tensors = x, weight.values, weight.scales
    return (
        groups.ids.numel() <= MOST_MEAN_ROWS * experts
        and x.dtype == torch.bfloat16
        and depth % (STEP.value // 2) == 0
        and depth >= STEP.value
        and rows % (2 * ROWS.value) == 0
        and all(tensor.is_contiguous() and tensor.data_ptr() % 16 == 0 for tensor in tensors)
    )


def few_fp4_rows_linear(
    x: Tensor, weight: Fp4Weight, groups: Groups, activation: Activation | None, out: Tensor
) -> Tensor:
    experts, rows, depth = weight.shape
    picks, width = out.shape
    by_pick = groups.counts is None or picks < experts
    launch(
        _few_fp4_rows_kernel,
        (rows // (2 * ROWS.value), picks if by_pick else experts),
        *(x, weight.values, weight.scales, out, *groups, len(groups.ids)),
        WIDTH=width,
        DEPTH=depth,
        PICKS_PER_ROW=picks // len(x),
        ACTIVATION=activation and tuple(activation),
        EXPERTS=experts,
        BY_PICK=by_pick,
        num_warps=WARPS.value,
    )
    return out
