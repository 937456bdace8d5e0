"""Paged causal attention, for absorbed MLA and for grouped queries. One kernel serves decode and prefill.

Reduction order, for each query and head:
1. Keys are cut into segments at fixed positions, and segments into blocks of a fixed size.
2. Each segment runs its own online softmax, block by block. Probabilities are rounded to the model's dtype, and their
   sum is a product with ones, because the order of `tl.sum` would follow the tile.
3. Segments are folded left to right by `fold`, whether one program walks them all or each has its own.
A block or segment that a query cannot see leaves its state unchanged, so the other rows of a tile do not matter.
"""

import functools
import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .formats import Operands
from .launch import Chip, ceil_div, chip_of, launch, power_of_two
from .primitives import await_inputs

LOG2_E = tl.constexpr(math.log2(math.e))
NO_PEAK = tl.constexpr(-1e30)  # finite, so that a row with no visible key gives no NaN


class AttentionTile(NamedTuple):
    rows: int  # (token, head) pairs
    keys: int  # part of the numerics: the same for decode and prefill
    warps: int
    stages: int
    programs_per_processor: int = 0  # 0 gives each part its own programs, as decode's split parts need
    swapped: bool = False

    def heads(self, group: int) -> int:
        return min(group, self.rows)

    def tokens(self, group: int) -> int:
        return self.rows // self.heads(group)


@functools.cache
def attention_tiles(group: int, key_dim: int, item_size: int, chip: Chip) -> tuple[AttentionTile, AttentionTile]:
    """The decode tile and the prefill tile, for `group` query heads to each key head."""
    roomy = chip.shared_memory > 200_000 and chip.capability == 90
    if item_size == 4:
        return AttentionTile(16, 16, 4, 1), AttentionTile(16, 16, 4, 1, 2)
    if key_dim <= 256:
        rows = 32 if chip.capability == 100 else 64  # there, 64 rows would get another instruction than decode's 16
        if roomy and key_dim <= 128:
            return AttentionTile(16, 64, 2, 3), AttentionTile(64, 64, 4, 3, 2)
        prefill = AttentionTile(128, 64, 8, 3, 1) if roomy else AttentionTile(rows, 64, 4, 2, 2)
        return AttentionTile(16, 64, 4, 2), prefill
    if not roomy:
        # Unswapped, the queries overflow the registers. On SM100 a swap would mix two families of instructions.
        decode = AttentionTile(16, 32, 8, 2, swapped=chip.capability != 100)
        return decode, decode._replace(rows=32 if chip.capability == 80 else 16, programs_per_processor=1)
    decode = AttentionTile(16, 64, 8, 3, swapped=True) if group <= 32 else AttentionTile(64, 64, 8, 3)
    return decode, AttentionTile(64, 64, 8, 3, 1)


