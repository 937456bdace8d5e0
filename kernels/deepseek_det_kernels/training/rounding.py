"""Rounds master weights to FP8 or MXFP4 in one pass, with the bits of the trainer's torch code.

Reduction order: none matters, as the only reduction is a maximum. The codes come from integer and
float32 arithmetic, so a chip needs no FP8 of its own.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launch import ceil_div, launch
from ..primitives import await_alone
from ..weight_formats import FP4_LIMIT, FP8_LIMIT, FP8_MAX, MX_RUN

RUN = tl.constexpr(MX_RUN)
LARGEST_FP8 = tl.constexpr(FP8_MAX)
FP8_BOUND = tl.constexpr(FP8_LIMIT)
FP4_BOUND = tl.constexpr(FP4_LIMIT)
NAN = tl.constexpr(0x7FC00000)
INFINITY = tl.constexpr(0x7F800000)
RUNS_PER_PROGRAM = 128


@triton.jit
def _size_bits(x: tl.tensor) -> tl.tensor:
    """The bits of abs(x). They sort as the numbers do, and a NaN comes last."""
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def _as_float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _grown(scales: tl.tensor, largest: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    """Double the scales until the largest size, given by its bits, is below LIMIT times them."""
    wide = tl.maximum(scales, 2.0**-126).to(tl.float64)
    needed = _as_float(largest).to(tl.float64).to(tl.int64, bitcast=True)
    doublings = tl.maximum((needed - (wide * LIMIT).to(tl.int64, bitcast=True) >> 52) + 1, 0)
    grown = (wide.to(tl.int64, bitcast=True) + (doublings << 52)).to(tl.float64, bitcast=True)
    return _as_float(tl.where(largest < INFINITY, _size_bits(grown.to(tl.float32)), NAN))


@triton.jit
def _divided(x: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """x / scale, correctly rounded unless it is too small for FP8, with no division for each x."""
    mantissa = _as_float(scale.to(tl.int32, bitcast=True) & 0x7FFFFF | 127 << 23)
    x *= tl.div_rn(mantissa, scale)  # a power of two, so that the remainder cannot underflow
    inverse = tl.div_rn(1.0, mantissa)
    estimate = x * inverse
    return tl.fma(tl.fma(estimate, -mantissa, x), inverse, estimate)


@triton.jit
def _with_sign_of(x: tl.tensor, sizes: tl.tensor) -> tl.tensor:
    return _as_float(sizes.to(tl.int32, bitcast=True) | x.to(tl.int32, bitcast=True) & -(2**31))


@triton.jit
def _fp8_kernel(
    masters_ptr: tl.tensor,
    first_ptr: tl.tensor,
    values_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    rounded_ptr: tl.tensor,
    height: int,
    width: int,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_alone(PDL)
    block = tl.program_id(0)
    across = tl.cdiv(width, BLOCK)
    down = tl.cdiv(height, BLOCK)
    rows = block // across % down * BLOCK + tl.arange(0, BLOCK)[:, None]
    columns = block % across * BLOCK + tl.arange(0, BLOCK)[None, :]
    start = (block // (across * down)).to(tl.int64) * height * width
    # With eight weights to a thread in every tensor, the compiler computes each of them once.
    offsets = tl.max_contiguous(start + rows.to(tl.int64) * width + columns, (1, 8))
    inside = (rows < height) & (columns < width)
    x = tl.load(masters_ptr + offsets, mask=inside, other=0.0).to(tl.float32)
    scale = _grown(tl.load(first_ptr + block), tl.max(_size_bits(x)), FP8_BOUND)
    tl.store(scales_ptr + block, scale)
    sizes = tl.minimum(_divided(tl.abs(x), scale), LARGEST_FP8)
    # A sum with this power of two keeps three bits of mantissa, or fewer below 2 ** -6.
    rounder = _as_float((tl.maximum(_size_bits(sizes), 121 << 23) & INFINITY) + (20 << 23))
    sizes = sizes + rounder - rounder
    codes = (sizes * 2.0**-120).to(tl.int32, bitcast=True) >> 20
    codes = tl.where(scale == scale, codes | x.to(tl.int32, bitcast=True) >> 24 & 0x80, 0x7F)
    tl.store(values_ptr + offsets, codes.to(tl.uint8), mask=inside)
    if rounded_ptr is not None:
        tl.store(rounded_ptr + offsets, _with_sign_of(x, sizes) * scale, mask=inside)


@triton.jit
def _fp4_kernel(
    masters_ptr: tl.tensor,
    first_ptr: tl.tensor,
    values_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    rounded_ptr: tl.tensor,
    count: int,
    RUNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_alone(PDL)
    runs = tl.program_id(0).to(tl.int64) * RUNS + tl.arange(0, RUNS)[:, None]
    columns = tl.arange(0, RUN)[None, :]
    offsets = runs * RUN + columns
    inside = runs < count
    x = tl.load(masters_ptr + offsets, mask=inside, other=0.0).to(tl.float32)
    first = _as_float(tl.load(first_ptr + runs, mask=inside, other=0).to(tl.int32) << 23)
    scales = _grown(first, tl.max(_size_bits(x), 1, keep_dims=True), FP4_BOUND)
    exponents = scales.to(tl.int32, bitcast=True) >> 23
    tl.store(scales_ptr + runs, exponents.to(tl.uint8), mask=inside)
    sizes = tl.abs(x) * tl.div_rn(1.0, scales)  # exact, for a power of two
    # From 1 on, a code is the exponent and the first bit of the mantissa.
    large = tl.minimum((_size_bits(sizes) - 0x200001 >> 22) - 251, 7)
    small = (sizes > 0.25).to(tl.int32) + (sizes > 0.75).to(tl.int32)
    codes = tl.where(sizes < 1, small, large)
    signed = codes | x.to(tl.int32, bitcast=True) >> 28 & 8
    words = tl.sum(tl.reshape(signed << columns % 8 * 4, (RUNS, RUN // 8, 8)), 2)
    places = runs * (RUN // 8) + tl.arange(0, RUN // 8)[None, :]
    tl.store(values_ptr + tl.max_contiguous(places, (1, 1)), words, mask=inside)
    if rounded_ptr is not None:
        levels = _as_float(tl.where(codes > 1, codes + 252 << 22, codes * (126 << 23)))
        factors = _as_float(exponents << 23)
        tl.store(rounded_ptr + offsets, _with_sign_of(x, levels) * factors, mask=inside)


def round_to_fp8(
    masters: Tensor, first: Tensor, block: int, out: tuple[Tensor, Tensor, Tensor | None]
) -> None:
    """Round masters [matrices, rows, columns], whose blocks' scales start from `first`.

    `out` takes the values, the scales and, if wanted, the dequantized weights. All are contiguous.
    """
    values, scales, rounded = out
    tensors = masters, first, values.view(torch.uint8), scales, rounded
    warps = 16 if block > 64 else 1
    launch(_fp8_kernel, (first.numel(),), *tensors, *masters.shape[1:], block, num_warps=warps)


def round_to_mxfp4(
    masters: Tensor, first: Tensor, out: tuple[Tensor, Tensor, Tensor | None]
) -> None:
    """As `round_to_fp8`, with an exponent for each run of 32 weights."""
    runs = first.numel()
    grid = (ceil_div(runs, RUNS_PER_PROGRAM),)
    values, *others = out
    launch(
        _fp4_kernel,
        grid,
        masters,
        first,
        values.view(torch.int32),
        *others,
        runs,
        RUNS_PER_PROGRAM,
        num_warps=4,
    )
