"""The backward pass of attention in which each token lists its keys, for 16-bit operands.

All heads share a key, whose first columns are its value. Reduction order: one program goes through
a token's keys from first to last, and writes that token's part of each key's gradient. Another adds
up one key's parts in the order of the tokens. Nothing is added atomically, so gradients repeat.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launch import ceil_div, chip_of, launch, power_of_two
from ..primitives import await_inputs

MOST_HEADS = 128
KEY_STEP = 64
PART_STEP = 16


@triton.jit
def _rows(
    first_ptr: tl.tensor, rows: tl.tensor, is_used: tl.tensor, columns: tl.tensor, DIM: tl.constexpr
) -> tl.tensor:
    pointers = first_ptr + rows[:, None].to(tl.int64) * DIM + columns[None, :]
    return tl.load(pointers, mask=is_used[:, None] & (columns < DIM)[None, :], other=0.0)


@triton.jit(do_not_specialize=["width", "unused"])
def _score_kernel(
    q_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    k_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    products_ptr: tl.tensor,
    notes_ptr: tl.tensor,
    sinks_ptr: tl.tensor,
    width: int,
    unused: int,
    scale: float,
    SHAPE: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Write a token's scores and its weights' gradients.

    Also note each head's log of its softmax's sum, and its mean of the weights' gradients.
    """
    HEADS: tl.constexpr = SHAPE[0]
    DIM: tl.constexpr = SHAPE[1]
    V_DIM: tl.constexpr = SHAPE[2]
    ROWS: tl.constexpr = TILE[0]
    STEP: tl.constexpr = TILE[1]
    COLUMNS: tl.constexpr = TILE[2]
    await_inputs(PDL)
    token = tl.program_id(0).to(tl.int64)
    heads = tl.arange(0, ROWS)
    is_head = heads < HEADS
    peak = tl.full((ROWS,), -float("inf"), tl.float32)
    total = tl.zeros((ROWS,), tl.float32)
    weighted = tl.zeros((ROWS,), tl.float32)
    if sinks_ptr is not None:
        peak = tl.load(sinks_ptr + heads, mask=is_head, other=0.0)
        total += 1.0
    for start in range(0, tl.load(counts_ptr + token), STEP):
        places = token * width + start + tl.arange(0, STEP)
        keys = tl.load(rows_ptr + places)
        scores = tl.zeros((ROWS, STEP), tl.float32)
        weight_grad = tl.zeros((ROWS, STEP), tl.float32)
        for first in range(0, DIM, COLUMNS):
            columns = first + tl.arange(0, COLUMNS)
            k = _rows(k_ptr, keys, keys != unused, columns, DIM)
            q = _rows(q_ptr + token * HEADS * DIM, heads, is_head, columns, DIM)
            grad = _rows(grad_ptr + token * HEADS * V_DIM, heads, is_head, columns, V_DIM)
            scores = tl.dot(q, k.T, scores)
            weight_grad = tl.dot(grad, k.T, weight_grad)
        scores = tl.where((keys != unused)[None, :], scores * scale, -float("inf"))
        pointers = products_ptr + places[None, :] * 2 * ROWS + heads[:, None]
        tl.store(pointers, scores)
        tl.store(pointers + ROWS, weight_grad)
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp(scores - higher[:, None])
        total = total * tl.exp(peak - higher) + tl.sum(weights, 1)
        weighted = weighted * tl.exp(peak - higher) + tl.sum(weights * weight_grad, 1)
        peak = higher
    tl.store(notes_ptr + token * 2 * ROWS + heads, peak + tl.log(total))
    tl.store(notes_ptr + (token * 2 + 1) * ROWS + heads, weighted / total)


