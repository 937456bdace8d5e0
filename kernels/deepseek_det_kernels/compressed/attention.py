"""Attention to a token's window, and then to its entries in the order of their positions.

Reduction order, for each token and head: one online softmax over blocks of a fixed size, counted
along the window and then along the entries. Probabilities are rounded to the model's dtype, and
summed by a product with ones. The sink joins the denominator last.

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
from ..compressed_format import SHORT_RUN, CompressedLayer, Places
from ..launch import ceil_div, chip_of, launch, power_of_two
from ..primitives import await_inputs
from .rows import (
    PLACE_FIELDS,
    POSITION,
    RUN_START,
    RUN_STOP,
    TABLE_ROW,
    rotated,
    rounded,
    window_page,
)
from .stored import coded_keys, key_arguments, load_tile

LOG2_E = tl.constexpr(math.log2(math.e))
SCORES, WEIGH, BOTH = map(tl.constexpr, range(3))  # what a launch does


class HeadTile(NamedTuple):
    heads: int
    warps: int
    stages: int


# Only `key_block` is part of the numerics. These are Hopper's, for 16 bits.
WHOLE_TILE = HeadTile(64, 8, 2)
SCORE_TILE = HeadTile(16, 4, 1)
WEIGH_TILE = HeadTile(16, 4, 4)
OTHER_TILE = HeadTile(16, 8, 1)
SPLIT_ROWS = 1024  # a step of at most this many tokens times heads is split
SPLIT_COLUMNS = 64  # to a program, in whole runs
SCORE_PROGRAMS = 16  # for a token's block of heads


def key_block(item_size: int, chip: Chip) -> int:
    return 16 if item_size == 4 else 64 if chip.is_hopper else 32


@triton.jit
def _folded(
    state: tl.tuple,
    queries: tl.tuple,
    stored: tl.tuple,
    rows: tl.tensor,
    is_key: tl.tensor,
    score_ptrs: tl.tensor,
    is_head: tl.tensor,
    left: int,
    scale: float,
    dtype: tl.constexpr,
    LAYOUT: tl.constexpr,
    NATIVE: tl.constexpr,
    TASK: tl.constexpr,
) -> tl.tuple:
    """The softmax's state after one more block of keys."""
    peak, total, values, rotary_values = state
    APART: tl.constexpr = LAYOUT[1] - LAYOUT[0]
    rows = rows.to(tl.int64)
    k = coded_keys(stored, rows, left, dtype, LAYOUT, values.shape[1], NATIVE)
    if APART:
        k_rot = load_tile(stored[1] + rows * APART, 0, APART, rotary_values.shape[1])
    if TASK == WEIGH:
        scores = tl.load(score_ptrs)
    else:
        scores = tl.zeros((values.shape[0], rows.shape[0]), tl.float32)
        if APART:
            scores = tl.dot(queries[1], tl.trans(k_rot), scores, input_precision="ieee")
        scores = tl.dot(queries[0], tl.trans(k), scores, input_precision="ieee")
        scores = tl.where(is_key[None, :], scores * (scale * LOG2_E), float("-inf"))
    if TASK == SCORES:
        tl.store(score_ptrs, scores, is_head)
    else:
        new_peak = tl.maximum(peak, tl.max(scores, 1)[:, None])
        earlier = tl.exp2(peak - new_peak)
        weights = tl.exp2(scores - new_peak).to(dtype)
        ones = tl.full((rows.shape[0], 16), 1.0, dtype)
        total *= earlier
        values *= earlier
        if APART:
            rotary_values *= earlier
        total = tl.dot(weights, ones, total, input_precision="ieee")
        values = tl.dot(weights, k, values, input_precision="ieee")
        if APART:
            rotary_values = tl.dot(weights, k_rot, rotary_values, input_precision="ieee")
        peak = new_peak
    return peak, total, values, rotary_values


