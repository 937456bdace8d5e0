"""FP4 experts that get a few tokens each.

Widening a weight takes longer than reading it unless every instruction counts, so this is written
for one thread: weights go from memory to its registers, and from there to the tensor cores. A warp
has 16 rows of a weight and 8 tokens. Thread 4g + t holds run t of each block of rows g and g + 8
and of token g, and ends with the totals of those rows for tokens 2t and 2t + 1.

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
WARPS = 4
TOKENS = gl.constexpr(8)
BLOCK = gl.constexpr(MX_DEPTH)
STEP_BLOCKS = gl.constexpr(4)  # whose scales are 16 bytes
STEP = gl.constexpr(STEP_BLOCKS.value * MX_DEPTH)
WORDS = gl.constexpr((gl.int32,) * 4)
TWO_WORDS = gl.constexpr((gl.int32,) * 2)
TOTALS = gl.constexpr((gl.float32,) * 4)
STREAMED = gl.constexpr("ld.global.L1::no_allocate.L2::256B.v4.b32 {$0, $1, $2, $3}, [$4];")
CACHED = gl.constexpr("ld.global.v4.b32 {$0, $1, $2, $3}, [$4];")
# Totals, four pairs of weights, and two pairs of x.
MULTIPLY = gl.constexpr(
    "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
    " {$0, $1, $2, $3}, {$8, $9, $10, $11}, {$12, $13}, {$4, $5, $6, $7};"
)
MULTIPLIED = gl.constexpr("=f,=f,=f,=f,f,f,f,f,r,r,r,r,r,r")


@gluon.jit
def _words(CODE: gl.constexpr, ptrs: gl.tensor) -> gl.tuple:
    return gl.inline_asm_elementwise(CODE, "=r,=r,=r,=r,l", [ptrs], WORDS, False, 1)


@gluon.jit
def _two_words(ptrs: gl.tensor) -> gl.tuple:
    code: gl.constexpr = "ld.global.v2.b32 {$0, $1}, [$2];"
    first, second = gl.inline_asm_elementwise(code, "=r,=r,l", [ptrs], TWO_WORDS, False, 1)
    return first, second


@gluon.jit
def _load_step(
    code_ptrs: gl.tensor, scale_ptrs: gl.tensor, step: gl.tensor, DEPTH: gl.constexpr
) -> gl.tuple:
    """Load one row's step: each block's codes, and then the blocks' scales.

    A last step that has only two blocks reads them twice.
    """
    first = step * STEP_BLOCKS
    pairs = (first, first + 2 if DEPTH % STEP == 0 else gl.minimum(first + 2, DEPTH // BLOCK - 2))
    loaded = ()  # type: tuple
    for block in gl.static_range(STEP_BLOCKS):
        loaded += (_words(STREAMED, code_ptrs + (pairs[block // 2] + block % 2) * (BLOCK // 2)),)
    if DEPTH % STEP == 0:
        scales = _words(CACHED, scale_ptrs + first * 4)
    else:  # the rows' scales start at multiples of only 8 bytes
        scales = _two_words(scale_ptrs + pairs[0] * 4) + _two_words(scale_ptrs + pairs[1] * 4)
    return loaded + (scales,)


@gluon.jit
def _own_words(xs: gl.shared_memory_descriptor, like: gl.tensor) -> gl.tuple:
    """Each lane's row of `xs`, word by word."""
    layout: gl.constexpr = gl.BlockedLayout([1, 32], [32, 1], [1, gl.num_warps()], [1, 0])
    words = (xs.load(layout).reshape(32, 2, 2, 2, 2, 2).permute(0, 5, 4, 3, 2, 1),)  # type: tuple
    for _ in gl.static_range(5):  # each split takes the highest bit left of a word's number
        halves = ()  # type: tuple
        for index in gl.static_range(len(words)):
            lower, upper = gl.split(words[index])
            halves += (lower, upper)
        words = halves
    lanes: gl.constexpr = gl.SliceLayout(0, like.type.layout)
    return [gl.convert_layout(word, lanes, assert_trivial=True)[None, :] for word in words]


@gluon.jit
def _widened(row: gl.tuple, BLOCK: gl.constexpr, WORD: gl.constexpr, run: gl.tensor) -> gl.tuple:
    scale = row[STEP_BLOCKS][BLOCK] >> 8 * run & 255
    factors = gl.minimum(scale + (FP4_DEFICIT - SHORTFALL), 255) * TWICE
    operands = [row[BLOCK][WORD], factors]
    return gl.inline_asm_elementwise(FP4_AS_PAIRS[0], FP4_AS_PAIRS[1], operands, WORDS, True, 1)


@gluon.jit
def _add_block(
    totals: gl.tuple, rows: gl.tuple, x: gl.tuple, BLOCK: gl.constexpr, run: gl.tensor
) -> gl.tuple:
    """Add one block's products to the totals. `x` has the words of two blocks."""
    for word in gl.static_range(4):
        upper = _widened(rows[0], BLOCK, word, run)
        lower = _widened(rows[1], BLOCK, word, run)
        for half in gl.static_range(2):
            operands = totals
            operands += upper[2 * half], lower[2 * half], upper[2 * half + 1], lower[2 * half + 1]
            operands += (
                x[BLOCK % 2 * 16 + 4 * word + 2 * half],
                x[BLOCK % 2 * 16 + 4 * word + 2 * half + 1],
            )
            totals = gl.inline_asm_elementwise(MULTIPLY, MULTIPLIED, operands, TOTALS, False, 1)
    return totals


