"""Writes the cache: the window's keys, the groups' inputs, and the entries pooled from them.

Reduction order: one program makes an entry, when its group's last token is in the step. Each column
runs an online softmax over the tokens, from the first to the last. Their float32 inputs are the
same whether they come from this step or were kept. The norms' sums are `row_sums`.
"""

from typing import Any, cast

import triton
import triton.language as tl
from torch import Tensor

from .. import compressed_format
from ..compressed_format import E4M3, CompressedLayer, Compression, Places
from ..launch import launch, power_of_two
from ..primitives import await_inputs
from .rows import (
    FP4,
    FP4_RUN,
    FP8,
    FP8_RUN,
    OWN_PAGE,
    PLACE_FIELDS,
    POSITION,
    RUN_START,
    RUN_STOP,
    TABLE_ROW,
    encoded,
    hadamard,
    rotated,
    rounded,
    unit_rows,
    window_page,
)

SHORT_RUN = tl.constexpr(compressed_format.SHORT_RUN)
LOADED_AHEAD = 16  # tokens of a group. It moves no bit, nor do the warps
WARPS = 4


@triton.jit
def _finished(
    x: tl.tensor,
    norm_ptr: tl.tensor,
    angles_ptr: tl.tensor,
    position: tl.tensor,
    eps: float,
    DIM: tl.constexpr,
    ROPE: tl.constexpr,
) -> tl.tensor:
    """A key [1, columns], normalized and rotated."""
    dtype: tl.constexpr = norm_ptr.dtype.element_ty
    dims = tl.arange(0, x.shape[1])[None, :]
    x = unit_rows(x, eps, DIM) * tl.load(norm_ptr + dims, dims < DIM, 0.0).to(tl.float32)
    return rounded(rotated(rounded(x, dtype), angles_ptr, position, DIM, ROPE), dtype)


