"""What the prefill does with each segment's rounded result, which lies in its last item's stage.

A tile's first segment is walked last, so the others are kept in memory until it is done. Group 0
has the first quarter of the columns, and group 1 the rest.

Reduction order: that of `attention/merge.py`.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..attention.paged import LOG2_E, NO_PEAK, fold
from .prefill_ring import QUARTER, ROWS, Ring, at, publish, quarter
from .rounding import rounded
from .softmax import DIM, SEGMENT

BY_ROWS = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))


class Results(NamedTuple):
    out_ptr: gl.tensor
    kept_ptr: gl.tensor  # this program's [later segments, ROWS, DIM]
    kept_lse_ptr: gl.tensor  # [later segments, groups, ROWS], so that no group waits for the other


@gluon.jit
def _cells(ptr: gl.tensor, index: gl.constexpr) -> gl.tensor:
    """Pointers to a quarter of the results [ROWS, DIM] at `ptr`."""
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, BY_ROWS))[:, None]
    columns = gl.arange(0, QUARTER, gl.SliceLayout(0, BY_ROWS))[None, :]
    # A thread's own address, plus constants. As one sum, each would take two registers.
    own = ptr + (rows % 16 * DIM + columns % 64)
    return own + (rows // 16 * (16 * DIM) + columns // 64 * 64 + index * QUARTER)


@gluon.jit
def keep_segment(
    ring: Ring, item: gl.tensor, results: Results, start: gl.tensor, GROUP: gl.constexpr
) -> None:
    place = start // SEGMENT - 1
    gl.thread_barrier()
    lse = at(ring.lses, item).load(gl.BlockedLayout([1], [32], [4], [0]))
    rows = gl.arange(0, ROWS, lse.type.layout)
    gl.store(results.kept_lse_ptr + (2 * place + GROUP) * ROWS + rows, lse)
    parts = ()  # type: tuple
    for index in gl.static_range(GROUP, 1 + 3 * GROUP):
        parts += (quarter(ring, item, index).load(BY_ROWS),)
    publish(ring.free, item)
    for index in gl.static_range(GROUP, 1 + 3 * GROUP):
        gl.store(_cells(results.kept_ptr + place * (ROWS * DIM), index), parts[index - GROUP])


@gluon.jit
def _kept(
    results: Results, place: gl.tensor, index: gl.constexpr, GROUP: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, BY_ROWS))[:, None]
    lse = gl.load(results.kept_lse_ptr + (2 * place + GROUP) * ROWS + rows)
    return lse, gl.load(_cells(results.kept_ptr + place * (ROWS * DIM), index))


@gluon.jit
def fold_segments(
    ring: Ring, item: gl.tensor, results: Results, tile_ptr: gl.tensor, GROUP: gl.constexpr
) -> None:
    out_ptr = results.out_ptr + gl.load(tile_ptr).to(gl.int64) * DIM
    live = gl.arange(0, ROWS, gl.SliceLayout(1, BY_ROWS))[:, None] < gl.load(tile_ptr + 1)
    later = (gl.load(tile_ptr + 3) - 1) // SEGMENT
    gl.thread_barrier()
    first_lse = at(ring.lses, item).load(gl.SliceLayout(1, BY_ROWS))[:, None]
    for index in gl.static_range(GROUP, 1 + 3 * GROUP):
        first = quarter(ring, item, index).load(BY_ROWS).to(gl.float32)
        peak = gl.full_like(first_lse, NO_PEAK)
        total = gl.zeros_like(first_lse)
        values = gl.zeros_like(first)
        peak, total, values = fold(peak, total, values, first_lse * LOG2_E, 1.0, first)
        lse, part = _kept(results, 0, index, GROUP)
        for place in range(1, later + 1):
            following = _kept(results, gl.minimum(place, later - 1), index, GROUP)
            peak, total, values = fold(peak, total, values, lse * LOG2_E, 1.0, part.to(gl.float32))
            lse, part = following
        values *= gl.div_rn(gl.full_like(total, 1.0), total)
        gl.store(_cells(out_ptr, index), rounded(values, part.dtype), live)
    publish(ring.free, item)