@gluon.jit
def _add_step(
    totals: gl.tuple,
    rows: gl.tuple,
    xs: gl.shared_memory_descriptor,
    run: gl.tensor,
    BLOCKS: gl.constexpr,
) -> gl.tuple:
    for pair in gl.static_range(BLOCKS // 2):
        x = _own_words(xs.slice(32 * pair, 32, 1), run)
        totals = _add_block(totals, rows, x, 2 * pair, run)
        totals = _add_block(totals, rows, x, 2 * pair + 1, run)
    return totals


@gluon.jit
def _start_step(
    operands: gl.tuple, xs: gl.shared_memory_descriptor, step: gl.tensor, DEPTH: gl.constexpr
) -> gl.tuple:
    """Start this step's loads, and wait for x of the step before. Returns this step's two rows.

    The barrier pins the loads here. The assembler would move `.nc` loads down to their first use.
    """
    x_ptrs, is_token, is_first_half, code_ptrs, scale_ptrs = operands
    upper = _load_step(code_ptrs[0], scale_ptrs[0], step, DEPTH)
    lower = _load_step(code_ptrs[1], scale_ptrs[1], step, DEPTH)
    async_copy.wait_group(0)
    gl.thread_barrier()
    if DEPTH % STEP != 0:
        is_token = is_token & (is_first_half | (step < DEPTH // STEP))
    async_copy.async_copy_global_to_shared(
        xs.index(step % 2), x_ptrs + step * (STEP // 2), is_token
    )
    async_copy.commit_group()
    return upper, lower


@gluon.jit
def _totals(operands: gl.tuple, run: gl.tensor, DEPTH: gl.constexpr) -> gl.tuple:
    """x passes through shared memory, as a load from the cache would wait behind the weights."""
    LAST: gl.constexpr = (DEPTH - 1) // STEP
    xs = gl.allocate_shared_memory(gl.int32, [2, 32, 64], gl.SwizzledSharedLayout(4, 1, 8, [1, 0]))
    rows = _start_step(operands, xs, 0, DEPTH)
    zero = gl.zeros_like(operands[3][0], dtype=gl.float32)
    totals = (zero, zero, zero, zero)
    for step in range(LAST):
        following = _start_step(operands, xs, step + 1, DEPTH)
        totals = _add_step(totals, rows, xs.index(step % 2), run, STEP_BLOCKS)
        rows = following
    async_copy.wait_group(0)
    gl.thread_barrier()
    return _add_step(totals, rows, xs.index(LAST % 2), run, DEPTH // BLOCK - LAST * STEP_BLOCKS)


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
    WARPS: gl.constexpr = gl.num_warps()
    threads: gl.constexpr = gl.BlockedLayout([1, 1], [1, 32], [WARPS, 1], [1, 0])
    copying: gl.constexpr = gl.BlockedLayout([1, 4], [2, 16], [WARPS, 1], [1, 0])
    warp = gl.program_id(0) * WARPS + gl.arange(0, WARPS, gl.SliceLayout(1, threads))[:, None]
    lanes = gl.arange(0, 32, gl.SliceLayout(0, threads))[None, :]
    group = lanes // 4
    run = lanes % 4
    # A step of x, in words, with a row for each lane that reads it.
    readers = gl.arange(0, 32, gl.SliceLayout(1, copying))[:, None]
    words = gl.arange(0, 64, gl.SliceLayout(0, copying))
    is_first_half = words[None, :] < 32
    words = gl.max_contiguous(gl.multiple_of(words // 16 * (BLOCK // 2) + words % 16, 16), 16)
    x_ptrs = x_ptr.to(gl.pointer_type(gl.int32)) + (readers % 4 * 16 + words[None, :])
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
        column = 16 * warp + group
        row = expert.to(gl.int64) * WIDTH + column
        rows = row, row + 8
    else:
        column = 8 * warp + group
        row = expert.to(gl.int64) * (2 * WIDTH) + column
        rows = row, row + WIDTH
    kind: gl.constexpr = out_ptr.dtype.element_ty
    code_ptrs = [codes_ptr + row * (DEPTH // 2) + 16 * run for row in rows]
    scale_ptrs = [scales_ptr + row * (DEPTH // 32) for row in rows]
    for first in range(0, count, TOKENS):
        read = first + readers // 4
        starts = _picks(members_ptr, place, read, count) // PICKS_PER_ROW * (DEPTH // 2)
        operands = x_ptrs + starts, read < count, is_first_half, code_ptrs, scale_ptrs
        totals = _totals(operands, run, DEPTH)
        for side in gl.static_range(2):
            upper = (totals[side] * 2.0**SHORTFALL).to(kind)
            lower = (totals[2 + side] * 2.0**SHORTFALL).to(kind)
            written = first + 2 * run + side
            out_ptrs = out_ptr + _picks(members_ptr, place, written, count) * WIDTH + column
            live = written < count
            if ACTIVATION is None:
                gl.store(out_ptrs, upper, live)
                gl.store(out_ptrs + 8, lower, live)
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
        and rows % (16 * WARPS) == 0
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
        (rows // (16 * WARPS), picks if by_pick else experts),
        *(x, weight.values, weight.scales, out, *groups, len(groups.ids)),
        WIDTH=width,
        DEPTH=depth,
        PICKS_PER_ROW=picks // len(x),
        ACTIVATION=activation and tuple(activation),
        EXPERTS=experts,
        BY_PICK=by_pick,
        num_warps=WARPS,
    )
    return out
