"""Attention to a token's window, and then to its entries in the order of their positions.

Reduction order, for each token and head: one online softmax over blocks of a fixed size, counted
along those keys. Probabilities are rounded to the model's dtype, and summed by a product with ones.
The sink joins the denominator last.

A small step is split over the GPU, in the same order. One kernel writes the scores, each block
in a program of its own. The next walks them as before, each program for a few of the columns.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..chips import Chip
from ..compressed_format import E4M3, CompressedLayer, Places
from ..launch import ceil_div, chip_of, launch, power_of_two
from ..primitives import await_inputs, opaque
from .rows import (
    FP8_RUN,
    PLACE_FIELDS,
    POSITION,
    TABLE_ROW,
    from_fp8,
    powers,
    rotated,
    rounded,
    window_page,
)

LOG2_E = tl.constexpr(math.log2(math.e))
SCORES, WEIGH, BOTH = map(tl.constexpr, range(3))  # what a launch does


class Tile(NamedTuple):
    heads: int
    warps: int
    stages: int


# Only `key_block` is part of the numerics. These are Hopper's, for 16 bits.
WHOLE_TILE = Tile(64, 8, 2)
SCORE_TILE = Tile(16, 4, 1)
WEIGH_TILE = Tile(16, 4, 4)
OTHER_TILE = Tile(16, 8, 1)
SPLIT_ROWS = 1024  # a step of at most this many tokens times heads is split
SPLIT_COLUMNS = 64  # to a program, in whole runs
SCORE_PROGRAMS = 16  # for a token's block of heads


def key_block(item_size: int, chip: Chip) -> int:
    return 16 if item_size == 4 else 64 if chip.is_hopper else 32


@triton.jit
def _load(starts: tl.tensor, left: int, DIM: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    dims = left + tl.arange(0, BLOCK)[None, :]
    return tl.load(starts[:, None] + dims, dims < DIM, 0)


@triton.jit
def _plain_keys(
    plain_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    rows: tl.tensor,
    left: int,
    dtype: tl.constexpr,
    PLAIN: tl.constexpr,
    RUNS: tl.constexpr,
    BLOCK: tl.constexpr,
    NATIVE: tl.constexpr,
) -> tl.tensor:
    keys = _load(plain_ptr + rows * PLAIN, left, PLAIN, BLOCK)
    if scales_ptr is not None:
        scales = _load(scales_ptr + rows * RUNS, left // FP8_RUN, RUNS, BLOCK // FP8_RUN)
        runs = tl.reshape(from_fp8(keys, NATIVE), (rows.shape[0], BLOCK // FP8_RUN, FP8_RUN))
        keys = tl.reshape(runs * powers(scales)[:, :, None], (rows.shape[0], BLOCK)).to(dtype)
        keys = opaque(keys)  # for bytes, a short tile would regroup its sums
    return keys


@triton.jit(do_not_specialize=["first_entry", "table_stride"])
def _compressed_attention_kernel(
    q_ptr: tl.tensor,
    out_ptr: tl.tensor,
    sinks_ptr: tl.tensor,
    angles_ptr: tl.tensor,
    plain_ptr: tl.tensor,
    rotary_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    places_ptr: tl.tensor,
    chosen_ptr: tl.tensor,
    table_ptr: tl.tensor,
    table_stride: int,
    first_entry: int,
    scale: float,
    HEADS: tl.constexpr,
    PLAIN: tl.constexpr,
    ROPE: tl.constexpr,
    RUNS: tl.constexpr,
    PAGE: tl.constexpr,
    WINDOW: tl.constexpr,
    RATIO: tl.constexpr,
    TOP_K: tl.constexpr,
    NATIVE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_R: tl.constexpr,
    scores_ptr: tl.tensor,
    width: int,
    TASK: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_H: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    dtype: tl.constexpr = q_ptr.dtype.element_ty
    token = tl.program_id(0).to(tl.int64)
    lanes = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)
    heads = tl.minimum(lanes, HEADS - 1)  # spare rows repeat the last
    place = places_ptr + token * PLACE_FIELDS
    position = tl.load(place + POSITION)
    near = tl.minimum(position + 1, WINDOW)
    count = near
    if chosen_ptr is not None:
        count += tl.minimum((position + 1) // RATIO, TOP_K)
        slots_ptr = chosen_ptr + token * TOP_K
    elif RATIO:
        count += (position + 1) // RATIO
        slots_ptr = table_ptr + tl.load(place + TABLE_ROW).to(tl.int64) * table_stride + RATIO - 1
    first = tl.program_id(2) * BLOCK_N if TASK == SCORES else 0
    stride = tl.num_programs(2) * BLOCK_N if TASK == SCORES else BLOCK_N
    left = tl.program_id(2) * BLOCK_D if TASK == WEIGH else 0
    starts = (token * HEADS + heads) * (PLAIN + ROPE)
    if TASK != WEIGH:
        q = _load(q_ptr + starts, 0, PLAIN, BLOCK_D)
        q_rot = _load(q_ptr + starts + PLAIN, 0, ROPE, BLOCK_R)
    if TASK != BOTH:
        score_rows = scores_ptr + (token * HEADS + heads)[:, None] * width
    peak = tl.full((BLOCK_H, 1), -1e30, tl.float32)
    total = tl.zeros((BLOCK_H, 16), tl.float32)
    values = tl.zeros((BLOCK_H, BLOCK_D), tl.float32)
    rotary_values = tl.zeros((BLOCK_H, BLOCK_R), tl.float32)
    tl.assume(count > 0)  # or the assembler waits after each of the products' instructions
    for start in range(first, count, stride):
        keys = tl.multiple_of(start, BLOCK_N) + tl.arange(0, BLOCK_N)
        listed = tl.minimum(keys, count - 1)  # spare keys repeat the last, with weight 0
        positions = position + 1 - near + listed
        rows = window_page(place, positions, PAGE) * PAGE + positions % PAGE
        if RATIO:
            STEP: tl.constexpr = RATIO if chosen_ptr is None else 1
            slots = tl.load(slots_ptr + (listed - near) * STEP, listed >= near, 0)
            rows = tl.where(listed < near, rows, first_entry + slots // RATIO)
        rows = rows.to(tl.int64)
        k = _plain_keys(plain_ptr, scales_ptr, rows, left, dtype, PLAIN, RUNS, BLOCK_D, NATIVE)
        k_rot = _load(rotary_ptr + rows * ROPE, 0, ROPE, BLOCK_R)
        if TASK == WEIGH:
            scores = tl.load(score_rows + keys[None, :])
        else:
            scores = tl.dot(q_rot, tl.trans(k_rot), input_precision="ieee")
            scores = tl.dot(q, tl.trans(k), scores, input_precision="ieee")
            scores = tl.where(keys[None, :] < count, scores * (scale * LOG2_E), float("-inf"))
        if TASK == SCORES:
            tl.store(score_rows + keys[None, :], scores, lanes[:, None] < HEADS)
        else:
            new_peak = tl.maximum(peak, tl.max(scores, 1)[:, None])
            earlier = tl.exp2(peak - new_peak)
            weights = tl.exp2(scores - new_peak).to(dtype)
            ones = tl.full((BLOCK_N, 16), 1.0, dtype)
            total *= earlier
            values *= earlier
            rotary_values *= earlier
            total = tl.dot(weights, ones, total, input_precision="ieee")
            values = tl.dot(weights, k, values, input_precision="ieee")
            rotary_values = tl.dot(weights, k_rot, rotary_values, input_precision="ieee")
            peak = new_peak
    if TASK != SCORES:
        sinks = tl.exp2(tl.load(sinks_ptr + heads)[:, None] * LOG2_E - peak)
        factor = tl.div_rn(1.0, tl.max(total, 1)[:, None] + sinks)
        targets = out_ptr + starts[:, None]
        live = lanes[:, None] < HEADS
        dims = left + tl.arange(0, BLOCK_D)[None, :]
        tl.store(targets + dims, values * factor, live & (dims < PLAIN))
        if tl.program_id(2) == 0:
            turned = rounded(rotary_values * factor, dtype)
            turned = rotated(turned, angles_ptr, position, ROPE, ROPE, -1)
            rotary_dims = tl.arange(0, BLOCK_R)[None, :]
            tl.store(targets + PLAIN + rotary_dims, turned, live & (rotary_dims < ROPE))


def attend(
    q: Tensor,
    layer: CompressedLayer,
    places: Places,
    chosen: Tensor | None,
    *,
    split: bool | None = None,
) -> Tensor:
    """For contiguous, rotated queries. The result is rounded, and then rotated back.

    `chosen` is `choose_entries`'. Without it a token attends to all entries before it.
    """
    tokens, heads, _ = q.shape
    out = q.new_empty(q.shape)
    keys = layer.keys
    plain = keys.plain.shape[1]
    rope = keys.rotary.shape[1]
    ratio = layer.compression.ratio if layer.compression else 0
    chip = chip_of(q.device)
    block = key_block(q.itemsize, chip)
    arguments = (
        *(q, out, layer.sinks, layer.angles, *keys),
        *(places.tokens, chosen, places.table, places.table.stride(0), layer.first_entry),
        *(layer.scale, heads, plain, rope, 0 if keys.scales is None else keys.scales.shape[1]),
        *(layer.page, layer.window, ratio, layer.top_k, chip.abilities.has_fp8),
        *(block, power_of_two(rope, 16)),
    )

    def run(task: int, tile: Tile, scores: Tensor | None, columns: int, programs: int) -> None:
        tile = tile if chip.is_hopper and q.itemsize == 2 else OTHER_TILE
        block_heads = min(tile.heads, power_of_two(heads, 16))
        launch(
            _compressed_attention_kernel,
            (tokens, ceil_div(heads, block_heads), programs),
            *arguments,
            scores,
            0 if scores is None else scores.shape[2],
            task,
            columns,
            block_heads,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )

    all_columns = power_of_two(plain, E4M3.run)
    if not (tokens * heads <= SPLIT_ROWS if split is None else split):
        run(BOTH.value, WHOLE_TILE, None, all_columns, 1)
        return out
    entries = min(layer.top_k or places.longest, places.longest // ratio) if ratio else 0
    blocks = ceil_div(layer.window + entries, block)
    scores = q.new_empty(tokens, heads, blocks * block, dtype=torch.float32)
    run(SCORES.value, SCORE_TILE, scores, all_columns, min(blocks, SCORE_PROGRAMS))
    run(WEIGH.value, WEIGH_TILE, scores, SPLIT_COLUMNS, ceil_div(plain, SPLIT_COLUMNS))
    return out
