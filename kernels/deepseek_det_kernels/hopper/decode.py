"""MLA decode with a processor for each segment and tile of heads.

FA3 pads the heads to 64 rows, which makes a segment's walk slow however few they are. Here three
groups of warps pass each block of keys along a ring: one copies it, one scores it, and one weighs
its values.

Reduction order: that of `softmax.py`.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ..attention.merge import Partial
from ..attention.plan import TILE_HEADS
from ..formats import Operands
from ..launch import ceil_div, launch
from ..primitives import await_inputs
from .softmax import (
    CHUNK,
    CHUNKS,
    DIM,
    HEAD_SIDE,
    KEYS,
    PRODUCT,
    ROWS,
    TALL_SIDE,
    add_block,
    base_two,
    empty_state,
    finish,
    normalize,
    weigh,
)

STAGES = gl.constexpr(3)
LATENT_CHUNKS = gl.constexpr(8)
COPYING_THREADS = gl.constexpr(128)


class _Ring(NamedTuple):
    """Item 0 is the queries, and the blocks of keys follow, from the last to the first."""

    chunks: gl.tuple  # apart, or the compiler puts a barrier between their copies
    loaded: gl.shared_memory_descriptor
    scored: gl.shared_memory_descriptor
    free: gl.shared_memory_descriptor


class _Rows(NamedTuple):
    latent_ptr: gl.tensor
    rotary_ptr: gl.tensor
    latent_stride: gl.tensor
    rotary_stride: gl.tensor


@gluon.jit
def _chunk(ring: _Ring, item: gl.tensor, index: gl.constexpr) -> gl.shared_memory_descriptor:
    return ring.chunks[index].index(item % STAGES)


@gluon.jit
def _scores(ring: _Ring, item: gl.tensor) -> gl.shared_memory_descriptor:
    """The scores [keys, heads], which replace the rotary keys: the ring has no other room."""
    memory: gl.constexpr = gl.SwizzledSharedLayout(8, 1, 4, [1, 0])
    return _chunk(ring, item, 0)._reinterpret(gl.float32, [ROWS, KEYS], memory).permute((1, 0))


@gluon.jit
def _await(barriers: gl.shared_memory_descriptor, item: gl.tensor) -> None:
    mbarrier.wait(barriers.index(item % STAGES), item // STAGES & 1)


@gluon.jit
def _signal(barriers: gl.shared_memory_descriptor, item: gl.tensor) -> None:
    gl.thread_barrier()
    mbarrier.arrive(barriers.index(item % STAGES))


@gluon.jit
def _copy_item(ring: _Ring, item: gl.tensor, source: _Rows, rows: gl.tensor) -> None:
    columns = gl.arange(0, CHUNK, gl.SliceLayout(0, rows.type.layout))[None, :]
    rotary = source.rotary_ptr + rows.to(gl.int64) * source.rotary_stride + columns
    latent = source.latent_ptr + rows.to(gl.int64) * source.latent_stride + columns
    for index in gl.static_range(CHUNKS):
        target = _chunk(ring, item, index).slice(0, rows.shape[0])
        sources = rotary if index == 0 else latent + (index - 1) * CHUNK
        async_copy.async_copy_global_to_shared(target, sources)
    async_copy.mbarrier_arrive(ring.loaded.index(item % STAGES), increment_count=False)


@gluon.jit
def _copy(
    ring: _Ring,
    queries: _Rows,
    keys: _Rows,
    slots_ptr: gl.tensor,
    count: gl.tensor,
    first_head: gl.tensor,
    HEADS: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    blocks = gl.cdiv(count, KEYS)
    positions = (blocks - 1) * KEYS + gl.arange(0, KEYS, gl.SliceLayout(1, layout))[:, None]
    # A dense page table is written before the forward pass, so it needs no wait.
    slots = gl.load(slots_ptr + gl.minimum(positions, count - 1))
    await_inputs(PDL)
    heads = first_head + gl.arange(0, ROWS, gl.SliceLayout(1, layout))[:, None]
    _copy_item(ring, 0, queries, gl.minimum(heads, HEADS - 1))
    for item in range(1, blocks + 1):
        positions -= KEYS
        following = gl.load(slots_ptr + gl.maximum(positions, 0))
        _await(ring.free, item + STAGES)  # the turn before. In the first, that has passed.
        _copy_item(ring, item, keys, slots)
        slots = following
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _score(ring: _Ring, count: gl.tensor) -> None:
    _await(ring.loaded, 0)
    q = ()  # type: tuple
    for index in gl.static_range(CHUNKS):
        q += (_chunk(ring, 0, index).slice(0, ROWS).permute((1, 0)).load(HEAD_SIDE),)
    _signal(ring.scored, 0)
    _signal(ring.free, 0)
    blocks = gl.cdiv(count, KEYS)
    keys = gl.arange(0, KEYS, gl.SliceLayout(1, PRODUCT))[:, None]
    for item in range(1, blocks + 1):
        _await(ring.loaded, item)
        scores = gl.zeros([KEYS, ROWS], gl.float32, PRODUCT)
        for index in gl.static_range(CHUNKS):
            scores = mma_v2(_chunk(ring, item, index).load(TALL_SIDE), q[index], scores)
        scores = gl.where(keys < count - (blocks - item) * KEYS, scores, float("-inf"))
        gl.thread_barrier()
        _scores(ring, item).store(scores)
        _signal(ring.scored, item)


@gluon.jit
def _weigh(
    ring: _Ring,
    count: gl.tensor,
    scale: gl.tensor,
    out_ptr: gl.tensor,
    lse_ptr: gl.tensor,
    first_head: gl.tensor,
    HEADS: gl.constexpr,
) -> None:
    kind: gl.constexpr = out_ptr.dtype.element_ty
    peak, sums = empty_state(ROWS, HEAD_SIDE)
    values = ()  # type: tuple
    for _ in gl.static_range(LATENT_CHUNKS):
        values += (gl.zeros([CHUNK, ROWS], gl.float32, PRODUCT),)
    for item in range(1, gl.cdiv(count, KEYS) + 1):
        _await(ring.scored, item)
        weights, decay, peak, sums = weigh(_scores(ring, item).load(HEAD_SIDE), peak, sums, scale)
        weights = weights.to(kind)
        updated = ()  # type: tuple
        for index in gl.static_range(LATENT_CHUNKS):
            v = _chunk(ring, item, 1 + index).permute((1, 0)).load(TALL_SIDE)
            updated += (add_block(values[index], decay, v, weights),)
        values = updated
        _signal(ring.free, item)

    inverse_total, lse = finish(peak, sums, scale, PRODUCT)
    heads = first_head + gl.arange(0, ROWS, gl.SliceLayout(0, PRODUCT))
    gl.store(lse_ptr + heads * gl.num_programs(0), lse, heads < HEADS)
    columns = gl.arange(0, CHUNK, gl.SliceLayout(1, PRODUCT))[:, None]
    out_ptrs = out_ptr + heads[None, :] * DIM + columns
    for index in gl.static_range(LATENT_CHUNKS):
        out = normalize(values[index], inverse_total, kind)
        gl.store(out_ptrs + index * CHUNK, out, heads[None, :] < HEADS)


@gluon.jit
def _decode_kernel(
    q_ptr: gl.tensor,
    q_rot_ptr: gl.tensor,
    latent_ptr: gl.tensor,
    k_rot_ptr: gl.tensor,
    table_ptr: gl.tensor,
    segments_ptr: gl.tensor,
    out_ptr: gl.tensor,
    lse_ptr: gl.tensor,
    table_row: int,
    q_token: int,
    q_head: int,
    q_rot_token: int,
    q_rot_head: int,
    latent_slot: int,
    k_rot_slot: int,
    scale: float,
    HEADS: gl.constexpr,
    SPARSE: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    await_inputs(PDL and SPARSE)  # the kernel before this one writes a sparse page table
    segment = gl.num_programs(0) - 1 - gl.program_id(0)  # the full ones come last, and go first
    token = gl.load(segments_ptr + 4 * segment).to(gl.int64)
    row = gl.load(segments_ptr + 4 * segment + 1).to(gl.int64)
    slots_ptr = table_ptr + row * table_row + gl.load(segments_ptr + 4 * segment + 2)
    count = gl.load(segments_ptr + 4 * segment + 3)
    if count > 0:
        memory: gl.constexpr = gl.SwizzledSharedLayout(8, 1, 8, [1, 0])
        kind: gl.constexpr = q_ptr.dtype.element_ty
        chunks = ()  # type: tuple
        for _ in gl.static_range(CHUNKS):
            chunks += (gl.allocate_shared_memory(kind, [STAGES, KEYS, CHUNK], memory),)
        ring = _Ring(
            chunks,
            gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
            gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
            gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
        )
        for stage in gl.static_range(STAGES):
            mbarrier.init(ring.loaded.index(stage), COPYING_THREADS)
            mbarrier.init(ring.scored.index(stage), 1)
            mbarrier.init(ring.free.index(stage), 1)
        head = gl.program_id(1) * ROWS
        queries = _Rows(
            q_ptr + token * q_token, q_rot_ptr + token * q_rot_token, q_head, q_rot_head
        )
        keys = _Rows(latent_ptr, k_rot_ptr, latent_slot, k_rot_slot)
        out_ptr += segment.to(gl.int64) * (HEADS * DIM)
        gl.warp_specialize(
            [
                (_weigh, (ring, count, scale, out_ptr, lse_ptr + segment, head, HEADS)),
                (_score, (ring, count)),
                (_copy, (ring, queries, keys, slots_ptr, count, head, HEADS, PDL)),
            ],
            worker_num_warps=[4, 4],
            worker_num_regs=[224, 56],
        )


def decode(
    operands: Operands, table: Tensor, segments: Tensor, out: Tensor | None = None
) -> Partial:
    """A result for each row of `segments`: (token, table row, first key, keys).

    A row with no keys is padding. At least one must have some.
    """
    q = operands.q
    q_rot = operands.q_rot
    latent = operands.v
    k_rot = operands.k_rot
    if q_rot is None or k_rot is None:
        raise ValueError("this kernel takes only latent attention")
    _, heads, dim = q.shape
    out = q.new_empty(len(segments), heads, dim) if out is None else out
    lse = q.new_empty(heads, len(segments), dtype=torch.float32)
    launch(
        _decode_kernel,
        (len(segments), ceil_div(heads, TILE_HEADS)),
        *(q, q_rot, latent, k_rot, table, segments, out, lse),
        *(table.stride(0), *q.stride()[:2], *q_rot.stride()[:2], latent.stride(0), k_rot.stride(0)),
        scale=base_two(operands.scale),
        HEADS=heads,
        SPARSE=operands.indexed is not None,
        num_warps=4,
        maxnreg=168,
    )
    return Partial(out, lse)
