"""Widens the words of `bit_layouts.py`: as assembly for bfloat16, and in Triton for other types.

A pair is an int32 with the bits of two bfloat16 numbers, the first in its low half.
"""

from collections.abc import Sequence

import triton
import triton.language as tl

# The codes' exponents land in a bfloat16's lowest bits, so the values lack this power of two.
FP4_DEFICIT = tl.constexpr(126)
FP8_DEFICIT = tl.constexpr(120)
# By a code's bits, for each pair: the terms that it joins, each a shift to the left and a mask.
TERMS = {
    4: (((0, 0x81C0),), ((3, 0x81C0),), ((6, 0x81C0),), ((1, 0x8000), (-3, 0x180), (-7, 0x40))),
    8: (((0, 0x87F0),), ((4, 0x80F0), (-4, 0x700))),
}


def _assembly(terms: Sequence[Sequence[tuple[int, int]]], by_pair: bool) -> tuple[str, str]:
    """The code and constraints that take a word and a pair of factors, and give its weights."""
    outputs = len(terms) * (1 if by_pair else 2)
    word = f"${outputs}"
    factors = f"${outputs + 1}"
    code = "{ .reg .b32 moved, pair, zero; mov.b32 zero, 0x80008000;"  # adding -0 keeps any sign
    for index, own in enumerate(terms):
        for count, (shift, mask) in enumerate(own):
            code += f"{'shl' if shift >= 0 else 'shr'}.b32 moved, {word}, {abs(shift)};"
            if count:
                code += f"lop3.b32 pair, moved, {mask * 0x10001:#x}, pair, 0xEA;"
            else:
                code += f"and.b32 pair, moved, {mask * 0x10001:#x};"
        target = f"${index}" if by_pair else f"{{${2 * index}, ${2 * index + 1}}}"
        code += f"fma.rn.bf16x2 pair, pair, {factors}, zero; mov.b32 {target}, pair;"
    return code + "}", ("=r," if by_pair else "=h,") * outputs + "r,r"


FP4_AS_PAIRS = tl.constexpr(_assembly(TERMS[4], by_pair=True))
FP4_AS_NUMBERS = tl.constexpr(_assembly(TERMS[4], by_pair=False))
FP8_AS_NUMBERS = tl.constexpr(_assembly(TERMS[8], by_pair=False))
FOUR_NUMBERS = tl.constexpr((tl.bfloat16,) * 4)
EIGHT_NUMBERS = tl.constexpr((tl.bfloat16,) * 8)
TWICE = tl.constexpr(0x800080)  # times a biased exponent, it gives a pair of that power of two


@triton.constexpr_function
def _term(code_bits: int, pair: int, index: int, field: int) -> int:
    """A term's shift or its mask. The terms that a pair lacks have a mask of 0."""
    terms = TERMS[code_bits][pair]
    return terms[index][field] if index < len(terms) else 0


@triton.jit
def widened_slowly(
    words: tl.tensor, scales: tl.tensor, CODE_BITS: tl.constexpr, dtype: tl.constexpr
) -> tl.tuple:
    """The weights of each word, in order. `scales` are biased exponents."""
    DEFICIT: tl.constexpr = FP4_DEFICIT if CODE_BITS == 4 else FP8_DEFICIT
    factors = tl.maximum(scales << 23, 1 << 22).to(tl.float32, bitcast=True)
    weights = ()  # type: tuple
    for pair in tl.static_range(16 // CODE_BITS):
        for half in tl.static_range(2):
            own = words >> 16 * half & 0xFFFF
            bits = tl.zeros_like(words)
            for term in tl.static_range(3):
                moved = own << 8 + _term(CODE_BITS, pair, term, 0) >> 8
                bits |= moved & _term(CODE_BITS, pair, term, 1)
            values = (bits << 16).to(tl.float32, bitcast=True) * 2.0**DEFICIT
            weights += ((values * factors).to(dtype),)
    return weights
