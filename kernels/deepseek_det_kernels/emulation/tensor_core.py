"""A matrix product, as Hopper's tensor cores round it.

Reduction order: K is walked in blocks. For each block, with the total so far as one more term:
1. Each product is exact. Its exponent is the sum of its factors', and is not normalized.
2. Every term is cut toward zero, a fixed number of bits below the largest exponent.
3. The terms are added exactly, and the sum is cut toward zero to the bits that are kept.

The rule is that of Xie et al. (arXiv 2511.10909) and of Khattak and Mikaitis (arXiv 2512.07004).
Float32 operands meet no tensor core: each product joins the total by one fused multiply-add.
"""

import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import njit
from torch import Tensor

from .scalars import bits_of, fma, power_of_two

# A thread takes a tile of outputs at a time. These move no bit.
TILE_ROWS = 128
TILE_COLUMNS = 256
UNROLLED = 8  # products of a block that are taken in one pass along the row
LEAST_SHARED_WORK = 2**21  # multiply-adds from which more threads are quicker
NO_EXPONENT = -1000  # of a zero, which so never has the largest
LEAST_LARGEST = -133  # a lower largest exponent counts as this

Factors = tuple[np.ndarray, np.ndarray]  # significands and exponents


class Rule(NamedTuple):
    block: int  # products
    aligned_bits: int  # that a term keeps below the largest exponent
    kept_bits: int  # of the sum's fraction
    least_exponent: int  # of the operands' format, which their subnormals have too


RULES = {
    torch.bfloat16: Rule(block=16, aligned_bits=25, kept_bits=23, least_exponent=-126),
    torch.float16: Rule(block=16, aligned_bits=25, kept_bits=23, least_exponent=-14),
    torch.float8_e4m3fn: Rule(block=32, aligned_bits=13, kept_bits=13, least_exponent=-6),
}


@njit(inline="always")
def _split(x: float, least_exponent: int) -> tuple[Any, Any]:
    """The significand and the exponent of a finite number."""
    exponent = max(np.int32((bits_of(x) >> 23 & 255) - 127), np.int32(least_exponent))
    significand = x * power_of_two(1 - exponent) * np.float32(0.5)
    return significand, exponent if x != 0 else np.int32(NO_EXPONENT)


@njit(inline="always")
def _cut_sum(units: float, unit_exponent: int, kept_bits: int) -> Any:
    exact = units * np.int64(unit_exponent + 1023 << 52).view(np.float64)
    cut = np.int64(np.float64(exact).view(np.int64) & -1 << 52 - kept_bits).view(np.float64)
    return np.float32(cut if abs(cut) >= 2.0**-126 else np.trunc(cut * 2.0**149) * 2.0**-149)


@njit(inline="always")
def _add_block(
    row: Factors, columns: Factors, totals: np.ndarray, scratch: np.ndarray, rule: Rule
) -> None:
    """Add one block's products to a row of totals. The loops along that row become vector code."""
    significands, exponents = row
    other_significands, other_exponents = columns
    largest = scratch[0]
    units = scratch[1]
    for j in range(len(totals)):
        largest[j] = max(_split(totals[j], -126)[1], np.int32(LEAST_LARGEST))
        units[j] = 0
    for first in range(0, rule.block, UNROLLED):
        for j in range(len(totals)):
            most = largest[j]
            for k in range(first, first + UNROLLED):
                most = max(most, np.int32(exponents[k] + other_exponents[k, j]))
            largest[j] = most
    for first in range(0, rule.block, UNROLLED):
        for j in range(len(totals)):
            count = units[j]
            for k in range(first, first + UNROLLED):
                shift = exponents[k] + other_exponents[k, j] + (rule.aligned_bits - largest[j])
                product = significands[k] * other_significands[k, j]
                count = np.int32(count + np.int32(product * power_of_two(shift)))
            units[j] = count
    for j in range(len(totals)):
        significand, exponent = _split(totals[j], -126)
        unit = largest[j] - rule.aligned_bits
        own = np.int32(significand * power_of_two(exponent - unit))
        summed = _cut_sum(np.float64(units[j]) + own, unit, rule.kept_bits)
        totals[j] = summed if abs(totals[j]) < np.float32(np.inf) else totals[j]


