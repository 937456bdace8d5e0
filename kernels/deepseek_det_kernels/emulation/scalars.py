"""Operations on one number, for the loops that Numba compiles."""

from typing import Any

import numpy as np
from numba import float32, njit
from numba.extending import intrinsic


@njit(inline="always")
def bits_of(x: float) -> Any:
    return np.float32(x).view(np.int32)


@njit(inline="always")
def from_bits(bits: int) -> Any:
    return np.int32(bits).view(np.float32)


@njit(inline="always")
def power_of_two(exponent: int) -> Any:
    """2 ** exponent in float32, or 0 where that is no normal number. The most is 127."""
    return from_bits(max(np.int32(exponent + 127), np.int32(0)) << 23)


@intrinsic
def fma(context: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c in float32, rounded once on any CPU."""
    return float32(float32, float32, float32), lambda _, builder, __, args: builder.fma(*args)
