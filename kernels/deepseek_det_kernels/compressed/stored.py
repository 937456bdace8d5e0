"""Device functions that write and read `KeyRows`.

A kernel takes the rows as the two tuples of `key_arguments`: their tensors, and their layout.
"""

from typing import Any

import triton
import triton.language as tl

from ..compressed_format import KeyRows
from ..primitives import opaque
from .rows import encoded, from_fp4, from_fp8, powers


def key_arguments(keys: KeyRows | None) -> tuple[Any, ...]:
    """The three tensors, and then (coded columns, all columns, scales in a row, rounding)."""
    if keys is None:
        return None, None, None, None
    runs = 0 if keys.scales is None else keys.scales.shape[1]
    rounding = keys.rounding and tuple(keys.rounding)
    return keys.codes, keys.rotary, keys.scales, (keys.coded_dim, keys.dim, runs, rounding)


@triton.jit
def write_key(key: tl.tensor, row: tl.tensor, stored: tl.tuple, LAYOUT: tl.constexpr) -> None:
    """Write one float32 key [1, columns], which is padded with zeros to whole runs."""
    codes_ptr, rotary_ptr, scales_ptr = stored
    CODED: tl.constexpr = LAYOUT[0]
    DIM: tl.constexpr = LAYOUT[1]
    RUNS: tl.constexpr = LAYOUT[2]
    KIND: tl.constexpr = LAYOUT[3]
    WIDTH: tl.constexpr = key.shape[1]
    row = row.to(tl.int64)
    dims = tl.arange(0, WIDTH)[None, :]
    if DIM > CODED:
        is_rotary = (dims >= CODED) & (dims < DIM)
        tl.store(rotary_ptr + row * (DIM - CODED) + (dims - CODED), key, is_rotary)
    if KIND is None:
        tl.store(codes_ptr + row * CODED + dims, key, dims < CODED)
    else:
        COUNT: tl.constexpr = WIDTH // KIND[3]
        runs = tl.reshape(tl.where(dims < CODED, key, 0.0), (COUNT, KIND[3]))
        codes, scales = encoded(runs, KIND)
        tl.store(scales_ptr + row * RUNS + tl.arange(0, COUNT), scales, tl.arange(0, COUNT) < RUNS)
        if KIND[0] == 1:
            low, high = tl.split(tl.reshape(codes, (WIDTH // 2, 2)))
            pairs = tl.arange(0, WIDTH // 2)
            tl.store(codes_ptr + row * (CODED // 2) + pairs, low | high << 4, pairs < CODED // 2)
        else:
            tl.store(codes_ptr + row * CODED + dims, tl.reshape(codes, (1, WIDTH)), dims < CODED)


@triton.jit
def load_tile(starts: tl.tensor, left: int, DIM: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    dims = left + tl.arange(0, BLOCK)[None, :]
    return tl.load(starts[:, None] + dims, dims < DIM, 0)


@triton.jit
def coded_keys(
    stored: tl.tuple,
    rows: tl.tensor,
    left: int,
    dtype: tl.constexpr,
    LAYOUT: tl.constexpr,
    BLOCK: tl.constexpr,
    NATIVE: tl.constexpr,
) -> tl.tensor:
    """BLOCK coded columns of the rows, from `left` on. Their values are exact in 16 bits."""
    codes_ptr, _, scales_ptr = stored
    CODED: tl.constexpr = LAYOUT[0]
    RUNS: tl.constexpr = LAYOUT[2]
    KIND: tl.constexpr = LAYOUT[3]
    if KIND is None:
        return load_tile(codes_ptr + rows * CODED, left, CODED, BLOCK)
    else:
        RUN: tl.constexpr = KIND[3]
        if KIND[0] == 1:
            pairs = load_tile(codes_ptr + rows * (CODED // 2), left // 2, CODED // 2, BLOCK // 2)
            pairs = pairs.to(tl.int32)
            values = tl.join(from_fp4(pairs), from_fp4(pairs >> 4))
        else:
            values = from_fp8(load_tile(codes_ptr + rows * CODED, left, CODED, BLOCK), NATIVE)
        scales = load_tile(scales_ptr + rows * RUNS, left // RUN, RUNS, BLOCK // RUN)
        factors = from_fp8(scales, NATIVE) if KIND[5] else powers(scales)
        values = tl.reshape(values, (rows.shape[0], BLOCK // RUN, RUN)) * factors[:, :, None]
        # Knowing of the bytes, the compiler would regroup a short tile's sums.
        return opaque(tl.reshape(values, (rows.shape[0], BLOCK)).to(dtype))