@triton.jit(do_not_specialize=["table_stride"])
def _compressed_attention_kernel(
    q_ptr: tl.tensor,
    out_ptr: tl.tensor,
    sinks_ptr: tl.tensor,
    angles_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    rotary_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    LAYOUT: tl.constexpr,
    entry_codes_ptr: tl.tensor,
    entry_rotary_ptr: tl.tensor,
    entry_scales_ptr: tl.tensor,
    ENTRY_LAYOUT: tl.constexpr,
    places_ptr: tl.tensor,
    chosen_ptr: tl.tensor,
    table_ptr: tl.tensor,
    table_stride: int,
    scale: float,
    HEADS: tl.constexpr,
    ROPE: tl.constexpr,
    PAGE: tl.constexpr,
    WINDOW: tl.constexpr,
    RATIO: tl.constexpr,
    TOP_K: tl.constexpr,
    IS_DRAFT_BLOCK: tl.constexpr,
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
    CODED: tl.constexpr = LAYOUT[0]
    DIM: tl.constexpr = LAYOUT[1]
    WINDOW_BLOCKS: tl.constexpr = (WINDOW + BLOCK_N - 1) // BLOCK_N
    token = tl.program_id(0).to(tl.int64)
    lanes = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)
    is_head = lanes[:, None] < HEADS
    heads = tl.minimum(lanes, HEADS - 1)  # spare rows repeat the last
    place = places_ptr + token * PLACE_FIELDS
    position = tl.load(place + POSITION)
    last = tl.maximum(tl.load(place + RUN_START) - 1, 0) if IS_DRAFT_BLOCK else position
    near = tl.minimum(last + 1, WINDOW)
    program = tl.program_id(2) if TASK == SCORES else 0
    programs = tl.num_programs(2) if TASK == SCORES else 1
    left = tl.program_id(2) * BLOCK_D if TASK == WEIGH else 0
    starts = (token * HEADS + heads) * DIM
    queries = ()  # type: tuple
    if TASK != WEIGH:
        queries += (load_tile(q_ptr + starts, 0, CODED, BLOCK_D),)
        if DIM > CODED:
            queries += (load_tile(q_ptr + starts + CODED, 0, ROPE, BLOCK_R),)
    score_rows = q_ptr if TASK == BOTH else scores_ptr  # only a split step reads them
    score_rows += (token * HEADS + heads)[:, None] * width
    state = (
        tl.full((BLOCK_H, 1), -1e30, tl.float32),
        tl.zeros((BLOCK_H, 16), tl.float32),
        tl.zeros((BLOCK_H, BLOCK_D), tl.float32),
        tl.zeros((BLOCK_H, BLOCK_R), tl.float32),
    )

    tl.assume(near > 0)  # or the assembler waits after each of the products' instructions
    for start in range(program * BLOCK_N, near, programs * BLOCK_N):
        keys = tl.multiple_of(start, BLOCK_N) + tl.arange(0, BLOCK_N)
        positions = last + 1 - near + tl.minimum(keys, near - 1)  # spare keys get weight 0
        state = _folded(
            state,
            queries,
            (codes_ptr, rotary_ptr, scales_ptr),
            window_page(place, positions, last, PAGE) * PAGE + positions % PAGE,
            keys < near,
            score_rows + keys[None, :],
            is_head,
            left,
            scale,
            dtype,
            LAYOUT,
            NATIVE,
            TASK,
        )

    if RATIO:
        far = (position + 1) // RATIO
        if IS_DRAFT_BLOCK:
            far = tl.load(place + RUN_STOP) - tl.load(place + RUN_START)
            first_row = token - position + tl.load(place + RUN_START)
        elif chosen_ptr is not None:
            far = tl.minimum(far, TOP_K)
            slots_ptr = chosen_ptr + token * TOP_K
        else:
            table_row = tl.load(place + TABLE_ROW).to(tl.int64)
            slots_ptr = table_ptr + table_row * table_stride + RATIO - 1
        STEP: tl.constexpr = RATIO if chosen_ptr is None else 1
        first_block = (program + (programs - 1) * WINDOW_BLOCKS) % programs
        if far > 0:
            tl.assume(far > 0)
            for start in range(first_block * BLOCK_N, far, programs * BLOCK_N):
                groups = tl.multiple_of(start, BLOCK_N) + tl.arange(0, BLOCK_N)
                listed = tl.minimum(groups, far - 1)
                if IS_DRAFT_BLOCK:
                    rows = first_row + listed
                else:
                    rows = tl.load(slots_ptr + listed * STEP) // RATIO
                state = _folded(
                    state,
                    queries,
                    (entry_codes_ptr, entry_rotary_ptr, entry_scales_ptr),
                    rows,
                    groups < far,
                    score_rows + (WINDOW_BLOCKS * BLOCK_N + groups[None, :]),
                    is_head,
                    left,
                    scale,
                    dtype,
                    ENTRY_LAYOUT,
                    NATIVE,
                    TASK,
                )

    if TASK != SCORES:
        peak, total, values, rotary_values = state
        sinks = tl.exp2(tl.load(sinks_ptr + heads)[:, None] * LOG2_E - peak)
        factor = tl.div_rn(1.0, tl.max(total, 1)[:, None] + sinks)
        targets = out_ptr + starts[:, None]
        dims = left + tl.arange(0, BLOCK_D)[None, :]
        values *= factor
        if DIM == CODED:
            values = rotated(rounded(values, dtype), angles_ptr, position, DIM, ROPE, -1, left)
        elif tl.program_id(2) == 0:
            turned = rounded(rotary_values * factor, dtype)
            turned = rotated(turned, angles_ptr, position, ROPE, ROPE, -1)
            rotary_dims = tl.arange(0, BLOCK_R)[None, :]
            tl.store(targets + CODED + rotary_dims, turned, is_head & (rotary_dims < ROPE))
        tl.store(targets + dims, values, is_head & (dims < CODED))


