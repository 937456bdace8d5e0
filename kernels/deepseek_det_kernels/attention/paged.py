"""Paged causal attention, for absorbed MLA and for grouped queries.

One kernel serves decode and prefill.

Reduction order, for each query and head:
1. Keys are cut into segments at fixed positions, and segments into blocks of a fixed size.
2. Each segment runs its own online softmax, block by block. Probabilities are rounded to the
   model's dtype, and their sum is a product with ones, because the order of `tl.sum` would follow
   the tile.
3. Segments are folded left to right by `fold`, whether one program walks them all or each has its
   own. A block or segment that a query cannot see leaves its state unchanged, so the other rows of
   a tile do not matter.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..formats import Operands
from ..launch import ceil_div, chip_of, launch, power_of_two
from ..primitives import await_inputs
from .tiles import AttentionTile

LOG2_E = tl.constexpr(math.log2(math.e))
NO_PEAK = tl.constexpr(-1e30)  # finite, so that a row with no visible key gives no NaN


@triton.jit
def _fold_factors(
    peak: tl.tensor, total: tl.tensor, next_peak: tl.tensor, next_total: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    new_peak = tl.maximum(peak, next_peak)
    left = tl.exp2(peak - new_peak)
    right = tl.exp2(next_peak - new_peak)
    return new_peak, total * left + next_total * right, left, right


@triton.jit
def fold(
    peak: tl.tensor,
    total: tl.tensor,
    values: tl.tensor,
    next_peak: tl.tensor,
    next_total: tl.tensor,
    next_values: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Join the softmax state of the segments so far with that of the next one."""
    peak, total, left, right = _fold_factors(peak, total, next_peak, next_total)
    return peak, total, values * left + next_values * right


@triton.jit
def swappable_dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, SWAPPED: tl.constexpr) -> tl.tensor:
    """total + a @ b.

    Swapped, b takes the instruction's tall side, which suits an `a` of few rows.
    """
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
    values_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    BLOCK_V: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """An empty state where `live` is false."""
    peak = tl.load(stats_ptr + 2 * rows, live, NO_PEAK)
    total = tl.load(stats_ptr + 2 * rows + 1, live, 0.0)
    return (
        peak,
        total,
        tl.load(values_ptr + rows * BLOCK_V + tl.arange(0, BLOCK_V)[None, :], live, 0.0),
    )


@triton.jit
def _store_output(
    out_ptr: tl.tensor,
    sinks_ptr: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    live: tl.tensor,
    peak: tl.tensor,
    total: tl.tensor,
    values: tl.tensor,
    HEADS: tl.constexpr,
    V_DIM: tl.constexpr,
) -> None:
    if sinks_ptr is not None:
        total += tl.exp2(tl.load(sinks_ptr + heads).to(tl.float32) * LOG2_E - peak)
    dims = tl.arange(0, values.shape[1])[None, :]
    out = (values * tl.div_rn(1.0, total)).to(out_ptr.dtype.element_ty)
    tl.store(out_ptr + (tokens * HEADS + heads) * V_DIM + dims, out, live & (dims < V_DIM))


@triton.jit
def _park(scratch_ptr: tl.tensor, values: tl.tensor) -> None:
    """Store a tile for `_unpark`.

    MLA's goes in the order in which Hopper's threads hold it, so none swaps values.
    """
    if values.shape[0] == 64 and values.shape[1] == 512:
        values = values.reshape(4, 2, 8, 2, 32, 4, 2).permute(4, 3, 0, 2, 5, 1, 6)
    tl.store(scratch_ptr + tl.arange(0, values.numel), values.reshape(values.numel))


