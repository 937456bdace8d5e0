"""MLA decode for few tokens, spread over the whole GPU, with the bits of FlashAttention 3.

FA3 gives a segment to one processor, which pads the heads to 64 rows and walks the keys alone. Only
the sum over keys has to be a chain, so here one kernel scores all blocks of keys at once, and a
second walks each segment with a program for every few columns of the values.

Reduction order: that of `softmax.py`.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ..attention.merge import Partial
from ..attention.paged import swappable_dot
from ..attention.plan import BLOCK_KEYS, TILE_HEADS
from ..formats import Operands
from ..launch import ceil_div, launch
from ..primitives import await_inputs, prefetch
from .softmax import KEYS, ROWS, add_block, base_two, empty_state, finish, normalize, weigh

FEW_BLOCKS = 64  # up to so many, two programs share the scores of one
COLUMNS = gl.constexpr(32)  # of the values, for one program
# With one stage more a program has a processor to itself, which full segments need.
STAGES = 3
STAGE_BLOCKS = gl.constexpr(4)  # walked between two barriers, so that their work overlaps
COPYING_THREADS = gl.constexpr(128)


@triton.jit
def _scores_kernel(
    q_ptr: tl.tensor,
    q_rot_ptr: tl.tensor,
    latent_ptr: tl.tensor,
    k_rot_ptr: tl.tensor,
    table_ptr: tl.tensor,
    blocks_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    table_row: int,
    q_token: int,
    q_head: int,
    q_rot_token: int,
    q_rot_head: int,
    latent_slot: int,
    k_rot_slot: int,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROT_DIM: tl.constexpr,
    BLOCK_N: tl.constexpr,
    SPARSE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    # The plan and a dense page table are written before the forward pass, so they need no wait.
    await_inputs(PDL and SPARSE)
    block = tl.program_id(1)
    token = tl.load(blocks_ptr + 4 * block).to(tl.int64)
    row = tl.load(blocks_ptr + 4 * block + 1).to(tl.int64)
    start = tl.load(blocks_ptr + 4 * block + 2)
    count = tl.load(blocks_ptr + 4 * block + 3)
    if count == 0:
        await_inputs(PDL)
        return
    tile = tl.program_id(0) // (KEYS // BLOCK_N)
    keys = tl.program_id(0) % (KEYS // BLOCK_N) * BLOCK_N + tl.arange(0, BLOCK_N)
    slots = tl.load(table_ptr + row * table_row + start + tl.minimum(keys, count - 1)).to(tl.int64)
    if PDL:
        prefetch(latent_ptr + slots * latent_slot, DIM, DIM // 64)
        prefetch(k_rot_ptr + slots * k_rot_slot, ROT_DIM, 1)
    await_inputs(PDL)
    rows = tl.arange(0, ROWS)[:, None]
    heads = tl.minimum(tile * ROWS + rows, HEADS - 1)
    dims = tl.arange(0, DIM)[None, :]
    rot_dims = tl.arange(0, ROT_DIM)[None, :]
    q_rot = tl.load(q_rot_ptr + token * q_rot_token + heads * q_rot_head + rot_dims)
    k_rot = tl.load(k_rot_ptr + slots[:, None] * k_rot_slot + rot_dims)
    q = tl.load(q_ptr + token * q_token + heads * q_head + dims)
    latent = tl.load(latent_ptr + slots[:, None] * latent_slot + dims)
    scores = tl.zeros((ROWS, BLOCK_N), tl.float32)
    scores = swappable_dot(q_rot, k_rot.T, scores, BLOCK_N == 64)
    scores = swappable_dot(q, latent.T, scores, BLOCK_N == 64)
    first_row = (tile * tl.num_programs(1) + block) * ROWS
    scores = tl.where(keys[None, :] < count, scores, float("-inf"))
    tl.store(scores_ptr + (first_row + rows) * KEYS + keys[None, :], scores)


class _Ring(NamedTuple):
    """A stage has a buffer of each kind for each of its blocks."""

    latents: gl.tuple
    scores: gl.tuple
    loaded: gl.shared_memory_descriptor
    free: gl.shared_memory_descriptor


@gluon.jit
def _stage_slots(
    slots_ptr: gl.tensor, count: gl.tensor, first_block: gl.tensor, layout: gl.constexpr
) -> gl.tuple:
    """For the blocks from `first_block` down. Those before the segment repeat its first."""
    keys = gl.arange(0, KEYS, gl.SliceLayout(1, layout))[:, None]
    slots = ()  # type: tuple
    for index in gl.static_range(STAGE_BLOCKS):
        positions = gl.maximum(first_block - index, 0) * KEYS + keys
        slots += (gl.load(slots_ptr + gl.minimum(positions, count - 1)),)
    return slots


@gluon.jit
def _copy(
    ring: _Ring,
    values_ptr: gl.tensor,
    scores_ptr: gl.tensor,
    slots_ptr: gl.tensor,
    count: gl.tensor,
    latent_slot: gl.tensor,
    PDL: gl.constexpr,
) -> None:
    STAGES: gl.constexpr = ring.free.shape[0]
    value_rows: gl.constexpr = gl.BlockedLayout([1, 8], [8, 4], [4, 1], [1, 0])
    score_rows: gl.constexpr = gl.BlockedLayout([1, 4], [2, 16], [4, 1], [1, 0])
    value_ptrs = values_ptr + gl.arange(0, COLUMNS, gl.SliceLayout(0, value_rows))[None, :]
    score_ptrs = scores_ptr + gl.arange(0, ROWS, gl.SliceLayout(1, score_rows))[:, None] * KEYS
    score_ptrs += gl.arange(0, KEYS, gl.SliceLayout(0, score_rows))[None, :]
    block = (count - 1) // KEYS
    slots = _stage_slots(slots_ptr, count, block, value_rows)
    following = _stage_slots(slots_ptr, count, block - STAGE_BLOCKS, value_rows)
    await_inputs(PDL)
    for turn in range(block // STAGE_BLOCKS + 1):
        later = _stage_slots(slots_ptr, count, block - 2 * STAGE_BLOCKS, value_rows)
        stage = turn % STAGES
        mbarrier.wait(ring.free.index(stage), turn // STAGES & 1 ^ 1)
        for index in gl.static_range(STAGE_BLOCKS):
            values = value_ptrs + slots[index].to(gl.int64) * latent_slot
            async_copy.async_copy_global_to_shared(ring.latents[index].index(stage), values)
            scores = score_ptrs + gl.maximum(block - index, 0) * (ROWS * KEYS)
            async_copy.async_copy_global_to_shared(ring.scores[index].index(stage), scores)
        async_copy.mbarrier_arrive(ring.loaded.index(stage), increment_count=False)
        block -= STAGE_BLOCKS
        slots = following
        following = later
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _weigh(
    ring: _Ring,
    count: gl.tensor,
    scale: gl.tensor,
    out_ptr: gl.tensor,
    lse_ptr: gl.tensor,
    first_head: gl.tensor,
    left: gl.tensor,
    HEADS: gl.constexpr,
    DIM: gl.constexpr,
) -> None:
    STAGES: gl.constexpr = ring.free.shape[0]
    # A warp has 8 heads, and a thread one lane of one head's weights.
    product: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [2, 2], [16, 8])
    value_side: gl.constexpr = gl.DotOperandLayout(0, product, 2)
    weight_side: gl.constexpr = gl.DotOperandLayout(1, product, 2)
    blocks = gl.cdiv(count, KEYS)
    peak, sums = empty_state(weight_side)
    values = gl.zeros([COLUMNS, ROWS], gl.float32, product)
    for turn in range(gl.cdiv(blocks, STAGE_BLOCKS)):
        stage = turn % STAGES
        mbarrier.wait(ring.loaded.index(stage), turn // STAGES & 1)
        for index in gl.static_range(STAGE_BLOCKS):
            scores = ring.scores[index].index(stage).permute((1, 0)).load(weight_side)
            if index:  # a block with no scores changes nothing
                scores = gl.where(turn * STAGE_BLOCKS + index < blocks, scores, float("-inf"))
            v = ring.latents[index].index(stage).permute((1, 0)).load(value_side)
            weights, decay, peak, sums = weigh(scores, peak, sums, scale)
            values = add_block(values, decay, v, weights.to(v.dtype))
        gl.thread_barrier()
        mbarrier.arrive(ring.free.index(stage))

    inverse_total, lse = finish(peak, sums, scale, product)
    heads = first_head + gl.arange(0, ROWS, gl.SliceLayout(0, product))
    columns = left + gl.arange(0, COLUMNS, gl.SliceLayout(1, product))[:, None]
    out = normalize(values, inverse_total, out_ptr.dtype.element_ty)
    gl.store(out_ptr + heads[None, :] * DIM + columns, out, heads[None, :] < HEADS)
    gl.store(lse_ptr + heads * gl.num_programs(1), lse, (heads < HEADS) & (left == 0))


@gluon.jit(do_not_specialize=["all_blocks"])
def _values_kernel(
    scores_ptr: gl.tensor,
    latent_ptr: gl.tensor,
    table_ptr: gl.tensor,
    segments_ptr: gl.tensor,
    out_ptr: gl.tensor,
    lse_ptr: gl.tensor,
    all_blocks: int,
    table_row: int,
    latent_slot: int,
    scale: float,
    HEADS: gl.constexpr,
    DIM: gl.constexpr,
    STAGES: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    segment = gl.program_id(1)
    first_block = gl.load(segments_ptr + 4 * segment)
    row = gl.load(segments_ptr + 4 * segment + 1).to(gl.int64)
    slots_ptr = table_ptr + row * table_row + gl.load(segments_ptr + 4 * segment + 2)
    count = gl.load(segments_ptr + 4 * segment + 3)
    if count > 0:
        kind: gl.constexpr = latent_ptr.dtype.element_ty
        value_memory: gl.constexpr = gl.SwizzledSharedLayout(8, 2, 4, [1, 0])
        score_memory: gl.constexpr = gl.SwizzledSharedLayout(8, 1, 4, [1, 0])
        latents = ()  # type: tuple
        scores = ()  # type: tuple
        for _ in gl.static_range(STAGE_BLOCKS):
            latents += (gl.allocate_shared_memory(kind, [STAGES, KEYS, COLUMNS], value_memory),)
            scores += (gl.allocate_shared_memory(gl.float32, [STAGES, ROWS, KEYS], score_memory),)
        loaded = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
        free = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
        for stage in gl.static_range(STAGES):
            mbarrier.init(loaded.index(stage), COPYING_THREADS)
            mbarrier.init(free.index(stage), 1)
        ring = _Ring(latents, scores, loaded, free)
        tile = gl.program_id(0) // (DIM // COLUMNS)
        left = gl.program_id(0) % (DIM // COLUMNS) * COLUMNS
        scores_ptr += (tile * all_blocks + first_block) * (ROWS * KEYS)
        out_ptr += segment * (HEADS * DIM)
        lse_ptr += segment
        gl.warp_specialize(
            [
                (_weigh, (ring, count, scale, out_ptr, lse_ptr, tile * ROWS, left, HEADS, DIM)),
                (_copy, (ring, latent_ptr + left, scores_ptr, slots_ptr, count, latent_slot, PDL)),
            ],
            worker_num_warps=[4],
            worker_num_regs=[96],
        )


def spread_attend(operands: Operands, table: Tensor, blocks: Tensor, segments: Tensor) -> Partial:
    """A result for each segment. Its blocks are consecutive.

    A row of `blocks` is (token, table row, first key, keys), and one of `segments` is (first block,
    table row, first key, keys). A row with no keys is padding.
    """
    q = operands.q
    q_rot = operands.q_rot
    latent = operands.v
    k_rot = operands.k_rot
    if q_rot is None or k_rot is None:
        raise ValueError("only latent attention can be spread")
    _, heads, dim = q.shape
    tiles = ceil_div(heads, TILE_HEADS)
    score_keys = BLOCK_KEYS // 2 if tiles * len(blocks) <= FEW_BLOCKS else BLOCK_KEYS
    scores = q.new_empty(tiles, len(blocks), TILE_HEADS, BLOCK_KEYS, dtype=torch.float32)
    out = q.new_empty(len(segments), heads, dim)
    lse = scores.new_empty(heads, len(segments))
    launch(
        _scores_kernel,
        (tiles * BLOCK_KEYS // score_keys, len(blocks)),
        *(q, q_rot, latent, k_rot, table, blocks, scores),
        *(table.stride(0), *q.stride()[:2], *q_rot.stride()[:2], latent.stride(0), k_rot.stride(0)),
        HEADS=heads,
        DIM=dim,
        ROT_DIM=q_rot.shape[2],
        BLOCK_N=score_keys,
        SPARSE=operands.indexed is not None,
    )
    launch(
        _values_kernel,
        (tiles * dim // COLUMNS.value, len(segments)),
        *(scores, latent, table, segments, out, lse),
        *(len(blocks), table.stride(0), latent.stride(0)),
        scale=base_two(operands.scale),
        HEADS=heads,
        DIM=dim,
        STAGES=STAGES + (len(segments) > len(q)),
        num_warps=4,
        maxnreg=128,
    )
    return Partial(out, lse)