@njit(nogil=True)
def _add_blocks(a: np.ndarray, b: np.ndarray, total: np.ndarray, rule: Rule) -> None:
    """total += a @ b. A last block that is short is filled with zeros."""
    row = np.zeros(rule.block, np.float32), np.zeros(rule.block, np.int32)
    shape = rule.block, TILE_COLUMNS
    columns = np.zeros(shape, np.float32), np.zeros(shape, np.int32)
    scratch = np.empty((2, TILE_COLUMNS), np.int32)
    for start in range(0, len(b), rule.block):
        count = min(rule.block, len(b) - start)
        for k in range(count):
            for j in range(b.shape[1]):
                columns[0][k, j], columns[1][k, j] = _split(b[start + k, j], rule.least_exponent)
        for i in range(len(a)):
            for k in range(rule.block):
                factor = a[i, start + k] if k < count else np.float32(0)
                row[0][k], row[1][k] = _split(factor, rule.least_exponent)
            _add_block(row, columns, total[i], scratch, rule)


@njit(nogil=True)
def _add_fused(a: np.ndarray, b: np.ndarray, total: np.ndarray) -> None:
    for i in range(len(a)):
        for k in range(len(b)):
            for j in range(b.shape[1]):
                total[i, j] = fma(a[i, k], b[k, j], total[i, j])


@njit(nogil=True)
def _add_tiles(
    a: np.ndarray, b: np.ndarray, total: np.ndarray, rule: Rule, thread: int, threads: int
) -> None:
    batch, height, width = total.shape
    bands = -(-height // TILE_ROWS)
    across = -(-width // TILE_COLUMNS)
    for tile in range(thread, batch * bands * across, threads):
        matrix = tile // (bands * across)
        top = tile // across % bands * TILE_ROWS
        left = tile % across * TILE_COLUMNS
        rows = a[matrix, top : top + TILE_ROWS]
        columns = np.ascontiguousarray(b[matrix, :, left : left + TILE_COLUMNS])
        target = total[matrix, top : top + TILE_ROWS, left : left + TILE_COLUMNS]
        own = np.ascontiguousarray(target)
        if rule.block:
            _add_blocks(rows, columns, own, rule)
        else:
            _add_fused(rows, columns, own)
        for i in range(len(own)):
            for j in range(own.shape[1]):
                target[i, j] = own[i, j]


@functools.cache
def _pool(threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, "emulation")


def _matrices(x: Tensor) -> Tensor:
    dense = x.to(torch.float32, memory_format=torch.contiguous_format).contiguous()
    return dense.view(x.shape[:-2].numel(), *x.shape[-2:])


def dot(a: Tensor, b: Tensor, total: Tensor | None = None) -> Tensor:
    """total + a @ b in float32, for two matrices or two batches of them."""
    shape = (*a.shape[:-1], b.shape[-1])
    out = torch.zeros(shape) if total is None else total.expand(shape).clone()
    rows, columns, out = map(_matrices, (a, b, out))
    rule = Rule(0, 0, 0, 0) if a.dtype == torch.float32 else RULES[a.dtype]
    add = functools.partial(_add_tiles, rows.numpy(), columns.numpy(), out.numpy(), rule)
    threads = torch.get_num_threads()
    if threads == 1 or out.numel() * a.shape[-1] < LEAST_SHARED_WORK:
        add(0, 1)
    else:
        list(_pool(threads).map(add, range(threads), [threads] * threads))
    if not (rows.sum() + columns.sum()).isfinite():  # quick, and wrong only on the safe side
        # Only signs decide what becomes of an infinity or a NaN.
        signs = [torch.where(x.isfinite(), x.sign(), x) for x in (rows, columns)]
        spoiled = torch.bmm(*signs)
        out = torch.where(spoiled.isfinite(), out, spoiled)
    return out.view(shape)