@triton.jit
def _fold_factors(
    peak: tl.tensor, total: tl.tensor, next_peak: tl.tensor, next_total: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    new_peak = tl.maximum(peak, next_peak)
    left, right = tl.exp2(peak - new_peak), tl.exp2(next_peak - new_peak)
    return new_peak, total * left + next_total * right, left, right


@triton.jit
def fold(
    peak: tl.tensor, total: tl.tensor, values: tl.tensor,
    next_peak: tl.tensor, next_total: tl.tensor, next_values: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Join the softmax state of the segments so far with that of the next one."""
    peak, total, left, right = _fold_factors(peak, total, next_peak, next_total)
    return peak, total, values * left + next_values * right


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, SWAPPED: tl.constexpr) -> tl.tensor:
    """total + a @ b. Swapped, b takes the instruction's tall side, which suits an `a` of few rows."""
    if SWAPPED:
        return tl.trans(tl.dot(tl.trans(b), tl.trans(a), tl.trans(total), input_precision="ieee"))
    else:
        return tl.dot(a, b, total, input_precision="ieee")


@triton.jit
def _load_rows(starts: tl.tensor, DIM: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    dims = tl.arange(0, BLOCK)[None, :]
    return tl.load(starts + dims) if DIM == BLOCK else tl.load(starts + dims, dims < DIM, 0.0)


@triton.jit
def _load_state(
    values_ptr: tl.tensor, stats_ptr: tl.tensor, rows: tl.tensor, live: tl.tensor, BLOCK_V: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """An empty state where `live` is false."""
    peak, total = tl.load(stats_ptr + 2 * rows, live, NO_PEAK), tl.load(stats_ptr + 2 * rows + 1, live, 0.0)
    return peak, total, tl.load(values_ptr + rows * BLOCK_V + tl.arange(0, BLOCK_V)[None, :], live, 0.0)


@triton.jit
def _store_output(
    out_ptr: tl.tensor, sinks_ptr: tl.tensor, tokens: tl.tensor, heads: tl.tensor, live: tl.tensor,
    peak: tl.tensor, total: tl.tensor, values: tl.tensor, HEADS: tl.constexpr, V_DIM: tl.constexpr,
) -> None:  # fmt: skip
    if sinks_ptr is not None:
        total += tl.exp2(tl.load(sinks_ptr + heads).to(tl.float32) * LOG2_E - peak)
    dims, out = tl.arange(0, values.shape[1])[None, :], (values * tl.div_rn(1.0, total)).to(out_ptr.dtype.element_ty)
    tl.store(out_ptr + (tokens * HEADS + heads) * V_DIM + dims, out, live & (dims < V_DIM))


@triton.jit
def _park(scratch_ptr: tl.tensor, values: tl.tensor) -> None:
    """Store a tile for `_unpark`. MLA's goes in the order in which Hopper's threads hold it, so none swaps values."""
    if values.shape[0] == 64 and values.shape[1] == 512:
        values = values.reshape(4, 2, 8, 2, 32, 4, 2).permute(4, 3, 0, 2, 5, 1, 6)
    tl.store(scratch_ptr + tl.arange(0, values.numel), values.reshape(values.numel))


@triton.jit
def _unpark(scratch_ptr: tl.tensor, parked: tl.tensor, ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """Zeros if nothing is `parked`."""
    values = tl.load(scratch_ptr + tl.arange(0, ROWS * WIDTH), parked, 0.0)
    if ROWS == 64 and WIDTH == 512:
        values = values.reshape(32, 2, 4, 8, 4, 2, 2).permute(2, 5, 3, 1, 0, 4, 6)
    return values.reshape(ROWS, WIDTH)


@triton.jit(do_not_specialize=["jobs"])
def _attention_kernel(
    q_ptr: tl.tensor, q_rot_ptr: tl.tensor, k_ptr: tl.tensor, k_rot_ptr: tl.tensor, v_ptr: tl.tensor,
    sinks_ptr: tl.tensor, out_ptr: tl.tensor, values_ptr: tl.tensor, stats_ptr: tl.tensor,
    table_ptr: tl.tensor, parts_ptr: tl.tensor, bounds_ptr: tl.tensor, jobs: int, scale: float, table_stride: int,
    q_token: int, q_head: int, q_rot_token: int, q_rot_head: int, k_slot: int, k_head: int, k_rot_slot: int,
    v_slot: int, v_head: int,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, TILE_HEADS: tl.constexpr, WINDOW: tl.constexpr,
    DIM: tl.constexpr, ROT_DIM: tl.constexpr, V_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr, BLOCK_ROT: tl.constexpr, BLOCK_V: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, SWAPPED: tl.constexpr, DECODES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    GROUP_TILES: tl.constexpr = (GROUP + TILE_HEADS - 1) // TILE_HEADS
    HEADS: tl.constexpr = KV_HEADS * GROUP
    first_row, lanes = tl.program_id(0).to(tl.int64) * BLOCK_M, tl.arange(0, BLOCK_M)[:, None]
    scratch_ptr, stats_ptrs = values_ptr + first_row * BLOCK_V, stats_ptr + 2 * (first_row + lanes)
    await_inputs(PDL)
    for job in range(tl.program_id(0), jobs, tl.num_programs(0)):
        part = parts_ptr + job // (KV_HEADS * GROUP_TILES) * 8  # attention_plan.py lists the columns
        first_token, count, first_position = tl.load(part).to(tl.int64), tl.load(part + 1), tl.load(part + 2)
        slots_ptr = table_ptr + tl.load(part + 3).to(tl.int64) * table_stride
        first_key, stop = tl.load(part + 4), tl.load(part + 5)
        segment, is_partial = tl.load(part + 6), tl.load(part + 7) > 0

        kv_head = job // GROUP_TILES % KV_HEADS
        steps, members = lanes // TILE_HEADS, job % GROUP_TILES * TILE_HEADS + lanes % TILE_HEADS
        live = (steps < count) & (members < GROUP)  # spare rows repeat a real one
        steps, heads = tl.minimum(steps, tl.maximum(count - 1, 0)), kv_head * GROUP + tl.minimum(members, GROUP - 1)
        tokens, positions = first_token + steps, first_position + steps
        q = _load_rows(q_ptr + tokens * q_token + heads * q_head, DIM, BLOCK_D)
        if q_rot_ptr is not None:
            q_rot = _load_rows(q_rot_ptr + tokens * q_rot_token + heads * q_rot_head, ROT_DIM, BLOCK_ROT)
        ONES: tl.constexpr = 64 if SWAPPED else 16  # wide enough for the instruction that the values get
        ones = tl.full((BLOCK_N, ONES), 1.0, tl.float32).to(q.dtype)

        start, top, total = first_key, tl.full((BLOCK_M, 1), NO_PEAK, tl.float32), tl.zeros((BLOCK_M, 1), tl.float32)
        folded = tl.zeros((BLOCK_M, BLOCK_V), tl.float32)
        while start < stop:
            segment += 1
            end = tl.minimum(tl.load(bounds_ptr + segment), stop)
            peak = tl.full((BLOCK_M,), NO_PEAK, tl.float32)
            totals, values = tl.zeros((BLOCK_M, ONES), tl.float32), tl.zeros((BLOCK_M, BLOCK_V), tl.float32)
            for block in range(start, end, BLOCK_N):
                keys = block + tl.arange(0, BLOCK_N)
                slots = tl.load(slots_ptr + tl.minimum(keys, end - 1)).to(tl.int64)
                k = _load_rows((k_ptr + slots * k_slot + kv_head * k_head)[:, None], DIM, BLOCK_D)
                # When a product visibly feeds another, the compiler has every group of warps repeat it. Hence
                # the separate accumulators here, and the branch around the mask.
                zeros = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
                scores = _dot(q, tl.trans(k), zeros, SWAPPED) * scale
                if q_rot_ptr is not None:
                    k_rot = _load_rows((k_rot_ptr + slots * k_rot_slot)[:, None], ROT_DIM, BLOCK_ROT)
                    scores += _dot(q_rot, tl.trans(k_rot), zeros, SWAPPED) * scale
                if block + BLOCK_N > first_position + 1:
                    scores = tl.where(keys[None, :] <= positions, scores, float("-inf"))
                if WINDOW:
                    scores = tl.where(keys[None, :] > positions - WINDOW, scores, float("-inf"))
                new_peak = tl.maximum(peak, tl.max(scores, 1))
                decay, weights = tl.exp2(peak - new_peak)[:, None], tl.exp2(scores - new_peak[:, None]).to(q.dtype)
                v = k
                if v_ptr is not None:
                    v = _load_rows((v_ptr + slots * v_slot + kv_head * v_head)[:, None], V_DIM, BLOCK_V)
                values = _dot(weights, v, values * decay, SWAPPED)
                totals = _dot(weights, ones, totals * decay, SWAPPED)
                peak = new_peak

            own_peak, own_total = peak[:, None], tl.max(totals, 1)[:, None]
            if BLOCK_M > 16:  # through memory, or the compiler would move all values into the layout of the scores
                tl.debug_barrier()
                tl.store(stats_ptrs, own_peak)
                tl.store(stats_ptrs + 1, own_total)
            tl.debug_barrier()
            if BLOCK_M > 16:
                own_peak, own_total = tl.load(stats_ptrs), tl.load(stats_ptrs + 1)
            # Registers hold one accumulator only, so the values folded so far wait in scratch memory.
            top, total, left, right = _fold_factors(top, total, own_peak, own_total)
            left = tl.broadcast_to(left, values.shape)  # first: a barrier after the load would spill all that it loads
            folded = values * right + left * _unpark(scratch_ptr, start > first_key, BLOCK_M, BLOCK_V)
            if end < stop:
                _park(scratch_ptr, folded)
            start = end

        if DECODES and is_partial:
            tl.debug_barrier()
            tl.store(stats_ptrs, top, live)
            tl.store(stats_ptrs + 1, total, live)
            tl.store(scratch_ptr + lanes * BLOCK_V + tl.arange(0, BLOCK_V)[None, :], folded, live)
        else:
            _store_output(out_ptr, sinks_ptr, tokens, heads, live, top, total, folded, HEADS, V_DIM)


@triton.jit
def _merge_kernel(
    values_ptr: tl.tensor, stats_ptr: tl.tensor, sinks_ptr: tl.tensor, out_ptr: tl.tensor, merges_ptr: tl.tensor,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, TILE_HEADS: tl.constexpr, V_DIM: tl.constexpr,
    BLOCK_V: tl.constexpr, BLOCK_M: tl.constexpr, UNROLLED: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    GROUP_TILES: tl.constexpr = (GROUP + TILE_HEADS - 1) // TILE_HEADS
    PART_ROWS: tl.constexpr = KV_HEADS * GROUP_TILES * BLOCK_M
    merge, head = merges_ptr + tl.program_id(0) * 3, tl.program_id(1) + tl.zeros((1, 1), tl.int32)
    await_inputs(PDL)
    token, first, count = tl.load(merge).to(tl.int64), tl.load(merge + 1).to(tl.int64), tl.load(merge + 2)
    if count < 2:  # a token's only part wrote the output itself
        return
    tile, live = head // GROUP * GROUP_TILES + head % GROUP // TILE_HEADS, head >= 0
    row = first * PART_ROWS + tile * BLOCK_M + head % GROUP % TILE_HEADS
    peak, total, values = _load_state(values_ptr, stats_ptr, row, live, BLOCK_V)
    for start in range(1, count, UNROLLED):
        states = ()  # type: tuple
        for step in tl.static_range(UNROLLED):
            at = row + (start + step) * PART_ROWS
            states += (_load_state(values_ptr, stats_ptr, at, start + step < count, BLOCK_V),)
        for step in tl.static_range(UNROLLED):
            peak, total, values = fold(peak, total, values, *states[step])
    _store_output(out_ptr, sinks_ptr, token, head, live, peak, total, values, KV_HEADS * GROUP, V_DIM)


def unrolled_segments(rows: int) -> int:
    """How many segments a merge loads at once. Few (token, head) rows wait for memory; many pay for empty folds."""
    return 16 if rows <= 256 else 4


def attend(
    operands: Operands, out: Tensor, table: Tensor, bounds: Tensor, parts: Tensor, merges: Tensor | None,
    tile: AttentionTile,
) -> None:  # fmt: skip
    """Write the rows of out [tokens, heads, v_dim] that `parts` cover. `table` maps (row, position) to a slot."""
    q, k, v, scale, q_rot, k_rot, window, sinks = operands
    (_, heads, dim), (_, kv_heads, v_dim) = q.shape, v.shape
    group, block_v = heads // kv_heads, power_of_two(v_dim, 16)
    jobs = len(parts) * kv_heads * ceil_div(group, tile.heads(group))
    programs = min(jobs, tile.programs_per_processor * chip_of(q.device).processors or jobs)
    values, stats = (q.new_empty(programs * tile.rows, width, dtype=torch.float32) for width in (block_v, 2))
    rot_dim, q_rot_strides = (0, (0, 0)) if q_rot is None else (q_rot.shape[2], q_rot.stride()[:2])
    launch(
        _attention_kernel, (programs,), q, q_rot, k, k_rot, None if v is k else v, sinks, out, values, stats,
        table, parts, bounds, jobs, scale * LOG2_E.value, table.stride(0), *q.stride()[:2], *q_rot_strides,
        *k.stride()[:2], 0 if k_rot is None else k_rot.stride(0), *v.stride()[:2],
        kv_heads, group, tile.heads(group), window, dim, rot_dim, v_dim,
        power_of_two(dim, 16), power_of_two(rot_dim, 16), block_v, tile.rows, tile.keys, tile.swapped,
        not tile.programs_per_processor, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    if merges is not None:
        launch(
            _merge_kernel, (len(merges), heads), values, stats, sinks, out, merges,
            kv_heads, group, tile.heads(group), v_dim, block_v, tile.rows, unrolled_segments(len(merges) * heads),
            num_warps=max(block_v // 128, 1), maxnreg=128,  # or the assembler aims at 32, and waits for each load
        )  # fmt: skip
