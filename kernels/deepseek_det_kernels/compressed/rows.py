"""Device functions over tiles [rows, columns] of float32 keys or queries.

Whatever they sum, they sum by adding neighbours, so no bit follows the tile.
"""

import triton
import triton.language as tl

from .. import compressed_format
from ..compressed_format import E2M1, E4M3

TABLE_ROW = tl.constexpr(compressed_format.TABLE_ROW)
POSITION = tl.constexpr(compressed_format.POSITION)
RUN_START = tl.constexpr(compressed_format.RUN_START)
RUN_STOP = tl.constexpr(compressed_format.RUN_STOP)
OWN_PAGE = tl.constexpr(compressed_format.OWN_PAGE)
EARLIER_PAGE = tl.constexpr(compressed_format.EARLIER_PAGE)
PLACE_FIELDS = tl.constexpr(compressed_format.PLACE_FIELDS)
FP8 = tl.constexpr(tuple(E4M3))
FP4 = tl.constexpr(tuple(E2M1))
FP4_RUN = tl.constexpr(E2M1.run)


@triton.jit
def row_sums(x: tl.tensor) -> tl.tensor:
    """`tree_sum` of each row."""
    for _ in tl.static_range(16):
        if x.shape[1] > 2:
            x = tl.sum(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)), 2)
    return tl.sum(x, 1)


@triton.jit
def rounded(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return x.to(dtype).to(tl.float32)


@triton.jit
def unit_rows(x: tl.tensor, eps: float, DIM: tl.constexpr) -> tl.tensor:
    """RMSNorm without a weight, of rows that are padded with zeros."""
    return x * tl.rsqrt(row_sums(x * x) * (1.0 / DIM) + eps)[:, None]


@triton.jit
def rotated(
    x: tl.tensor,
    angles_ptr: tl.tensor,
    position: tl.tensor,
    DIM: tl.constexpr,
    ROPE: tl.constexpr,
    SIGN: tl.constexpr = 1,
    left: int = 0,
) -> tl.tensor:
    """RoPE on the ROPE columns before DIM, in a tile that starts at column `left`.

    A position has the angles of two kinds of layer.
    """
    first, second = tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))
    pairs = tl.arange(0, x.shape[1] // 2)[None, :] + (left // 2 - (DIM - ROPE) // 2)
    turns = (pairs >= 0) & (pairs < ROPE // 2)
    angles_ptr += position.to(tl.int64) * (2 * ROPE)
    cos = tl.load(angles_ptr + pairs, turns, 0.0)
    sin = tl.load(angles_ptr + ROPE + pairs, turns, 0.0) * SIGN
    new_first = tl.where(turns, first * cos - second * sin, first)
    new_second = tl.where(turns, second * cos + first * sin, second)
    return tl.reshape(tl.join(new_first, new_second), x.shape)


@triton.jit
def hadamard(x: tl.tensor) -> tl.tensor:
    ROWS: tl.constexpr = x.shape[0]
    WIDTH: tl.constexpr = x.shape[1]
    for level in tl.static_range(16):
        if 2**level < WIDTH:
            first, second = tl.split(tl.reshape(x, (ROWS, WIDTH // 2, 2)))
            halves = tl.permute(tl.join(first + second, first - second), (0, 2, 1))
            x = tl.reshape(halves, (ROWS, WIDTH))
    return x * WIDTH**-0.5


@triton.jit
def powers(exponents: tl.tensor) -> tl.tensor:
    """The powers of two that have these biased exponents."""
    return (exponents.to(tl.int32) << 23).to(tl.float32, bitcast=True)


@triton.jit
def _nearest_codes(sizes: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """The int32 codes of magnitudes. Ties go to the even code."""
    MANTISSA: tl.constexpr = KIND[0]  # the fields of a `Minifloat`
    LEAST: tl.constexpr = 127 + KIND[1]
    sizes = tl.minimum(sizes, KIND[2])
    # Adding this power of two pushes the unwanted bits out of a float32.
    exponents = tl.minimum(tl.maximum(sizes.to(tl.int32, bitcast=True) >> 23, LEAST), 200)
    pusher = powers(exponents + 23 - MANTISSA)
    steps = (sizes + pusher).to(tl.int32, bitcast=True) - pusher.to(tl.int32, bitcast=True)
    return steps + (exponents - LEAST << MANTISSA) & (7 if MANTISSA == 1 else 127)


@triton.jit
def encoded(runs: tl.tensor, KIND: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The int32 codes of rows that are each a run, and the byte of each row's scale."""
    LARGEST: tl.constexpr = KIND[2]
    peaks = tl.maximum(tl.max(tl.abs(runs), 1), KIND[4])
    if KIND[5]:
        scales = _nearest_codes(tl.div_rn(peaks, LARGEST), FP8)
        sizes = tl.div_rn(tl.abs(runs), from_fp8(scales, False)[:, None])
    else:
        scales = (peaks * (1 / LARGEST)).to(tl.int32, bitcast=True) + 0x7FFFFF >> 23
        scales = tl.minimum(tl.maximum(scales, 1), 253)
        sizes = tl.abs(runs) * powers(254 - scales)[:, None]
    signs = (runs < 0).to(tl.int32) << (3 if KIND[0] == 1 else 7)
    return _nearest_codes(sizes, KIND) | signs, scales


@triton.jit
def from_fp4(codes: tl.tensor) -> tl.tensor:
    """Decode each int32's lowest four bits, through a tiny float32 that has them as its own."""
    return (codes << 28 >> 6 & -0x7E400000).to(tl.float32, bitcast=True) * 2.0**126


@triton.jit
def from_fp8(codes: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    if NATIVE:
        return codes.to(tl.float8e4nv, bitcast=True).to(tl.float16).to(tl.float32)
    else:
        tiny = (codes.to(tl.int32) << 24 >> 4 & -0x78100000).to(tl.float32, bitcast=True)
        return tiny * 2.0**120


@triton.jit
def window_page(
    place: tl.tensor, positions: tl.tensor, last: tl.tensor, PAGE: tl.constexpr
) -> tl.tensor:
    """The window pages of positions in the page of position `last`, or in the one before."""
    is_own = positions >= last // PAGE * PAGE
    return tl.where(is_own, tl.load(place + OWN_PAGE), tl.load(place + EARLIER_PAGE))