@triton.jit
def _unpark(
    scratch_ptr: tl.tensor, parked: tl.tensor, ROWS: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """Zeros if nothing is `parked`."""
    values = tl.load(scratch_ptr + tl.arange(0, ROWS * WIDTH), parked, 0.0)
    if ROWS == 64 and WIDTH == 512:
        values = values.reshape(32, 2, 4, 8, 4, 2, 2).permute(2, 5, 3, 1, 0, 4, 6)
    return values.reshape(ROWS, WIDTH)


@triton.jit(do_not_specialize=["jobs"])
def _attention_kernel(
    q_ptr: tl.tensor,
    q_rot_ptr: tl.tensor,
    k_ptr: tl.tensor,
    k_rot_ptr: tl.tensor,
    v_ptr: tl.tensor,
    sinks_ptr: tl.tensor,
    out_ptr: tl.tensor,
    values_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    table_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    bounds_ptr: tl.tensor,
    jobs: int,
    scale: float,
    table_stride: int,
    q_token: int,
    q_head: int,
    q_rot_token: int,
    q_rot_head: int,
    k_slot: int,
    k_head: int,
    k_rot_slot: int,
    v_slot: int,
    v_head: int,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    WINDOW: tl.constexpr,
    DIM: tl.constexpr,
    ROT_DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_ROT: tl.constexpr,
    BLOCK_V: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    SWAPPED: tl.constexpr,
    DECODES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    GROUP_TILES: tl.constexpr = (GROUP + TILE_HEADS - 1) // TILE_HEADS
    HEADS: tl.constexpr = KV_HEADS * GROUP
    first_row = tl.program_id(0).to(tl.int64) * BLOCK_M
    lanes = tl.arange(0, BLOCK_M)[:, None]
    scratch_ptr = values_ptr + first_row * BLOCK_V
    stats_ptrs = stats_ptr + 2 * (first_row + lanes)
    await_inputs(PDL)
    for job in range(tl.program_id(0), jobs, tl.num_programs(0)):
        part = parts_ptr + job // (KV_HEADS * GROUP_TILES) * 8  # plan.py lists the columns
        first_token = tl.load(part).to(tl.int64)
        count = tl.load(part + 1)
        first_position = tl.load(part + 2)
        slots_ptr = table_ptr + tl.load(part + 3).to(tl.int64) * table_stride
        first_key = tl.load(part + 4)
        stop = tl.load(part + 5)
        segment = tl.load(part + 6)
        is_partial = tl.load(part + 7) > 0

        kv_head = job // GROUP_TILES % KV_HEADS
        steps = lanes // TILE_HEADS
        members = job % GROUP_TILES * TILE_HEADS + lanes % TILE_HEADS
        live = (steps < count) & (members < GROUP)  # spare rows repeat a real one
        steps = tl.minimum(steps, tl.maximum(count - 1, 0))
        heads = kv_head * GROUP + tl.minimum(members, GROUP - 1)
        tokens = first_token + steps
        positions = first_position + steps
        q = _load_rows(q_ptr + tokens * q_token + heads * q_head, DIM, BLOCK_D)
        if q_rot_ptr is not None:
            q_rot = _load_rows(
                q_rot_ptr + tokens * q_rot_token + heads * q_rot_head, ROT_DIM, BLOCK_ROT
            )
        # Wide enough for the instruction that the values get.
        ONES: tl.constexpr = 64 if SWAPPED else 16
        ones = tl.full((BLOCK_N, ONES), 1.0, tl.float32).to(q.dtype)

        start = first_key
        top = tl.full((BLOCK_M, 1), NO_PEAK, tl.float32)
        total = tl.zeros((BLOCK_M, 1), tl.float32)
        folded = tl.zeros((BLOCK_M, BLOCK_V), tl.float32)
        while start < stop:
            segment += 1
            end = tl.minimum(tl.load(bounds_ptr + segment), stop)
            peak = tl.full((BLOCK_M,), NO_PEAK, tl.float32)
            totals = tl.zeros((BLOCK_M, ONES), tl.float32)
            values = tl.zeros((BLOCK_M, BLOCK_V), tl.float32)
            for block in range(start, end, BLOCK_N):
                keys = block + tl.arange(0, BLOCK_N)
                slots = tl.load(slots_ptr + tl.minimum(keys, end - 1)).to(tl.int64)
                k = _load_rows((k_ptr + slots * k_slot + kv_head * k_head)[:, None], DIM, BLOCK_D)
                # When a product visibly feeds another, the compiler has every group of warps repeat
                # it. Hence the separate accumulators here, and the branch around the mask.
                zeros = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
                scores = swappable_dot(q, tl.trans(k), zeros, SWAPPED) * scale
                if q_rot_ptr is not None:
                    k_rot = _load_rows(
                        (k_rot_ptr + slots * k_rot_slot)[:, None], ROT_DIM, BLOCK_ROT
                    )
                    scores += swappable_dot(q_rot, tl.trans(k_rot), zeros, SWAPPED) * scale
                if block + BLOCK_N > first_position + 1:
                    scores = tl.where(keys[None, :] <= positions, scores, float("-inf"))
                if WINDOW:
                    scores = tl.where(keys[None, :] > positions - WINDOW, scores, float("-inf"))
                new_peak = tl.maximum(peak, tl.max(scores, 1))
                decay = tl.exp2(peak - new_peak)[:, None]
                weights = tl.exp2(scores - new_peak[:, None]).to(q.dtype)
                v = k
                if v_ptr is not None:
                    v = _load_rows(
                        (v_ptr + slots * v_slot + kv_head * v_head)[:, None], V_DIM, BLOCK_V
                    )
                values = swappable_dot(weights, v, values * decay, SWAPPED)
                totals = swappable_dot(weights, ones, totals * decay, SWAPPED)
                peak = new_peak

            own_peak = peak[:, None]
            own_total = tl.max(totals, 1)[:, None]
            # Through memory, or the compiler would move all values into the layout of the scores.
            if BLOCK_M > 16:
                tl.debug_barrier()
                tl.store(stats_ptrs, own_peak)
                tl.store(stats_ptrs + 1, own_total)
            tl.debug_barrier()
            if BLOCK_M > 16:
                own_peak = tl.load(stats_ptrs)
                own_total = tl.load(stats_ptrs + 1)
            # Registers hold one accumulator only,
            # so the values folded so far wait in scratch memory.
            top, total, left, right = _fold_factors(top, total, own_peak, own_total)
            # first: a barrier after the load would spill all that it loads.
            left = tl.broadcast_to(left, values.shape)
            folded = values * right + left * _unpark(
                scratch_ptr, start > first_key, BLOCK_M, BLOCK_V
            )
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
    values_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    sinks_ptr: tl.tensor,
    out_ptr: tl.tensor,
    merges_ptr: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    V_DIM: tl.constexpr,
    BLOCK_V: tl.constexpr,
    BLOCK_M: tl.constexpr,
    UNROLLED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    GROUP_TILES: tl.constexpr = (GROUP + TILE_HEADS - 1) // TILE_HEADS
    PART_ROWS: tl.constexpr = KV_HEADS * GROUP_TILES * BLOCK_M
    merge = merges_ptr + tl.program_id(0) * 3
    head = tl.program_id(1) + tl.zeros((1, 1), tl.int32)
    await_inputs(PDL)
    token = tl.load(merge).to(tl.int64)
    first = tl.load(merge + 1).to(tl.int64)
    count = tl.load(merge + 2)
    if count < 2:  # a token's only part wrote the output itself
        return
    tile = head // GROUP * GROUP_TILES + head % GROUP // TILE_HEADS
    live = head >= 0
    row = first * PART_ROWS + tile * BLOCK_M + head % GROUP % TILE_HEADS
    peak, total, values = _load_state(values_ptr, stats_ptr, row, live, BLOCK_V)
    for start in range(1, count, UNROLLED):
        states = ()  # type: tuple
        for step in tl.static_range(UNROLLED):
            at = row + (start + step) * PART_ROWS
            states += (_load_state(values_ptr, stats_ptr, at, start + step < count, BLOCK_V),)
        for step in tl.static_range(UNROLLED):
            peak, total, values = fold(peak, total, values, *states[step])
    _store_output(
        out_ptr, sinks_ptr, token, head, live, peak, total, values, KV_HEADS * GROUP, V_DIM
    )


def unrolled_segments(rows: int) -> int:
    """How many segments a merge loads at once.

    Few (token, head) rows wait for memory; many pay for empty folds.
    """
    return 16 if rows <= 256 else 4


def attend(
    operands: Operands,
    out: Tensor,
    table: Tensor,
    bounds: Tensor,
    parts: Tensor,
    merges: Tensor | None,
    tile: AttentionTile,
) -> None:
    """Write the rows of out [tokens, heads, v_dim] that `parts` cover.

    `table` maps (row, position) to a slot.
    """
    q, k, v, scale, q_rot, k_rot, window, sinks, *_ = operands
    _, heads, dim = q.shape
    _, kv_heads, v_dim = v.shape
    group = heads // kv_heads
    block_v = power_of_two(v_dim, 16)
    jobs = len(parts) * kv_heads * ceil_div(group, tile.heads(group))
    programs = min(jobs, tile.programs_per_processor * chip_of(q.device).processors or jobs)
    values, stats = (
        q.new_empty(programs * tile.rows, width, dtype=torch.float32) for width in (block_v, 2)
    )
    rot_dim, q_rot_strides = (0, (0, 0)) if q_rot is None else (q_rot.shape[2], q_rot.stride()[:2])
    launch(
        _attention_kernel,
        (programs,),
        q,
        q_rot,
        k,
        k_rot,
        None if v is k else v,
        sinks,
        out,
        values,
        stats,
        table,
        parts,
        bounds,
        jobs,
        scale * LOG2_E.value,
        table.stride(0),
        *q.stride()[:2],
        *q_rot_strides,
        *k.stride()[:2],
        0 if k_rot is None else k_rot.stride(0),
        *v.stride()[:2],
        kv_heads,
        group,
        tile.heads(group),
        window,
        dim,
        rot_dim,
        v_dim,
        power_of_two(dim, 16),
        power_of_two(rot_dim, 16),
        block_v,
        tile.rows,
        tile.keys,
        tile.swapped,
        not tile.programs_per_processor,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    if merges is not None:
        launch(
            _merge_kernel,
            (len(merges), heads),
            values,
            stats,
            sinks,
            out,
            merges,
            kv_heads,
            group,
            tile.heads(group),
            v_dim,
            block_v,
            tile.rows,
            unrolled_segments(len(merges) * heads),
            # Or the assembler aims at 32, and waits for each load.
            num_warps=max(block_v // 128, 1),
            maxnreg=128,
        )