def _most_entries(layer: CompressedLayer, places: Places) -> int:
    entries = layer.entries
    if entries is None:
        return 0
    if layer.is_draft_block:
        return len(places.tokens) if places.has_long_run else SHORT_RUN
    count = places.longest // entries.ratio
    return count if entries.chosen is None else min(count, entries.chosen.shape[1])


def attend(
    q: Tensor, layer: CompressedLayer, places: Places, *, split: bool | None = None
) -> Tensor:
    """Attend with contiguous, rotated queries. The result is rounded, and then rotated back.

    Unless entries were chosen for it, a token attends to all entries before it.
    """
    tokens, heads, _ = q.shape
    out = q.new_empty(q.shape)
    entries = layer.entries
    chosen = entries.chosen if entries else None
    chip = chip_of(q.device)
    block = key_block(q.itemsize, chip)
    arguments = (
        *(q, out, layer.sinks, layer.angles),
        *key_arguments(layer.keys),
        *key_arguments(entries.keys if entries else None),
        *(places.tokens, chosen, places.table, places.table.stride(0)),
        *(layer.scale, heads, layer.rope_dim, layer.page, layer.window),
        *(entries.ratio if entries else 0, 0 if chosen is None else chosen.shape[1]),
        *(layer.is_draft_block, chip.abilities.has_fp8, block, power_of_two(layer.rope_dim, 16)),
    )

    def run(task: int, tile: HeadTile, scores: Tensor | None, columns: int, programs: int) -> None:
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

    coded = layer.keys.coded_dim
    all_columns = power_of_two(coded, SPLIT_COLUMNS)
    if not (tokens * heads <= SPLIT_ROWS if split is None else split):
        run(BOTH.value, WHOLE_TILE, None, all_columns, 1)
        return out
    blocks = ceil_div(layer.window, block) + ceil_div(_most_entries(layer, places), block)
    scores = q.new_empty(tokens, heads, blocks * block, dtype=torch.float32)
    run(SCORES.value, SCORE_TILE, scores, all_columns, min(blocks, SCORE_PROGRAMS))
    run(WEIGH.value, WEIGH_TILE, scores, SPLIT_COLUMNS, ceil_div(coded, SPLIT_COLUMNS))
    return out