@triton.jit(do_not_specialize=["width", "unused"])
def _gradient_kernel(
    q_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    k_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    products_ptr: tl.tensor,
    notes_ptr: tl.tensor,
    q_grad_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    width: int,
    unused: int,
    scale: float,
    SHAPE: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Write some columns of a token's gradient, and of its parts of its keys' gradients."""
    HEADS: tl.constexpr = SHAPE[0]
    DIM: tl.constexpr = SHAPE[1]
    V_DIM: tl.constexpr = SHAPE[2]
    ROWS: tl.constexpr = TILE[0]
    STEP: tl.constexpr = TILE[1]
    COLUMNS: tl.constexpr = TILE[2]
    ACROSS: tl.constexpr = (DIM + COLUMNS - 1) // COLUMNS
    await_inputs(PDL)
    token = (tl.program_id(0) // ACROSS).to(tl.int64)
    columns = tl.program_id(0) % ACROSS * COLUMNS + tl.arange(0, COLUMNS)
    inside = (columns < DIM)[None, :]
    heads = tl.arange(0, ROWS)
    is_head = heads < HEADS
    q = _rows(q_ptr + token * HEADS * DIM, heads, is_head, columns, DIM)
    grad = _rows(grad_ptr + token * HEADS * V_DIM, heads, is_head, columns, V_DIM)
    log_total = tl.load(notes_ptr + token * 2 * ROWS + heads)
    mean = tl.load(notes_ptr + (token * 2 + 1) * ROWS + heads)
    q_grad = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, tl.load(counts_ptr + token), STEP):
        places = token * width + start + tl.arange(0, STEP)
        keys = tl.load(rows_ptr + places)
        pointers = products_ptr + places[:, None] * 2 * ROWS + heads[None, :]
        weights = tl.exp(tl.load(pointers) - log_total[None, :])  # [keys, heads]
        score_grad = (weights * (tl.load(pointers + ROWS) - mean[None, :]) * scale).to(q.dtype)
        part = tl.dot(weights.to(q.dtype), grad, tl.dot(score_grad, q))
        targets = parts_ptr + places[:, None] * DIM + columns[None, :]
        tl.store(targets, part, mask=(keys != unused)[:, None] & inside)
        q_grad = tl.dot(score_grad.T, _rows(k_ptr, keys, keys != unused, columns, DIM), q_grad)
    targets = q_grad_ptr + (token * HEADS + heads[:, None]) * DIM + columns[None, :]
    tl.store(targets, q_grad, mask=is_head[:, None] & inside)


@triton.jit
def _sum_kernel(
    parts_ptr: tl.tensor,
    order_ptr: tl.tensor,
    bounds_ptr: tl.tensor,
    k_grad_ptr: tl.tensor,
    DIM: tl.constexpr,
    STEP: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    key = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    first = tl.load(bounds_ptr + key)
    stop = tl.load(bounds_ptr + key + 1)
    if first < stop:
        total = tl.zeros((STEP, COLUMNS), tl.float32)
        for start in range(first, stop, STEP):
            own = start + tl.arange(0, STEP)
            places = tl.load(order_ptr + own, mask=own < stop, other=0)
            total += _rows(parts_ptr, places, own < stop, columns, DIM).to(tl.float32)
        targets = k_grad_ptr + key * DIM + columns
        earlier = tl.load(targets, mask=columns < DIM)
        tl.store(targets, earlier + tl.sum(total, 0), mask=columns < DIM)


def suits_kernels(q: Tensor) -> bool:
    """The tiles are sized for Hopper's shared memory, and one holds all heads."""
    return chip_of(q.device).is_hopper and q.itemsize == 2 and q.shape[1] <= MOST_HEADS


def add_gradients(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    listed: tuple[Tensor, Tensor],
    scale: float,
    sinks: Tensor | None,
    out: tuple[Tensor, Tensor],
) -> tuple[Tensor, Tensor]:
    """Write the gradient of q [tokens, heads, dim], and add to that of k [rows, dim], in float32.

    `listed` holds each token's rows of k [tokens, width] and which are unused; its first is used.
    Return each head's log of its softmax's sum, and its mean of the weights' gradients.
    """
    q, grad, k = (x.contiguous() for x in (q, grad, k))
    q_grad, k_grad = out
    tokens, heads, dim = q.shape
    rows, is_unused = listed
    unused = len(k)
    width = ceil_div(rows.shape[1], KEY_STEP) * KEY_STEP
    rows = rows.int().masked_fill(is_unused, unused)
    rows = torch.nn.functional.pad(rows, (0, width - rows.shape[1]), value=unused)
    count_up = torch.arange(max(width, unused) + 1, dtype=torch.int32, device=q.device)
    counts = torch.where(rows == unused, 0, count_up[1 : width + 1]).amax(1)

    padded_heads = power_of_two(heads, 16)
    products = q.new_empty(tokens, width, 2, padded_heads, dtype=torch.float32)
    notes = products.new_empty(tokens, 2, padded_heads)
    parts = q.new_empty(tokens, width, dim)
    inputs = q, grad, k, rows, counts, products, notes
    sizes = width, unused, scale, (heads, dim, grad.shape[2])
    warps = 8 if padded_heads > 64 else 4
    tile = padded_heads, KEY_STEP, 64
    launch(_score_kernel, (tokens,), *inputs, sinks, *sizes, tile, num_warps=warps, num_stages=3)
    columns = 64 if padded_heads > 64 else 128
    across = ceil_div(dim, columns)
    tile = padded_heads, KEY_STEP, columns
    options = {"num_warps": warps, "num_stages": 2}
    launch(_gradient_kernel, (tokens * across,), *inputs, q_grad, parts, *sizes, tile, **options)

    keys, order = rows.flatten().sort(stable=True)
    bounds = torch.searchsorted(keys, count_up[: unused + 1], out_int32=True)
    tensors = parts, order, bounds, k_grad
    launch(_sum_kernel, (unused, across), *tensors, dim, PART_STEP, columns, num_warps=2)
    return notes[:, 0, :heads], notes[:, 1, :heads]
