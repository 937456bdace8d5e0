"""The GPU's approximate functions, and what Triton builds from them.

The special function unit picks a row of a table by the leading bits of its input, and evaluates
that row's parabola at the other bits, in fixed point (Oberman and Siu, 2005). The tables are the
contents of its ROM, as the envytools project read them from NVIDIA's chips.
"""

import functools
import json
import math
from collections.abc import Callable
from importlib import resources
from typing import Any

import numpy as np
import torch
from numba import njit
from torch import Tensor

from .scalars import bits_of, fma, from_bits, power_of_two

_TABLES = json.loads(resources.files(__package__).joinpath("special_tables.json").read_text())
RCP, RSQRT, EX2, LG2 = (np.array(_TABLES[name]) for name in ("rcp", "rsqrt", "ex2", "lg2"))
FRACTION = 2**23 - 1
LEAST_NORMAL = 2.0**-126
LOG2_E = math.log2(math.e)
INFINITY = np.float32(np.inf)
NAN = np.float32(np.nan)
# CUDA's polynomial for log(1 + x), from its highest power down to the square.
LOG_SERIES = np.array(
    [
        *(0xBE055027, 0x3E1039F6, 0xBDF8CDCC, 0x3E0F2955, 0xBE2AD8B9),
        *(0x3E4CED0B, 0xBE7FFF22, 0x3EAAAA78, 0xBF000000),
    ],
    np.uint32,
).view(np.float32)


def _truncated_squares() -> np.ndarray:
    """The leading 15 bits of each 17-bit number's square, without its lowest partial products."""
    numbers = np.arange(2**17)
    partial_products = [(numbers >> bit & 1) * (numbers >> 18 - bit) for bit in range(17)]
    return (np.sum(partial_products, 0) >> 1).astype(np.int16)


SQUARES = _truncated_squares()


def _elementwise(scalar: Callable[[float], Any]) -> Callable[[Tensor], Tensor]:
    compiled = njit(inline="always")(scalar)

    @njit(nogil=True)
    def fill(inputs: np.ndarray, out: np.ndarray) -> None:
        for index in range(len(inputs)):
            out[index] = compiled(inputs[index])

    @functools.wraps(scalar)
    def apply(x: Tensor) -> Tensor:
        out = torch.empty(x.shape, dtype=torch.float32)
        fill(x.float().contiguous().view(-1).numpy(), out.view(-1).numpy())
        return out

    return apply


@njit(inline="always")
def _parabola(row: np.ndarray, offset: int, shifts: tuple[int, int, int]) -> int:
    """A row's three terms at a 17-bit offset, each moved left by its shift, and summed."""
    linear = row[1] * offset << shifts[1]
    return (row[0] << shifts[0]) + linear + (row[2] * SQUARES[offset] << shifts[2])


@njit(inline="always")
def _scaled(fixed: int, exponent: int) -> Any:
    """fixed * 2 ** (exponent - 23), for 24 bits. A subnormal result is flushed to zero."""
    return np.float32(fixed) * np.float32(2.0**-23) * power_of_two(exponent)


@_elementwise
def rcp(x: float) -> Any:
    """The instruction rcp.approx.ftz."""
    bits = bits_of(x)
    fixed = _parabola(RCP[bits >> 16 & 127], (bits & 0xFFFF) << 1, (14, 0, 1)) + 0x8FCE >> 16
    size = _scaled(fixed, 126 - (bits >> 23 & 255))
    if bits & FRACTION == 0:
        size = power_of_two(127 - (bits >> 23 & 255))
    if abs(x) < LEAST_NORMAL:
        size = INFINITY
    return np.copysign(size, x) if x == x else NAN


@_elementwise
def rsqrt(x: float) -> Any:
    """The instruction rsqrt.approx.ftz. The table's second half is for odd exponents."""
    if abs(x) < LEAST_NORMAL:
        return np.copysign(INFINITY, x)
    if not 0 < x < INFINITY:
        return np.float32(0) if x > 0 else NAN
    exponent = (bits_of(x) >> 23) - 127
    place = (exponent & 1) << 23 | bits_of(x) & FRACTION
    fixed = _parabola(RSQRT[place >> 17], place & 0x1FFFF, (14, 0, 2)) + 0x7FFF >> 16
    return _scaled(fixed if place else 2**24, -(exponent >> 1) - 1)


