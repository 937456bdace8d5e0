"""Split-KV MLA decode, for few tokens, with the bits of FlashAttention 3.

FA3 gives a segment to one processor, which pads the heads to 64 rows and walks the keys alone. Only
the sum over keys has to be a chain, so `split_scores.py` scores all blocks of keys at once, and
this kernel walks each segment with a program for every few columns of the values.

Reduction order: that of `softmax.py`.
"""

from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ..attention.merge import Partial
from ..formats import Operands
from ..launch import launch
from ..primitives import await_inputs
from .softmax import (
    DIM,
    KEYS,
    ROWS,
    SEGMENT,
    add_block,
    base_two,
    empty_state,
    finish,
    normalize,
    weigh,
)
from .split_scores import block_scores

COLUMNS = gl.constexpr(32)  # of the values, for one program
STAGES = gl.constexpr(3)  # few enough for two programs to share a processor
STAGE_BLOCKS = gl.constexpr(4)  # walked between two barriers, so that their work overlaps
COPYING_THREADS = gl.constexpr(128)


class _Ring(NamedTuple):
    """A stage has a buffer of each kind for each of its blocks."""

    latents: gl.tuple
    scores: gl.tuple
    slots: gl.shared_memory_descriptor  # the whole segment's, by block
    loaded: gl.shared_memory_descriptor
    free: gl.shared_memory_descriptor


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
    """Blocks go from the last to the first. A stage's spare ones repeat the first."""
    value_rows: gl.constexpr = gl.BlockedLayout([1, 8], [8, 4], [4, 1], [1, 0])
    score_rows: gl.constexpr = gl.BlockedLayout([1, 4], [2, 16], [4, 1], [1, 0])
    value_ptrs = values_ptr + gl.arange(0, COLUMNS, gl.SliceLayout(0, value_rows))[None, :]
    score_ptrs = scores_ptr + gl.arange(0, ROWS, gl.SliceLayout(1, score_rows))[:, None] * KEYS
    score_ptrs += gl.arange(0, KEYS, gl.SliceLayout(0, score_rows))[None, :]
    # All slots at once, or each turn would wait for its own.
    positions = gl.arange(0, SEGMENT, gl.BlockedLayout([1], [32], [4], [0]))
    all_slots = ring.slots._reinterpret(gl.int32, positions.shape, ring.slots.layout)
    all_slots.store(gl.load(slots_ptr + gl.minimum(positions, count - 1)))
    gl.thread_barrier()
    last = (count - 1) // KEYS
    for turn in range(last // STAGE_BLOCKS + 1):
        stage = turn % STAGES
        blocks = ()  # type: tuple
        slots = ()  # type: tuple
        for index in gl.static_range(STAGE_BLOCKS):
            blocks += (gl.maximum(last - turn * STAGE_BLOCKS - index, 0),)
            slots += (ring.slots.index(blocks[index]).load(gl.SliceLayout(1, value_rows)),)
        mbarrier.wait(ring.free.index(stage), turn // STAGES & 1 ^ 1)
        for index in gl.static_range(STAGE_BLOCKS):
            values = value_ptrs + slots[index][:, None].to(gl.int64) * latent_slot
            async_copy.async_copy_global_to_shared(ring.latents[index].index(stage), values)
        if turn == 0:  # the kernel before this one has waited for the values
            await_inputs(PDL)
        for index in gl.static_range(STAGE_BLOCKS):
            scores = score_ptrs + blocks[index] * (ROWS * KEYS)
            async_copy.async_copy_global_to_shared(ring.scores[index].index(stage), scores)
        async_copy.mbarrier_arrive(ring.loaded.index(stage), increment_count=False)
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
) -> None:
    # A warp has 8 heads, and a thread one lane of one head's weights.
    product: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [2, 2], [16, 8])
    value_side: gl.constexpr = gl.DotOperandLayout(0, product, 2)
    weight_side: gl.constexpr = gl.DotOperandLayout(1, product, 2)
    blocks = gl.cdiv(count, KEYS)
    peak, sums = empty_state(ROWS, weight_side)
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
        plain: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
        slots = gl.allocate_shared_memory(gl.int32, [SEGMENT // KEYS, KEYS], plain)
        ring = _Ring(latents, scores, slots, loaded, free)
        tile = gl.program_id(0) // (DIM // COLUMNS)
        left = gl.program_id(0) % (DIM // COLUMNS) * COLUMNS
        scores_ptr += (tile * all_blocks + first_block) * (ROWS * KEYS)
        out_ptr += segment * (HEADS * DIM)
        lse_ptr += segment
        gl.warp_specialize(
            [
                (_weigh, (ring, count, scale, out_ptr, lse_ptr, tile * ROWS, left, HEADS)),
                (_copy, (ring, latent_ptr + left, scores_ptr, slots_ptr, count, latent_slot, PDL)),
            ],
            worker_num_warps=[4],
            worker_num_regs=[96],
        )


def split_decode(operands: Operands, table: Tensor, blocks: Tensor, segments: Tensor) -> Partial:
    """A result for each segment. Its blocks are consecutive.

    A row of `blocks` is (token, table row, first key, keys), and one of `segments` is (first block,
    table row, first key, keys). A row with no keys is padding. Each token's last segment comes
    before all others.
    """
    q = operands.q
    latent = operands.v
    _, heads, dim = q.shape
    scores = block_scores(operands, table, blocks, segments)
    out = q.new_empty(len(segments), heads, dim)
    lse = scores.new_empty(heads, len(segments))
    launch(
        _values_kernel,
        (len(scores) * dim // COLUMNS.value, len(segments)),
        *(scores, latent, table, segments, out, lse),
        *(len(blocks), table.stride(0), latent.stride(0)),
        scale=base_two(operands.scale),
        HEADS=heads,
        num_warps=4,
        maxnreg=128,
    )
    return Partial(out, lse)
