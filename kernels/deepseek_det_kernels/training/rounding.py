"""Rounds master weights to FP8 or MXFP4 in one pass, with the bits of the trainer's torch code.

Reduction order: none matters, as the only reduction is a maximum. Hopper converts float32 to FP8 in
one rounding. All other codes come from integer and float32 arithmetic, which every chip has.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launch import ceil_div, chip_of, launch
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
def _inverse_power(exponents: tl.tensor) -> tl.tensor:
    """The reciprocal of the power of two with this biased exponent, or NaN for 255."""
    return _as_float(tl.where(exponents < 255, 255 - exponents << 23, NAN)) * 0.5


@triton.jit
def _reciprocal(x: tl.tensor) -> tl.tensor:
    """1 / x, correctly rounded by two Newton steps. `div_rn` would double a thread's registers."""
    estimate = (1.0 / x).to(tl.float64)
    for _ in tl.static_range(2):
        estimate += estimate * (1.0 - estimate * x.to(tl.float64))
    return estimate.to(tl.float32)


@triton.jit
def _divided(x: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """x / scale, correctly rounded unless it is too small for FP8, with no division for each x."""
    bits = scale.to(tl.int32, bitcast=True)
    mantissa = _as_float(bits & 0x7FFFFF | 127 << 23)
    x *= _inverse_power(bits >> 23)  # so that the remainder cannot underflow
    inverse = _reciprocal(mantissa)
    estimate = x * inverse
    return tl.fma(tl.fma(estimate, -mantissa, x), inverse, estimate)


@triton.jit
def _with_sign_of(x: tl.tensor, sizes: tl.tensor) -> tl.tensor:
    return _as_float(sizes.to(tl.int32, bitcast=True) | x.to(tl.int32, bitcast=True) & -(2**31))


@triton.jit
def _fp8_codes(x: tl.tensor, sizes: tl.tensor, CONVERTS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Round the sizes to FP8, with the signs of x. Return the codes and their values."""
    # The values never come from Hopper's codes: CUDA 12.8's ptxas then widens the wrong register.
    rounded = tl.minimum(sizes, LARGEST_FP8)
    # A sum with this power of two keeps three bits of mantissa, or fewer below 2 ** -6.
    rounder = _as_float((tl.maximum(_size_bits(rounded), 121 << 23) & INFINITY) + (20 << 23))
    rounded = rounded + rounder - rounder
    if CONVERTS:
        codes = _with_sign_of(x, sizes).to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        codes = (rounded * 2.0**-120).to(tl.int32, bitcast=True) >> 20
        codes |= x.to(tl.int32, bitcast=True) >> 24 & 0x80
        codes = tl.where(sizes == sizes, codes, 0x7F).to(tl.uint8)
    return codes, _with_sign_of(x, rounded)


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
    CONVERTS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_alone(PDL)
    block = tl.program_id(0)
    across = tl.cdiv(width, BLOCK)
    down = tl.cdiv(height, BLOCK)
    top = block // across % down * BLOCK
    left = block % across * BLOCK
    rows = tl.arange(0, BLOCK)[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    start = ((block // (across * down)).to(tl.int64) * height + top) * width + left
    # With eight weights to a thread in every tensor, the compiler computes each of them once.
    offsets = start + tl.max_contiguous(rows * width + columns, (1, 8))
    inside = (rows < height - top) & (columns < width - left)
    first = tl.load(first_ptr + block)
    x = tl.load(masters_ptr + offsets, mask=inside, other=0.0).to(tl.float32)
    scale = _grown(first, tl.max(_size_bits(x)), FP8_BOUND)
    tl.store(scales_ptr + block, scale)
    codes, values = _fp8_codes(x, _divided(tl.abs(x), scale), CONVERTS)
    tl.store(values_ptr + offsets, codes, mask=inside)
    if rounded_ptr is not None:
        tl.store(rounded_ptr + offsets, values * scale, mask=inside)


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
    # A row is one thread's word of eight codes. Four rows are a run, and each has its exponent.
    start = tl.program_id(0).to(tl.int64) * RUNS
    words = tl.max_contiguous(tl.arange(0, 4 * RUNS), 1)
    columns = tl.arange(0, 8)[None, :]
    offsets = start * RUN + (words[:, None] * 8 + columns)
    inside = words // 4 < tl.minimum(count - start, RUNS).to(tl.int32)
    x = tl.load(masters_ptr + offsets, mask=inside[:, None], other=0.0).to(tl.float32)
    first = tl.load(first_ptr + start + words // 4, mask=inside, other=0).to(tl.int32)
    bits = _size_bits(x)
    largest = tl.max(tl.reshape(tl.max(bits, 1), (RUNS, 4)), 1, keep_dims=True)
    largest = tl.reshape(tl.broadcast_to(largest, (RUNS, 4)), (4 * RUNS,))
    needed = (largest - _size_bits(tl.full((), FP4_BOUND, tl.float32)) >> 23) + 128
    exponents = tl.where(largest < INFINITY, tl.maximum(tl.maximum(first, 1), needed), 255)
    tl.store(scales_ptr + start + words // 4, exponents, mask=inside & (words % 4 == 0))
    if masters_ptr.dtype.element_ty == tl.float32:  # the shrinking must make no tie of a near one
        bits = (bits | (bits & 3) + 3) & ~3
    # Shrunk so that FP4's subnormals are float32's, a size has its code in its first bits.
    sizes = _as_float(bits) * _inverse_power(exponents)[:, None] * 2.0**-126
    codes = tl.minimum(sizes.to(tl.uint32, bitcast=True) + 0x1FFFFF >> 22, 7).to(tl.int32)
    signed = codes | x.to(tl.int32, bitcast=True) >> 28 & 8
    tl.store(values_ptr + 4 * start + words, tl.sum(signed << 4 * columns, 1), mask=inside)
    if rounded_ptr is not None:
        levels = _as_float(tl.where(codes > 1, codes + 252 << 22, codes * (126 << 23)))
        rounded = _with_sign_of(x, levels) * _as_float(exponents << 23)[:, None]
        tl.store(rounded_ptr + offsets, rounded, mask=inside[:, None])


def round_to_fp8(
    masters: Tensor, first: Tensor, block: int, out: tuple[Tensor, Tensor, Tensor | None]
) -> None:
    """Round masters [matrices, rows, columns], whose blocks' scales start from `first`.

    `out` takes the values, the scales and, if wanted, the dequantized weights. All are contiguous,
    and only the masters need the dimension of the matrices.
    """
    values, scales, rounded = out
    tensors = masters, first, values.view(torch.uint8), scales, rounded
    warps = 8 if block > 64 else 1
    constants = block, chip_of(masters.device).is_hopper
    launch(_fp8_kernel, (first.numel(),), *tensors, *masters.shape[1:], *constants, num_warps=warps)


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