@_elementwise
def exp2(x: float) -> Any:
    """The instruction ex2.approx.ftz. A negative input's fraction is complemented, not negated."""
    if not abs(x) < 128:
        return np.float32(0) if x < 0 else x * INFINITY
    place = np.int64(x * 2.0**23)
    place -= place < 0 and place & FRACTION != 0
    fixed = _parabola(EX2[place >> 17 & 63], place & 0x1FFFF, (13, 0, 0)) + 0x77E2 >> 15
    return _scaled(fixed, place >> 23)


@_elementwise
def log2(x: float) -> Any:
    """The instruction lg2.approx.ftz."""
    if abs(x) < LEAST_NORMAL:
        return -INFINITY
    if not 0 < x < INFINITY:
        return x if x > 0 else NAN
    if x == 1:
        return np.float32(0)
    bits = bits_of(x)
    fraction = _parabola(LG2[bits >> 17 & 63], bits & 0x1FFFF, (12, 0, 1)) + 0x3345 >> 2
    fixed = ((bits >> 23) - 127 << 36) + fraction
    exact = np.float64(fixed + (fixed < 0)) * 2.0**-36
    return np.float32(np.int64(np.float64(exact).view(np.int64) & -1 << 29).view(np.float64))


@_elementwise
def log(x: float) -> Any:
    """Triton's `log`, which is CUDA's `logf`: a polynomial on [2/3, 4/3), and the exponent."""
    if not 0 < x < INFINITY:
        return -INFINITY if x == 0 else x if x > 0 else NAN
    lift = 23 if x < LEAST_NORMAL else 0
    bits = bits_of(x * power_of_two(lift))
    exponent = bits - 0x3F2AAAAB >> 23
    near_zero = from_bits(bits - (exponent << 23)) - np.float32(1)
    series = LOG_SERIES[0]
    for coefficient in LOG_SERIES[1:]:
        series = fma(series, near_zero, coefficient)
    reduced = fma(series * near_zero, near_zero, near_zero)
    return fma(np.float32(exponent - lift), np.float32(math.log(2)), reduced)


@_elementwise
def sqrt(x: float) -> Any:
    """The correctly rounded root, which torch's is not."""
    return np.sqrt(x)


def fused(a: Tensor, b: Tensor | float, c: Tensor | float) -> Tensor:
    """a * b + c in float32, rounded once."""
    operands = torch.broadcast_tensors(
        *(torch.as_tensor(x, dtype=torch.float32) for x in (a, b, c))
    )
    out = torch.empty(operands[0].shape, dtype=torch.float32)
    _fill_fused(*(x.contiguous().view(-1).numpy() for x in (*operands, out)))
    return out


@njit(nogil=True)
def _fill_fused(a: np.ndarray, b: np.ndarray, c: np.ndarray, out: np.ndarray) -> None:
    for index in range(len(out)):
        out[index] = fma(a[index], b[index], c[index])


def flushed(x: Tensor) -> Tensor:
    """x with zeros for its subnormals."""
    return x * (x.abs() >= LEAST_NORMAL)


def exp(x: Tensor) -> Tensor:
    """Triton's `exp`. It reaches a subnormal result by squaring."""
    power = x.float() * LOG2_E
    is_tiny = power < -126
    result = exp2(torch.where(is_tiny, power * 0.5, power))
    return torch.where(is_tiny, result * result, result)


def accurate_exp(x: Tensor) -> Tensor:
    """CUDA's `expf`, which takes out a whole power of two before it rounds the product."""
    share = fused(x, 0.005724980030208826, 0.5).nan_to_num().clamp(0, 1)  # about LOG2_E / 252
    whole = (share.double() * 252).floor().float() - 126
    rest = fused(x, LOG2_E - float(np.float32(LOG2_E)), fused(x, LOG2_E, -whole))
    return exp2(rest) * (whole.int() + 127 << 23).view(torch.float32)


def divide(a: Tensor | float, b: Tensor) -> Tensor:
    """Triton's `/`: a product with `rcp`, once both are scaled so that `b` is in its range."""
    scale = torch.where(b.abs() > 2.0**126, 0.25, torch.where(b.abs() < LEAST_NORMAL, 2.0**24, 1.0))
    return a * scale * rcp(b * scale)
