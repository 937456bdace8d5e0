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
from ..compressed_format import E4M3, CompressedLayer, Compression, Entries, Places
from ..launch import launch, power_of_two
from ..primitives import await_inputs
from .rows import (
    OWN_PAGE,
    PLACE_FIELDS,
    POSITION,
    RUN_START,
    RUN_STOP,
    TABLE_ROW,
    hadamard,
    rotated,
    rounded,
    unit_rows,
    window_page,
)
from .stored import key_arguments, write_key

SHORT_RUN = tl.constexpr(compressed_format.SHORT_RUN)
LOADED_AHEAD = 16  # tokens of a group. It moves no bit, nor do the warps
WARPS = 4


@triton.jit
def _normalized(x: tl.tensor, norm_ptr: tl.tensor, eps: float, DIM: tl.constexpr) -> tl.tensor:
    """A row [1, columns] in float32, which is rounded before and after its norm."""
    dtype: tl.constexpr = norm_ptr.dtype.element_ty
    dims = tl.arange(0, x.shape[1])[None, :]
    weight = tl.load(norm_ptr + dims, dims < DIM, 0.0).to(tl.float32)
    return rounded(unit_rows(rounded(x, dtype), eps, DIM) * weight, dtype)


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
    x = rotated(_normalized(x, norm_ptr, eps, DIM), angles_ptr, position, DIM, ROPE)
    return rounded(x, norm_ptr.dtype.element_ty)


@triton.jit
def _kept_row(
    place: tl.tensor, position: tl.tensor, window_pages: int, SIZES: tl.constexpr
) -> tl.tensor:
    """The last EDGE tokens of a page keep their inputs with its window page."""
    PAGE: tl.constexpr = SIZES[0]
    EDGE: tl.constexpr = SIZES[1]
    RING: tl.constexpr = SIZES[2]
    in_edge = position % PAGE - (PAGE - EDGE)
    in_ring = window_pages * EDGE + tl.load(place + TABLE_ROW) * RING + position % RING
    page = window_page(place, position, tl.load(place + POSITION), PAGE)
    return tl.where(in_edge >= 0, page * EDGE + in_edge, in_ring).to(tl.int64)


