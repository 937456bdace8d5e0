"""MLA prefill. A program takes 64 rows of queries through all their keys, and folds the segments.

One group of warps holds the queries in registers, which spares shared memory half of a score's
reads. It scores the keys, and weighs a quarter of the values' columns. A second group weighs the
rest. A block's values follow the next block's scores, so the tensor cores work during the softmax.

Reduction order: that of `softmax.py` in a segment, and of `prefill_fold.py` between segments.
"""

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from ..attention.plan import BLOCK_KEYS
from ..formats import Operands
from ..launch import chip_of, launch, power_of_two
from ..primitives import await_inputs
from .prefill_fold import BY_ROWS, Results, fold_segments, keep_segment
from .prefill_ring import (
    HALF,
    QUARTER,
    ROWS,
    Ring,
    Tiles,
    after,
    at,
    load,
    new_ring,
    publish,
    quarter,
    signal,
    wait,
)
from .rounding import rounded
from .softmax import (
    CHUNK,
    DIM,
    KEYS,
    SEGMENT,
    base_two,
    empty_state,
    finish,
    flushed_product,
    weigh,
)

SCORES = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BLOCK_KEYS, 16]))
NARROW = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, QUARTER.value, 16]))
WIDE = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, HALF.value, 16]))


@gluon.jit
def _scaled(values: gl.tensor, factors: gl.tensor) -> gl.tensor:
    factors = gl.convert_layout(factors, gl.SliceLayout(1, values.type.layout), assert_trivial=True)
    return flushed_product(values, factors[:, None])


@gluon.jit
def _take_queries(ring: Ring, item: gl.tensor, q_rot: gl.shared_memory_descriptor) -> gl.tuple:
    """The rotary part, for which the registers have no room, and each half of the rest."""
    wait(ring.loaded[0], item)
    wait(ring.loaded[1], item)
    q_rot.store(at(ring.rotary, item).load(BY_ROWS))
    left = at(ring.halves[0], item).load(gl.DotOperandLayout(0, SCORES, 2))
    right = at(ring.halves[1], item).load(gl.DotOperandLayout(0, SCORES, 2))
    publish(ring.free, item)
    mbarrier.arrive(at(ring.scored, item))
    mbarrier.arrive(at(ring.due, item))
    return q_rot, left, right


@gluon.jit
def _start_scores(ring: Ring, item: gl.tensor, q: gl.tuple) -> gl.tensor:
    wait(ring.loaded[0], item)
    scores = gl.zeros([ROWS, KEYS], gl.float32, SCORES)
    k_rot = at(ring.rotary, item).permute((1, 0))
    scores = warpgroup_mma(q[0], k_rot, scores, use_acc=False, is_async=True)
    return warpgroup_mma(q[1], at(ring.halves[0], item).permute((1, 0)), scores, is_async=True)


@gluon.jit
def _continue_scores(ring: Ring, item: gl.tensor, q: gl.tuple, scores: gl.tensor) -> gl.tensor:
    wait(ring.loaded[1], item)
    return warpgroup_mma(q[2], at(ring.halves[1], item).permute((1, 0)), scores, is_async=True)


