"""A segment's online softmax, with the bits that FlashAttention 3 gives MLA.

Reduction order:
1. A score is one float32 accumulator: the rotary part, then the latent.
2. A segment's blocks of 64 keys are walked from the last to the first.
3. Four lanes sum a row's float32 weights: lane t adds keys 8j + 2t and 8j + 2t + 1 in turn. The
   total is (lane 0 + lane 2) + (lane 1 + lane 3).
4. The weights are rounded and multiply the values. The result is rounded once for each segment.

A decode's products are transposed, so that 16 heads fill an instruction. So scores are
[keys, heads] here, and values [columns, heads].
"""

import math

import numpy as np
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from ..attention.paged import LOG2_E
from ..attention.plan import BLOCK_KEYS, FA3_LATENT_SEGMENT, TILE_HEADS

KEYS = gl.constexpr(BLOCK_KEYS)
ROWS = gl.constexpr(TILE_HEADS)
CHUNK = gl.constexpr(64)  # columns. The rotary chunk comes first, then the latent's.
CHUNKS = gl.constexpr(9)
DIM = gl.constexpr(512)
SEGMENT = gl.constexpr(FA3_LATENT_SEGMENT)
PRODUCT = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [4, 1], [16, 8]))
TALL_SIDE = gl.constexpr(gl.DotOperandLayout(0, PRODUCT.value, 2))
HEAD_SIDE = gl.constexpr(gl.DotOperandLayout(1, PRODUCT.value, 2))
LN_2 = gl.constexpr(math.log(2))


def base_two(scale: float) -> float:
    return float(np.float32(scale)) * LOG2_E.value


@gluon.jit
def _instruction(NAME: gl.constexpr, x: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise(NAME + " $0, $1;", "=f,f", [x], gl.float32, True, 1)


@gluon.jit
def flushed_product(x: gl.tensor, y: gl.tensor) -> gl.tensor:
    """Denormals count as zero."""
    code: gl.constexpr = "mul.rn.ftz.f32 $0, $1, $2;"
    return gl.inline_asm_elementwise(code, "=f,f,f", [x, y], gl.float32, True, 1)


@gluon.jit
def _times(values: gl.tensor, factors: gl.tensor) -> gl.tensor:
    """Multiply by a factor for each head."""
    factors = gl.convert_layout(factors, gl.SliceLayout(0, values.type.layout))
    return flushed_product(values, factors[None, :])


@gluon.jit
def _lane_terms(weights: gl.tensor) -> gl.tuple:
    """Weights [keys, heads] as 16 terms [lanes, heads]. Each thread already holds its own."""
    by_bits = weights.reshape(2, 2, 2, 4, 2, weights.shape[1])
    terms = (by_bits.permute(3, 5, 4, 2, 1, 0),)  # type: tuple
    for _ in gl.static_range(4):  # each split takes the highest bit left of a term's number
        halves = ()  # type: tuple
        for index in gl.static_range(len(terms)):
            lower, upper = gl.split(terms[index])
            halves += (lower, upper)
        terms = halves
    return terms


@gluon.jit
def empty_state(heads: gl.constexpr, weight_side: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """Each head's peak, and its lanes' sums."""
    peak = gl.full([heads], float("-inf"), gl.float32, gl.SliceLayout(0, weight_side))
    return peak, _lane_terms(gl.zeros([KEYS, heads], gl.float32, weight_side))[0]


@gluon.jit
def weigh(
    scores: gl.tensor, peak: gl.tensor, sums: gl.tensor, scale: gl.tensor
) -> tuple[gl.tensor, gl.tensor, gl.tensor, gl.tensor]:
    """A block's weights, the decay of all that came before, and the new state."""
    new_peak = gl.maximum(peak, gl.max(scores, 0))
    decay = _instruction("ex2.approx.ftz.f32", (peak - new_peak) * scale)
    exponents = gl.fma(scores, scale, -(new_peak * scale)[None, :])
    weights = _instruction("ex2.approx.ftz.f32", exponents)
    terms = _lane_terms(weights)
    own_decay = gl.convert_layout(decay, gl.SliceLayout(0, sums.type.layout))
    sums = gl.fma(own_decay[None, :], sums, terms[0])
    for index in gl.static_range(1, 16):
        sums += terms[index]
    return weights, decay, new_peak, sums


@gluon.jit
def add_block(values: gl.tensor, decay: gl.tensor, v: gl.tensor, weights: gl.tensor) -> gl.tensor:
    return mma_v2(v, weights, _times(values, decay))


@gluon.jit
def finish(
    peak: gl.tensor, sums: gl.tensor, scale: gl.tensor, product: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """For each head, what `normalize` needs, and the log-sum-exp."""
    total = gl.sum(gl.sum(sums.reshape(2, 2, sums.shape[1]), 0), 0)
    total = gl.convert_layout(total, gl.SliceLayout(0, product))
    log_total = _instruction("lg2.approx.ftz.f32", total) * LN_2
    lse = gl.fma(gl.convert_layout(peak, gl.SliceLayout(0, product)), scale * LN_2, log_total)
    return _instruction("rcp.approx.ftz.f32", total), lse


@gluon.jit
def normalize(values: gl.tensor, inverse_total: gl.tensor, kind: gl.constexpr) -> gl.tensor:
    return _times(values, inverse_total).to(kind)
