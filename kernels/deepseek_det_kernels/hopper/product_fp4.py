"""How a group of warps in `products.py` multiplies a tile of FP4 experts.

The weights are widened in registers, which only the instruction's first operand may come from. So
the product is transposed: a group has all the tile's tokens, and 64 rows of each half of the
weight. It widens the second half while the tensor cores multiply the first.

Reduction order: that of `moe/fp4_product.py`, and the same bits.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    warpgroup_mma,
    warpgroup_mma_wait,
)

from ..moe.fp4_product import DEPTH, SHORTFALL
from ..primitives import activated
from ..widening import EIGHT_NUMBERS, FP4_AS_NUMBERS, FP4_DEFICIT, TWICE
from .product_ring import HALF, ROWS, Problem, Ring, await_stage, place, release
from .rounding import rounded

COLUMNS = gl.constexpr(64)  # of each half, for one group
# Thread 4g + t holds run t, which is the words 4t to 4t + 3, of rows g and g + 8 of its warp's.
WORDS_LAYOUT = gl.constexpr(
    gl.DistributedLinearLayout(
        reg_bases=[[0, 1], [0, 2], [8, 0]],
        lane_bases=[[0, 4], [0, 8], [1, 0], [2, 0], [4, 0]],
        warp_bases=[[16, 0], [32, 0]],
        block_bases=[],
        shape=[64, 16],
    )
)
STORED_LAYOUT = gl.constexpr(gl.BlockedLayout([8, 1], [8, 4], [1, 4], [0, 1]))


@gluon.jit
def _widened(words: gl.tensor, scales: gl.tensor, operand: gl.constexpr) -> gl.tensor:
    """A step's weights, in the registers where the instruction wants them."""
    runs = gl.arange(0, DEPTH // 8, gl.SliceLayout(0, WORDS_LAYOUT))[None, :] // 4
    exponents = scales[:, None] >> 8 * runs & 255
    operands = [words, gl.minimum(exponents + (FP4_DEFICIT - SHORTFALL), 255) * TWICE]
    code: gl.constexpr = FP4_AS_NUMBERS
    w = gl.inline_asm_elementwise(code[0], code[1], operands, EIGHT_NUMBERS, True, 1)
    even = gl.join(gl.join(w[0], w[4]), gl.join(w[2], w[6]))
    odd = gl.join(gl.join(w[1], w[5]), gl.join(w[3], w[7]))
    weights = gl.join(even, odd).reshape(COLUMNS, 4, 16, 2).permute(0, 2, 1, 3)
    return gl.convert_layout(weights.reshape(COLUMNS, DEPTH), operand, assert_trivial=True)


@gluon.jit
def _totals(
    problem: Problem,
    ring: Ring,
    count: gl.tensor,
    firsts: gl.tuple,
    GROUP: gl.constexpr,
    TOKENS: gl.constexpr,
) -> gl.tuple:
    """Each half's products [columns, tokens], in the model's dtype."""
    STEPS: gl.constexpr = problem.depth // DEPTH
    product: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, TOKENS, 16])
    operand: gl.constexpr = gl.DotOperandLayout(0, product, 2)
    own = GROUP * COLUMNS + gl.arange(0, COLUMNS, gl.SliceLayout(1, WORDS_LAYOUT))
    last_row = problem.weight_tiles.shape[0] - 1
    scale_ptrs = [
        problem.weight_scales_ptr + gl.minimum(first + own, last_row) * STEPS for first in firsts
    ]
    scales = [gl.load(ptrs) for ptrs in scale_ptrs]
    zeros = gl.zeros([COLUMNS, TOKENS], gl.float32, product)
    totals = zeros, zeros
    for step in range(STEPS):
        following = [gl.load(ptrs + gl.minimum(step + 1, STEPS - 1)) for ptrs in scale_ptrs]
        stage = await_stage(ring, count + step)
        x = ring.x.index(stage).slice(0, TOKENS).permute((1, 0))
        started = ()  # type: tuple
        for side in gl.static_range(2):
            words = ring.weight.index(stage).slice(side * HALF + GROUP * COLUMNS, COLUMNS)
            weights = _widened(words.load(WORDS_LAYOUT), scales[side], operand)
            started += (warpgroup_mma(weights, x, totals[side], is_async=True),)
        # With a product in flight at the end of a step, the assembler waits after every one.
        totals = warpgroup_mma_wait(0, deps=started)
        release(ring, count + step, True)
        scales = following
    return [rounded(total * 2.0**SHORTFALL, gl.bfloat16) for total in totals]


@gluon.jit
def _store(problem: Problem, rows: gl.tensor, left: gl.tensor, values: gl.tensor) -> None:
    columns = left + gl.arange(0, COLUMNS, gl.SliceLayout(1, STORED_LAYOUT))[:, None]
    targets = problem.out_ptr + rows.to(gl.int64) * problem.width + columns
    live = (rows >= 0) & (columns < problem.width)
    gl.store(targets, gl.convert_layout(values, STORED_LAYOUT), live)


@gluon.jit
def _multiply_tokens(
    problem: Problem,
    ring: Ring,
    count: gl.tensor,
    corner: gl.tuple,
    GROUP: gl.constexpr,
    TOKENS: gl.constexpr,
) -> None:
    top, left, first_row, second_row = corner
    first, second = _totals(problem, ring, count, (first_row, second_row), GROUP, TOKENS)
    tokens = top + gl.arange(0, TOKENS, gl.SliceLayout(0, STORED_LAYOUT))
    rows = gl.load(problem.picks_ptr + tokens)[None, :]
    left = gl.multiple_of(left + GROUP * COLUMNS, COLUMNS)
    if problem.activation is not None:
        inner = activated(first, second, problem.activation)
        _store(problem, rows, left, rounded(inner, gl.bfloat16))
    else:
        _store(problem, rows, left, first)
        _store(problem, rows, left + HALF, second)


@gluon.jit
def multiply_fp4_tile(
    problem: Problem, ring: Ring, count: gl.tensor, index: gl.tensor, GROUP: gl.constexpr
) -> None:
    """An expert's last block is often short, and then takes a narrower instruction."""
    corner = place(problem, index)
    picks_ptr = problem.picks_ptr + corner[0]
    exceeds_half = gl.load(picks_ptr + ROWS // 2) >= 0
    exceeds_quarter = gl.load(picks_ptr + ROWS // 4) >= 0
    if exceeds_half:
        _multiply_tokens(problem, ring, count, corner, GROUP, ROWS)
    elif exceeds_quarter:
        _multiply_tokens(problem, ring, count, corner, GROUP, ROWS // 2)
    else:
        _multiply_tokens(problem, ring, count, corner, GROUP, ROWS // 4)