@gluon.jit
def _share_weights(
    ring: Ring,
    item: gl.tensor,
    scores: gl.tensor,
    peak: gl.tensor,
    sums: gl.tensor,
    scale: gl.tensor,
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    weights, decay, peak, sums = weigh(scores.permute(1, 0), peak, sums, scale)
    gl.thread_barrier()
    at(ring.rotary, item).store(rounded(weights.permute(1, 0), ring.rotary.dtype))
    at(ring.decays, item).store(decay)
    publish(ring.scored, item)
    return decay, peak, sums


@gluon.jit
def _score_segment(
    ring: Ring, item: gl.tensor, q: gl.tuple, count: gl.tensor, heads: gl.tensor, scale: gl.tensor
) -> gl.tensor:
    """Returns its final item. The first token sees `count` keys from the segment's start on."""
    item = after(item)
    last = (gl.minimum(count, SEGMENT) - 1) // KEYS
    scores = _continue_scores(ring, item, q, _start_scores(ring, item, q))
    scores = warpgroup_mma_wait(0, deps=[scores])
    tokens = gl.arange(0, ROWS, gl.SliceLayout(1, SCORES))[:, None] // heads
    keys = gl.arange(0, KEYS, gl.SliceLayout(0, SCORES))[None, :]
    scores = gl.where(keys < count - last * KEYS + tokens, scores, float("-inf"))
    by_key: gl.constexpr = scores.permute(1, 0).type.layout
    peak, sums = empty_state(ROWS, by_key)
    decay, peak, sums = _share_weights(ring, item, scores, peak, sums, scale)
    values = gl.zeros([ROWS, QUARTER], gl.float32, NARROW)
    for _ in range(last):
        before = item
        item = after(item)
        scoring = _start_scores(ring, item, q)
        values = _scaled(values, decay)
        scoring = _continue_scores(ring, item, q, scoring)
        v = quarter(ring, before, 0)
        weighing = warpgroup_mma(at(ring.rotary, before), v, values, is_async=True)
        own = warpgroup_mma_wait(1, deps=[scoring])
        mbarrier.arrive(at(ring.due, before))
        decay, peak, sums = _share_weights(ring, item, own, peak, sums, scale)
        values = warpgroup_mma_wait(0, deps=[weighing])
        signal(ring.free, before)

    inverse_total, lse = finish(peak, sums, scale, by_key)
    at(ring.inverse_totals, item).store(inverse_total)
    at(ring.lses, item).store(lse)
    signal(ring.due, item)
    values = warpgroup_mma(at(ring.rotary, item), quarter(ring, item, 0), _scaled(values, decay))
    gl.thread_barrier()
    quarter(ring, item, 0).store(rounded(_scaled(values, inverse_total), ring.rotary.dtype))
    return item


@gluon.jit
def _score(
    ring: Ring,
    tiles: Tiles,
    results: Results,
    q_rot: gl.shared_memory_descriptor,
    heads: gl.tensor,
    scale: gl.tensor,
) -> None:
    item = gl.to_tensor(0)
    for tile in range(gl.program_id(0), tiles.number, gl.num_programs(0)):
        count = gl.load(tiles.ptr + 4 * tile + 3)
        q = _take_queries(ring, item, q_rot)
        for start in range((count - 1) // SEGMENT * SEGMENT, -1, -SEGMENT):
            item = _score_segment(ring, item, q, count - start, heads, scale)
            if start > 0:
                keep_segment(ring, item, results, start, 0)
        fold_segments(ring, item, results, tiles.ptr + 4 * tile, 0)
        item = after(item)


@gluon.jit
def _weigh_segment(ring: Ring, item: gl.tensor, count: gl.tensor) -> gl.tensor:
    """Returns its final item."""
    by_row: gl.constexpr = gl.SliceLayout(1, WIDE)
    narrow = gl.zeros([ROWS, QUARTER], gl.float32, NARROW)
    wide = gl.zeros([ROWS, HALF], gl.float32, WIDE)
    for left in range(gl.minimum(count, SEGMENT), 0, -KEYS):
        item = after(item)
        wait(ring.scored, item)
        decay = at(ring.decays, item).load(by_row)
        narrow = _scaled(narrow, decay)
        wide = _scaled(wide, decay)
        wait(ring.due, item)
        weights = at(ring.rotary, item)
        first = warpgroup_mma(weights, quarter(ring, item, 1), narrow, is_async=True)
        second = warpgroup_mma(weights, at(ring.halves[1], item), wide, is_async=True)
        narrow, wide = warpgroup_mma_wait(0, deps=[first, second])
        gl.thread_barrier()
        mbarrier.arrive(at(ring.free, item), pred=left > KEYS)
    inverse_total = at(ring.inverse_totals, item).load(by_row)
    quarter(ring, item, 1).store(rounded(_scaled(narrow, inverse_total), ring.rotary.dtype))
    at(ring.halves[1], item).store(rounded(_scaled(wide, inverse_total), ring.rotary.dtype))
    return item


@gluon.jit
def _weigh(ring: Ring, tiles: Tiles, results: Results) -> None:
    item = gl.to_tensor(0)
    for tile in range(gl.program_id(0), tiles.number, gl.num_programs(0)):
        count = gl.load(tiles.ptr + 4 * tile + 3)
        wait(ring.due, item)  # the queries, which only pass by
        signal(ring.free, item)
        for start in range((count - 1) // SEGMENT * SEGMENT, -1, -SEGMENT):
            item = _weigh_segment(ring, item, count - start)
            if start > 0:
                keep_segment(ring, item, results, start, 1)
        fold_segments(ring, item, results, tiles.ptr + 4 * tile, 1)
        item = after(item)


@gluon.jit(do_not_specialize=["tile_count", "most_kept", "heads"])
def _prefill_kernel(
    q: gl.tensor,
    q_rot: gl.tensor,
    k: gl.tensor,
    k_rot: gl.tensor,
    tiles_ptr: gl.tensor,
    out_ptr: gl.tensor,
    kept_ptr: gl.tensor,
    kept_lse_ptr: gl.tensor,
    tile_count: int,
    most_kept: int,
    heads: int,
    scale: float,
    PDL: gl.constexpr,
) -> None:
    own_q_rot = gl.allocate_shared_memory(q_rot.dtype, [ROWS, CHUNK], q_rot.layout)
    ring = new_ring(k, k_rot)
    tiles = Tiles(tiles_ptr, tile_count)
    results = Results(
        out_ptr,
        kept_ptr + gl.program_id(0).to(gl.int64) * most_kept * (ROWS * DIM),
        kept_lse_ptr + gl.program_id(0) * most_kept * (2 * ROWS),
    )
    await_inputs(PDL)
    gl.warp_specialize(
        [
            (_score, (ring, tiles, results, own_q_rot, heads, scale)),
            (_weigh, (ring, tiles, results)),
            (load, (ring, tiles, q, q_rot, k, k_rot)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[224, 24],
    )


def _in_boxes(matrix: Tensor, columns: int) -> TensorDescriptor:
    layout = gl.NVMMASharedLayout(128, element_bitwidth=16, rank=2)
    return TensorDescriptor.from_tensor(matrix, [BLOCK_KEYS, columns], layout)


def prefill(operands: Operands, keys: Tensor, tiles: Tensor, most_kept: int, out: Tensor) -> Tensor:
    """Fill the contiguous `out`, from the `keys` that `gather_latents` made.

    A row is a token's head. A row of `tiles` is (first row, rows, first key, keys that the first
    token sees). A tile's tokens end in one block, and have at most `most_kept` + 1 segments.
    """
    q = operands.q
    if operands.q_rot is None:
        raise ValueError("this kernel takes only latent attention")
    _, heads, dim = q.shape
    programs = min(len(tiles), chip_of(q.device).processors)
    most_kept = power_of_two(max(most_kept, 1))  # rounded, as the copy of the keys is
    kept = q.new_empty(programs, most_kept, ROWS.value, dim)
    kept_lse = q.new_empty(programs, most_kept, 2, ROWS.value, dtype=torch.float32)
    launch(
        _prefill_kernel,
        (programs,),
        _in_boxes(q.flatten(0, 1), HALF.value),
        _in_boxes(operands.q_rot.flatten(0, 1), CHUNK.value),
        _in_boxes(keys[:, :dim], HALF.value),
        _in_boxes(keys[:, dim:], CHUNK.value),
        *(tiles, out, kept, kept_lse, len(tiles), most_kept, heads),
        scale=base_two(operands.scale),
        num_warps=4,
        maxnreg=168,
    )
    return out