@triton.jit(do_not_specialize=["window_pages"])
def _store_kernel(
    places_ptr: tl.tensor,
    key_ptr: tl.tensor,  # None for the late pass
    key_stride: int,
    norm_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    rotary_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    LAYOUT: tl.constexpr,
    angles_ptr: tl.tensor,
    inputs_ptr: tl.tensor,
    kept_ptr: tl.tensor,
    window_pages: int,
    eps: float,
    ROPE: tl.constexpr,
    BLOCK: tl.constexpr,
    SIZES: tl.constexpr,
    BY_TOKEN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    PAGE: tl.constexpr = SIZES[0]
    EDGE: tl.constexpr = SIZES[1]
    RING: tl.constexpr = SIZES[2]
    INPUTS: tl.constexpr = SIZES[3]
    KEPT: tl.constexpr = SIZES[4]
    token = tl.program_id(0).to(tl.int64)
    place = places_ptr + token * PLACE_FIELDS
    position = tl.load(place + POSITION)
    if key_ptr is not None:  # noqa: SIM102
        if tl.program_id(1) == 0:
            DIM: tl.constexpr = LAYOUT[1]
            dims = tl.arange(0, BLOCK)[None, :]
            key = tl.load(key_ptr + token * key_stride + dims, dims < DIM, 0.0).to(tl.float32)
            key = _finished(key, norm_ptr, angles_ptr, position, eps, DIM, ROPE)
            row = token if BY_TOKEN else tl.load(place + OWN_PAGE) * PAGE + position % PAGE
            write_key(key, row, (codes_ptr, rotary_ptr, scales_ptr), LAYOUT)
            return
    if kept_ptr is not None:
        stop = tl.load(place + RUN_STOP)
        if key_ptr is None:
            is_kept = stop - position <= RING
        else:
            is_short = stop - tl.load(place + RUN_START) <= SHORT_RUN
            is_kept = is_short | (position % PAGE >= PAGE - EDGE)
        if is_kept:
            kept_ptr += _kept_row(place, position, window_pages, SIZES) * KEPT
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
    EDGE: tl.constexpr = SIZES[1]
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
            kept_row = _kept_row(place, tl.maximum(position, 0), window_pages, SIZES)
            fresh = inputs_ptr + (position - last) * INPUTS
            source = tl.where(position >= run_start, fresh, kept_ptr + kept_row * KEPT)
            columns = step // RATIO * DIM + dims  # the earlier group has the first half
            gate = tl.load(source + WIDTH + columns, live, float("-inf"))
            if bias_ptr is not None:
                gate += tl.load(bias_ptr + step % RATIO * WIDTH + columns, dims < DIM, 0.0)
            values += (tl.load(source + columns, live, 0.0),)
            gates += (gate,)
        for ahead in tl.static_range(AHEAD):
            new_peak = tl.maximum(peak, gates[ahead])
            earlier = tl.exp(peak - new_peak)
            weight = tl.exp(gates[ahead] - new_peak)
            total = total * earlier + weight
            pooled = pooled * earlier + values[ahead] * weight
            peak = new_peak
    return tl.div_rn(pooled, tl.where(dims < DIM, total, 1.0))


@triton.jit
def _entry_of(
    place: tl.tensor, table_ptr: tl.tensor, table_stride: int, RATIO: tl.constexpr
) -> tl.tensor:
    """The entry of the group that ends with the token at `place`."""
    table_ptr += tl.load(place + TABLE_ROW).to(tl.int64) * table_stride
    return tl.load(table_ptr + tl.load(place + POSITION)) // RATIO


@triton.jit(do_not_specialize=["window_pages", "table_stride"])
def _compress_kernel(
    places_ptr: tl.tensor,
    table_ptr: tl.tensor,
    table_stride: int,
    bias_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    index_bias_ptr: tl.tensor,
    index_norm_ptr: tl.tensor,
    latents_ptr: tl.tensor,
    index_ptr: tl.tensor,
    index_rotary_ptr: tl.tensor,
    index_scales_ptr: tl.tensor,
    INDEX_LAYOUT: tl.constexpr,
    codes_ptr: tl.tensor,
    rotary_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    LAYOUT: tl.constexpr,
    angles_ptr: tl.tensor,
    inputs_ptr: tl.tensor,
    kept_ptr: tl.tensor,
    window_pages: int,
    eps: float,
    ROPE: tl.constexpr,
    BLOCK: tl.constexpr,
    SIZES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    dtype: tl.constexpr = norm_ptr.dtype.element_ty
    DIM: tl.constexpr = LAYOUT[1]
    RATIO: tl.constexpr = SIZES[5]
    token = tl.program_id(0).to(tl.int64)
    place = places_ptr + token * PLACE_FIELDS
    dims = tl.arange(0, BLOCK)[None, :]
    start = tl.load(place + POSITION) + 1 - RATIO
    if (start + RATIO) % RATIO != 0:
        if latents_ptr is not None:
            tl.store(latents_ptr + token * DIM + dims, 0.0, dims < DIM)
        return
    entry = _entry_of(place, table_ptr, table_stride, RATIO)
    inputs_ptr += token * SIZES[3]
    if tl.program_id(1) == 0:
        if RATIO == 1:
            key = tl.load(inputs_ptr + dims, dims < DIM, 0.0)
        else:
            key = _pooled(place, inputs_ptr, kept_ptr, bias_ptr, window_pages, DIM, BLOCK, SIZES)
        key = _normalized(key, norm_ptr, eps, DIM)
        if latents_ptr is not None:
            tl.store(latents_ptr + token * DIM + dims, key, dims < DIM)
        key = rounded(rotated(key, angles_ptr, start, DIM, ROPE), dtype)
        write_key(key, entry, (codes_ptr, rotary_ptr, scales_ptr), LAYOUT)
    elif index_norm_ptr is not None:
        INDEX_DIM: tl.constexpr = INDEX_LAYOUT[1]
        WIDTH: tl.constexpr = triton.next_power_of_2(INDEX_DIM)
        own_inputs = inputs_ptr + 4 * DIM
        own_kept = kept_ptr + 4 * DIM
        x = _pooled(
            place, own_inputs, own_kept, index_bias_ptr, window_pages, INDEX_DIM, WIDTH, SIZES
        )
        x = _finished(x, index_norm_ptr, angles_ptr, start, eps, INDEX_DIM, ROPE)
        if index_scales_ptr is not None:
            x = rounded(hadamard(x), dtype)
        write_key(x, entry, (index_ptr, index_rotary_ptr, index_scales_ptr), INDEX_LAYOUT)


@triton.jit(do_not_specialize=["table_stride"])
def _store_index_kernel(
    places_ptr: tl.tensor,
    table_ptr: tl.tensor,
    table_stride: int,
    key_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    rotary_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    LAYOUT: tl.constexpr,
    angles_ptr: tl.tensor,
    eps: float,
    ROPE: tl.constexpr,
    RATIO: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    DIM: tl.constexpr = LAYOUT[1]
    token = tl.program_id(0).to(tl.int64)
    place = places_ptr + token * PLACE_FIELDS
    stop = tl.load(place + POSITION) + 1
    if stop % RATIO == 0:
        dims = tl.arange(0, BLOCK)[None, :]
        key = tl.load(key_ptr + token * DIM + dims, dims < DIM, 0.0).to(tl.float32)
        key = _finished(key, norm_ptr, angles_ptr, stop - RATIO, eps, DIM, ROPE)
        entry = _entry_of(place, table_ptr, table_stride, RATIO)
        write_key(key, entry, (codes_ptr, rotary_ptr, scales_ptr), LAYOUT)


def _shared_arguments(layer: CompressedLayer) -> tuple[Any, ...]:
    """The arguments from `angles_ptr` to SIZES, which the first two kernels share."""
    inputs = None
    kept = None
    sizes = (layer.page, 0, 0, 0, 0, 0, 0)  # PAGE, EDGE, RING, INPUTS, KEPT, RATIO, AHEAD
    if compression := layer.compression:
        ratio, inputs, kept, *_ = compression
        edge = ratio * compression.overlaps
        ahead = min((ratio + edge) & -(ratio + edge), LOADED_AHEAD)
        widths = (inputs.stride(0), 0 if kept is None else kept.shape[1])
        sizes = (layer.page, edge, compression.ring, *widths, ratio, ahead)
    block = power_of_two(layer.keys.dim, E4M3.run)
    return layer.angles, inputs, kept, layer.window_pages, layer.eps, layer.rope_dim, block, sizes


def store_keys(key: Tensor, layer: CompressedLayer, places: Places) -> None:
    """Write key [tokens, dim], normalized and rotated, to the window pages or a draft block.

    Keep the inputs that can overwrite none which `compress` will read: a short run's, and those
    that go with a window page. A later request of the same step may resume from the latter.
    """
    target = cast(Entries, layer.entries).keys if layer.is_draft_block else layer.keys
    launch(
        _store_kernel,
        (len(key), 2 if layer.compression else 1),
        *(places.tokens, key, key.stride(0), layer.key_norm),
        *key_arguments(target),
        *_shared_arguments(layer),
        layer.is_draft_block,
        num_warps=WARPS,
    )


def keep_inputs(layer: CompressedLayer, places: Places) -> None:
    """After `compress`, keep the last inputs of the long runs."""
    arguments = (None, 0, None, *key_arguments(None), *_shared_arguments(layer), False)
    launch(_store_kernel, (len(places.tokens), 1), places.tokens, *arguments, num_warps=WARPS)


def compress(layer: CompressedLayer, places: Places, latents: Tensor | None = None) -> None:
    """Write the entry of each group that ends in this step, and in V4 its index key too.

    `latents` [tokens, dim] gets each entry before RoPE, in the row of its last token.
    """
    compression = cast(Compression, layer.compression)
    entries = cast(Entries, layer.entries)
    index = compression.indexer
    launch(
        _compress_kernel,
        (len(places.tokens), 2 if index else 1),
        *(places.tokens, places.table, places.table.stride(0)),
        *compression.keys,
        *(index or (None, None)),
        latents,
        *key_arguments(entries.index_keys if index else None),
        *key_arguments(entries.keys),
        *_shared_arguments(layer),
        num_warps=WARPS,
    )


def store_index_keys(key: Tensor, norm: Tensor, layer: CompressedLayer, places: Places) -> None:
    """Write V4.1's index keys, from the rows of the contiguous `key` in which a group ends."""
    entries = cast(Entries, layer.entries)
    launch(
        _store_index_kernel,
        (len(key),),
        *(places.tokens, places.table, places.table.stride(0), key, norm),
        *key_arguments(entries.index_keys),
        *(layer.angles, layer.eps, layer.rope_dim, entries.ratio, power_of_two(len(norm))),
        num_warps=1,
    )
