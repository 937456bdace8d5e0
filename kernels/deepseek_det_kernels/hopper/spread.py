"""MLA decode for few tokens, spread over the whole GPU, with the bits of FlashAttention 3.

FA3 gives a segment to one processor, which pads the heads to 64 rows and walks the keys alone. Only
the sum over keys has to be a chain, so here one kernel scores all blocks of keys at once, and a
second walks each segment with a program for every few columns of the values.

Reduction order: that of `softmax.py`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from ..attention.merge import Partial
from ..attention.paged import swappable_dot
from ..attention.plan import BLOCK_KEYS, FA3_LATENT_SEGMENT, TILE_HEADS
from ..formats import Operands
from ..launch import ceil_div, launch
from ..primitives import await_inputs, prefetch
from .softmax import KEYS, ROWS, add_block, base_two, empty_state, finish, normalize, weigh

MOST_BLOCKS = tl.constexpr(FA3_LATENT_SEGMENT // BLOCK_KEYS)  # in a segment
FEW_BLOCKS = 64  # up to so many, two programs share the scores of one
VALUE_COLUMNS = 32  # for one program
VALUE_STAGES = 3
STAGE_BLOCKS = 4  # walked between two barriers, so that their work overlaps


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
    PDL: tl.constexpr,
) -> None:
    # The plan and the page table are written before the forward pass, so they need no wait.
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


@gluon.jit
def _request_stage(
    rings: gl.tuple,
    sources: gl.tuple,
    slots: gl.shared_memory_descriptor,
    first_step: gl.tensor,
    blocks: gl.tensor,
    STAGE_BLOCKS: gl.constexpr,
) -> None:
    """Start copying the values and the scores of the blocks that are walked from `first_step`."""
    value_ring, score_ring = rings
    value_ptrs, latent_slot, score_ptrs = sources
    if first_step < blocks:
        own_slots = ()  # type: tuple
        for index in gl.static_range(STAGE_BLOCKS):
            block = gl.maximum(blocks - 1 - first_step - index, 0)
            own_slots += (slots.index(block).load(gl.SliceLayout(1, value_ptrs.type.layout)),)
        first_place = first_step % value_ring.shape[0]
        for index in gl.static_range(STAGE_BLOCKS):
            block = gl.maximum(blocks - 1 - first_step - index, 0)
            values = value_ptrs + own_slots[index].to(gl.int64)[:, None] * latent_slot
            async_copy.async_copy_global_to_shared(value_ring.index(first_place + index), values)
            scores = score_ptrs + block * (ROWS * KEYS)
            async_copy.async_copy_global_to_shared(score_ring.index(first_place + index), scores)
    async_copy.commit_group()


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
    COLUMNS: gl.constexpr,
    STAGES: gl.constexpr,
    STAGE_BLOCKS: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    # The product is transposed: a warp has 8 heads, and a thread one lane of one head's weights.
    WARPS: gl.constexpr = gl.num_warps()
    product: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [WARPS // 2, 2], [16, 8])
    value_side: gl.constexpr = gl.DotOperandLayout(0, product, 2)
    weight_side: gl.constexpr = gl.DotOperandLayout(1, product, 2)
    across: gl.constexpr = COLUMNS // 8
    value_rows: gl.constexpr = gl.BlockedLayout([1, 8], [32 // across, across], [WARPS, 1], [1, 0])
    score_rows: gl.constexpr = gl.BlockedLayout([1, 4], [2, 16], [WARPS, 1], [1, 0])
    value_memory: gl.constexpr = gl.SwizzledSharedLayout(
        8, 64 // min(COLUMNS, 64), min(across, 8), [1, 0]
    )
    score_memory: gl.constexpr = gl.SwizzledSharedLayout(8, 1, 4, [1, 0])

    segment = gl.program_id(1)
    first_block = gl.load(segments_ptr + 4 * segment)
    row = gl.load(segments_ptr + 4 * segment + 1).to(gl.int64)
    slots_ptr = table_ptr + row * table_row + gl.load(segments_ptr + 4 * segment + 2)
    count = gl.load(segments_ptr + 4 * segment + 3)
    if count == 0:
        await_inputs(PDL)
        return
    tile = gl.program_id(0) // (DIM // COLUMNS)
    left = gl.program_id(0) % (DIM // COLUMNS) * COLUMNS
    flat: gl.constexpr = gl.BlockedLayout([1], [32], [WARPS], [0])
    unswizzled: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    all_slots = gl.load(slots_ptr + gl.minimum(gl.arange(0, MOST_BLOCKS * KEYS, flat), count - 1))
    slots = gl.allocate_shared_memory(gl.int32, [MOST_BLOCKS * KEYS], unswizzled, all_slots)
    slots = slots._reinterpret(gl.int32, [MOST_BLOCKS, KEYS], unswizzled)
    PLACES: gl.constexpr = STAGES * STAGE_BLOCKS
    value_ring = gl.allocate_shared_memory(
        latent_ptr.dtype.element_ty, [PLACES, KEYS, COLUMNS], value_memory
    )
    score_ring = gl.allocate_shared_memory(gl.float32, [PLACES, ROWS, KEYS], score_memory)
    rings = (value_ring, score_ring)
    value_ptrs = latent_ptr + left + gl.arange(0, COLUMNS, gl.SliceLayout(0, value_rows))[None, :]
    score_ptrs = scores_ptr + (tile * all_blocks + first_block) * (ROWS * KEYS)
    score_ptrs += gl.arange(0, ROWS, gl.SliceLayout(1, score_rows))[:, None] * KEYS
    score_ptrs += gl.arange(0, KEYS, gl.SliceLayout(0, score_rows))[None, :]
    sources = (value_ptrs, latent_slot, score_ptrs)
    blocks = gl.cdiv(count, KEYS)
    await_inputs(PDL)
    for stage in range(STAGES - 1):
        _request_stage(rings, sources, slots, stage * STAGE_BLOCKS, blocks, STAGE_BLOCKS)

    peak, sums = empty_state(weight_side)
    values = gl.zeros([COLUMNS, ROWS], gl.float32, product)
    for step in range(0, blocks, STAGE_BLOCKS):
        async_copy.wait_group(STAGES - 2)
        gl.thread_barrier()
        for index in gl.static_range(STAGE_BLOCKS):
            place = step % PLACES + index
            scores = score_ring.index(place).permute((1, 0)).load(weight_side)
            if index:  # a block with no scores changes nothing
                scores = gl.where(step + index < blocks, scores, float("-inf"))
            v = value_ring.index(place).permute((1, 0)).load(value_side)
            weights, decay, peak, sums = weigh(scores, peak, sums, scale)
            values = add_block(values, decay, v, weights.to(v.dtype))
        _request_stage(rings, sources, slots, step + PLACES - STAGE_BLOCKS, blocks, STAGE_BLOCKS)

    inverse_total, lse = finish(peak, sums, scale, product)
    heads = tile * ROWS + gl.arange(0, ROWS, gl.SliceLayout(0, product))
    columns = left + gl.arange(0, COLUMNS, gl.SliceLayout(1, product))[:, None]
    out = normalize(values, inverse_total, out_ptr.dtype.element_ty)
    out_ptrs = out_ptr + (segment * HEADS + heads[None, :]) * DIM + columns
    gl.store(out_ptrs, out, heads[None, :] < HEADS)
    gl.store(lse_ptr + heads * gl.num_programs(1) + segment, lse, (heads < HEADS) & (left == 0))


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
    )
    launch(
        _values_kernel,
        (tiles * dim // VALUE_COLUMNS, len(segments)),
        *(scores, latent, table, segments, out, lse),
        *(len(blocks), table.stride(0), latent.stride(0)),
        scale=base_two(operands.scale),
        HEADS=heads,
        DIM=dim,
        COLUMNS=VALUE_COLUMNS,
        STAGES=VALUE_STAGES,
        STAGE_BLOCKS=STAGE_BLOCKS,
        num_warps=2,
    )
    return Partial(out, lse)