@triton.jit
def _write_key(
    key: tl.tensor,
    row: tl.tensor,
    plain_ptr: tl.tensor,
    rotary_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    DIM: tl.constexpr,
    ROPE: tl.constexpr,
    RUNS: tl.constexpr,
) -> None:
    PLAIN: tl.constexpr = DIM - ROPE
    runs = tl.arange(0, key.shape[1] // FP8_RUN)
    dims = runs[:, None] * FP8_RUN + tl.arange(0, FP8_RUN)[None, :]
    key = tl.reshape(key, dims.shape)
    row = row.to(tl.int64)
    tl.store(rotary_ptr + row * ROPE + (dims - PLAIN), key, (dims >= PLAIN) & (dims < DIM))
    if scales_ptr is None:
        tl.store(plain_ptr + row * PLAIN + dims, key, dims < PLAIN)
    else:
        codes, scales = encoded(tl.where(dims < PLAIN, key, 0.0), FP8)
        tl.store(plain_ptr + row * PLAIN + dims, codes, dims < PLAIN)
        tl.store(scales_ptr + row * RUNS + runs, scales, runs < RUNS)


@triton.jit
def _kept_row(
    place: tl.tensor,
    position: tl.tensor,
    window_pages: int,
    PAGE: tl.constexpr,
    EDGE: tl.constexpr,
    RING: tl.constexpr,
) -> tl.tensor:
    """The last EDGE tokens of a page keep their inputs with its window page."""
    in_edge = position % PAGE - (PAGE - EDGE)
    in_ring = window_pages * EDGE + tl.load(place + TABLE_ROW) * RING + position % RING
    row = tl.where(in_edge >= 0, window_page(place, position, PAGE) * EDGE + in_edge, in_ring)
    return row.to(tl.int64)


@triton.jit(do_not_specialize=["window_pages"])
def _store_kernel(
    places_ptr: tl.tensor,
    key_ptr: tl.tensor,  # None for the late pass
    key_stride: int,
    norm_ptr: tl.tensor,
    angles_ptr: tl.tensor,
    plain_ptr: tl.tensor,
    rotary_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    inputs_ptr: tl.tensor,
    kept_ptr: tl.tensor,
    window_pages: int,
    eps: float,
    DIM: tl.constexpr,
    ROPE: tl.constexpr,
    RUNS: tl.constexpr,
    BLOCK: tl.constexpr,
    PAGE: tl.constexpr,
    EDGE: tl.constexpr,
    RING: tl.constexpr,
    INPUTS: tl.constexpr,
    KEPT: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    token = tl.program_id(0).to(tl.int64)
    place = places_ptr + token * PLACE_FIELDS
    position = tl.load(place + POSITION)
    if key_ptr is not None:  # noqa: SIM102
        if tl.program_id(1) == 0:
            dims = tl.arange(0, BLOCK)[None, :]
            key = tl.load(key_ptr + token * key_stride + dims, dims < DIM, 0.0).to(tl.float32)
            key = _finished(key, norm_ptr, angles_ptr, position, eps, DIM, ROPE)
            row = tl.load(place + OWN_PAGE) * PAGE + position % PAGE
            _write_key(key, row, plain_ptr, rotary_ptr, scales_ptr, DIM, ROPE, RUNS)
            return
    if kept_ptr is not None:
        stop = tl.load(place + RUN_STOP)
        if key_ptr is None:
            is_kept = stop - position <= RING
        else:
            is_short = stop - tl.load(place + RUN_START) <= SHORT_RUN
            is_kept = is_short | (position % PAGE >= PAGE - EDGE)
        if is_kept:
            kept_ptr += _kept_row(place, position, window_pages, PAGE, EDGE, RING) * KEPT
            columns = tl.arange(0, triton.next_power_of_2(KEPT))
            inputs = tl.load(inputs_ptr + token * INPUTS + columns, columns < KEPT)
            tl.store(kept_ptr + columns, inputs, columns < KEPT)


@triton.jit
def _pooled(
    place: tl.tensor,
    inputs_ptr: tl.tensor,  # the token's own, at the compressor's first column; likewise the next
    kept_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    window_pages: int,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    SIZES: tl.constexpr,
) -> tl.tensor:
    PAGE: tl.constexpr = SIZES[0]
    EDGE: tl.constexpr = SIZES[1]
    RING: tl.constexpr = SIZES[2]
    INPUTS: tl.constexpr = SIZES[3]
    KEPT: tl.constexpr = SIZES[4]
    RATIO: tl.constexpr = SIZES[5]
    AHEAD: tl.constexpr = SIZES[6]
    REACH: tl.constexpr = RATIO + EDGE
    WIDTH: tl.constexpr = DIM * REACH // RATIO
    dims = tl.arange(0, BLOCK)[None, :]
    last = tl.load(place + POSITION)
    run_start = tl.load(place + RUN_START)
    peak = tl.full((1, BLOCK), -1e30, tl.float32)
    total = tl.zeros((1, BLOCK), tl.float32)
    pooled = tl.zeros((1, BLOCK), tl.float32)
    for first in range(0, REACH, AHEAD):
        values = ()  # type: tuple
        gates = ()  # type: tuple
        for ahead in tl.static_range(AHEAD):
            step = first + ahead
            position = last + 1 - REACH + step
            live = (position >= 0) & (dims < DIM)
            kept_row = _kept_row(place, tl.maximum(position, 0), window_pages, PAGE, EDGE, RING)
            fresh = inputs_ptr + (position - last) * INPUTS
            source = tl.where(position >= run_start, fresh, kept_ptr + kept_row * KEPT)
            columns = step // RATIO * DIM + dims  # the earlier group has the first half
            bias = tl.load(bias_ptr + step % RATIO * WIDTH + columns, dims < DIM, 0.0)
            values += (tl.load(source + columns, live, 0.0),)
            gates += (tl.load(source + WIDTH + columns, live, float("-inf")) + bias,)
        for ahead in tl.static_range(AHEAD):
            new_peak = tl.maximum(peak, gates[ahead])
            earlier = tl.exp(peak - new_peak)
            weight = tl.exp(gates[ahead] - new_peak)
            total = total * earlier + weight
            pooled = pooled * earlier + values[ahead] * weight
            peak = new_peak
    return tl.div_rn(pooled, tl.where(dims < DIM, total, 1.0))


@triton.jit(do_not_specialize=["window_pages", "table_stride"])
def _compress_kernel(
    places_ptr: tl.tensor,
    table_ptr: tl.tensor,
    table_stride: int,
    bias_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    index_bias_ptr: tl.tensor,
    index_norm_ptr: tl.tensor,
    index_ptr: tl.tensor,
    index_scales_ptr: tl.tensor,
    angles_ptr: tl.tensor,
    plain_ptr: tl.tensor,
    rotary_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    inputs_ptr: tl.tensor,
    kept_ptr: tl.tensor,
    window_pages: int,
    eps: float,
    DIM: tl.constexpr,
    ROPE: tl.constexpr,
    RUNS: tl.constexpr,
    BLOCK: tl.constexpr,
    PAGE: tl.constexpr,
    EDGE: tl.constexpr,
    RING: tl.constexpr,
    INPUTS: tl.constexpr,
    KEPT: tl.constexpr,
    RATIO: tl.constexpr,
    AHEAD: tl.constexpr,
    INDEX_DIM: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    token = tl.program_id(0).to(tl.int64)
    place = places_ptr + token * PLACE_FIELDS
    last = tl.load(place + POSITION)
    if last % RATIO != RATIO - 1:
        return
    dtype: tl.constexpr = norm_ptr.dtype.element_ty
    start = last + 1 - RATIO
    table_ptr += tl.load(place + TABLE_ROW).to(tl.int64) * table_stride
    entry = (tl.load(table_ptr + last) // RATIO).to(tl.int64)
    inputs_ptr += token * INPUTS
    SIZES: tl.constexpr = (PAGE, EDGE, RING, INPUTS, KEPT, RATIO, AHEAD)
    if tl.program_id(1) == 0:
        key = _pooled(place, inputs_ptr, kept_ptr, bias_ptr, window_pages, DIM, BLOCK, SIZES)
        key = _finished(rounded(key, dtype), norm_ptr, angles_ptr, start, eps, DIM, ROPE)
        row = window_pages * PAGE + entry
        _write_key(key, row, plain_ptr, rotary_ptr, scales_ptr, DIM, ROPE, RUNS)
    elif index_ptr is not None:
        WIDTH: tl.constexpr = triton.next_power_of_2(INDEX_DIM)
        own_inputs = inputs_ptr + 4 * DIM
        own_kept = kept_ptr + 4 * DIM
        x = _pooled(
            place, own_inputs, own_kept, index_bias_ptr, window_pages, INDEX_DIM, WIDTH, SIZES
        )
        x = _finished(rounded(x, dtype), index_norm_ptr, angles_ptr, start, eps, INDEX_DIM, ROPE)
        if index_scales_ptr is None:
            dims = tl.arange(0, WIDTH)[None, :]
            tl.store(index_ptr + entry * INDEX_DIM + dims, x, dims < INDEX_DIM)
        else:
            COUNT: tl.constexpr = WIDTH // FP4_RUN
            codes, scales = encoded(tl.reshape(rounded(hadamard(x), dtype), (COUNT, FP4_RUN)), FP4)
            low, high = tl.split(tl.reshape(codes, (WIDTH // 2, 2)))
            tl.store(index_ptr + entry * (WIDTH // 2) + tl.arange(0, WIDTH // 2), low | high << 4)
            tl.store(index_scales_ptr + entry * COUNT + tl.arange(0, COUNT), scales)


def _cache_arguments(layer: CompressedLayer) -> tuple[Any, ...]:
    """Both kernels', from `angles_ptr` to KEPT."""
    keys = layer.keys
    rope = keys.rotary.shape[1]
    dim = keys.plain.shape[1] + rope
    runs = 0 if keys.scales is None else keys.scales.shape[1]
    sizes = (
        layer.window_pages,
        layer.eps,
        dim,
        rope,
        runs,
        power_of_two(dim, E4M3.run),
        layer.page,
    )
    if layer.compression is None:
        return layer.angles, *keys, None, None, *sizes, 0, 0, 0, 0
    inputs, kept, *_ = compression = layer.compression
    edge = compression.ratio * compression.overlaps
    widths = (inputs.stride(0), kept.shape[1])
    return layer.angles, *keys, inputs, kept, *sizes, edge, compression.ring, *widths


def store_keys(key: Tensor, layer: CompressedLayer, places: Places) -> None:
    """Write key [tokens, dim], normalized and rotated, to the window pages.

    Keep the inputs that can overwrite none which `compress` will read: a short run's, and those
    that go with a window page. A later request of the same step may resume from the latter.
    """
    grid = (len(key), 2 if layer.compression else 1)
    arguments = (key, key.stride(0), layer.key_norm, *_cache_arguments(layer))
    launch(_store_kernel, grid, places.tokens, *arguments, num_warps=WARPS)


def keep_inputs(layer: CompressedLayer, places: Places) -> None:
    """After `compress`, keep the last inputs of the long runs."""
    arguments = (None, 0, None, *_cache_arguments(layer))
    launch(_store_kernel, (len(places.tokens), 1), places.tokens, *arguments, num_warps=WARPS)


def compress(layer: CompressedLayer, places: Places) -> None:
    """Write the entry, and the indexer's, of each group that ends in this step."""
    compression = cast(Compression, layer.compression)
    index = compression.indexer
    reach = compression.ratio * (1 + compression.overlaps)
    launch(
        _compress_kernel,
        (len(places.tokens), 2 if index else 1),
        places.tokens,
        places.table,
        places.table.stride(0),
        *compression.keys,
        *(index or (None, None)),
        *(layer.index_keys or (None, None)),
        *_cache_arguments(layer),
        compression.ratio,
        min(reach & -reach, LOADED_AHEAD),
        len(index.norm) if index else 0,
        num_warps=WARPS,
    )
