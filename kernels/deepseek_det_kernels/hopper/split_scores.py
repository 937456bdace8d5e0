"""The scores of a split-KV decode, with a program for each block of keys and tile of heads.

Reduction order: that of `softmax.py`.
"""

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from ..attention.plan import BLOCK_KEYS, TILE_HEADS
from ..formats import Operands
from ..launch import ceil_div, launch
from ..primitives import await_inputs
from .softmax import CHUNK, CHUNKS, HEAD_SIDE, KEYS, PRODUCT, ROWS, TALL_SIDE

COPYING = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))


@gluon.jit
def _new_chunks(kind: gl.constexpr, rows: gl.constexpr) -> gl.tuple:
    memory: gl.constexpr = gl.SwizzledSharedLayout(8, 1, 8, [1, 0])
    chunks = ()  # type: tuple
    for _ in gl.static_range(CHUNKS):  # apart, or the compiler puts a barrier between their copies
        chunks += (gl.allocate_shared_memory(kind, [rows, CHUNK], memory),)
    return chunks


@gluon.jit
def _copy_rows(chunks: gl.tuple, latent_ptrs: gl.tensor, rotary_ptrs: gl.tensor) -> None:
    columns = gl.arange(0, CHUNK, gl.SliceLayout(0, COPYING))[None, :]
    for index in gl.static_range(CHUNKS):
        starts = rotary_ptrs if index == 0 else latent_ptrs + (index - 1) * CHUNK
        async_copy.async_copy_global_to_shared(chunks[index], starts + columns)
    async_copy.commit_group()


@gluon.jit(do_not_specialize=["tokens"])
def _scores_kernel(
    q_ptr: gl.tensor,
    q_rot_ptr: gl.tensor,
    latent_ptr: gl.tensor,
    k_rot_ptr: gl.tensor,
    table_ptr: gl.tensor,
    blocks_ptr: gl.tensor,
    segments_ptr: gl.tensor,
    scores_ptr: gl.tensor,
    tokens: int,
    table_row: int,
    q_token: int,
    q_head: int,
    q_rot_token: int,
    q_rot_head: int,
    latent_slot: int,
    k_rot_slot: int,
    HEADS: gl.constexpr,
    SPARSE: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    # The plan and a dense page table are written before the forward pass, so they need no wait.
    await_inputs(PDL and SPARSE)
    block = gl.program_id(1)
    token = gl.load(blocks_ptr + 4 * block).to(gl.int64)
    row = gl.load(blocks_ptr + 4 * block + 1).to(gl.int64)
    slots_ptr = table_ptr + row * table_row + gl.load(blocks_ptr + 4 * block + 2)
    count = gl.load(blocks_ptr + 4 * block + 3)
    # No kernel in flight writes a lone token's earlier blocks. Among several, any may be new.
    may_be_new = (tokens > 1) | (block == (gl.load(segments_ptr + 3) - 1) // KEYS)
    if count > 0:
        k = _new_chunks(latent_ptr.dtype.element_ty, KEYS)
        q = _new_chunks(q_ptr.dtype.element_ty, ROWS)
        places = gl.arange(0, KEYS, gl.SliceLayout(1, COPYING))[:, None]
        slots = gl.load(slots_ptr + gl.minimum(places, count - 1)).to(gl.int64)
        latent_ptrs = latent_ptr + slots * latent_slot
        k_rot_ptrs = k_rot_ptr + slots * k_rot_slot
        _copy_rows(k, latent_ptrs, k_rot_ptrs)
        heads = gl.program_id(0) * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, COPYING))[:, None]
        heads = gl.minimum(heads, HEADS - 1)
        q_ptrs = q_ptr + token * q_token + heads * q_head
        q_rot_ptrs = q_rot_ptr + token * q_rot_token + heads * q_rot_head
        await_inputs(PDL)
        if may_be_new and not SPARSE:  # the first copy only brought it into L2
            async_copy.wait_group(0)
            _copy_rows(k, latent_ptrs, k_rot_ptrs)
        _copy_rows(q, q_ptrs, q_rot_ptrs)

        async_copy.wait_group(1)
        gl.thread_barrier()
        held = ()  # type: tuple
        for index in gl.static_range(CHUNKS):  # while the queries are on their way
            held += (k[index].load(TALL_SIDE),)
        async_copy.wait_group(0)
        gl.thread_barrier()
        scores = gl.zeros([KEYS, ROWS], gl.float32, PRODUCT)
        for index in gl.static_range(CHUNKS):
            scores = mma_v2(held[index], q[index].permute((1, 0)).load(HEAD_SIDE), scores)
        keys = gl.arange(0, KEYS, gl.SliceLayout(1, PRODUCT))[:, None]
        rows = gl.arange(0, ROWS, gl.SliceLayout(0, PRODUCT))[None, :]
        rows += (gl.program_id(0) * gl.num_programs(1) + block) * ROWS
        gl.store(scores_ptr + rows * KEYS + keys, gl.where(keys < count, scores, float("-inf")))


def block_scores(operands: Operands, table: Tensor, blocks: Tensor, segments: Tensor) -> Tensor:
    """Float32 [tiles, blocks, heads of a tile, keys], for `split_decode`'s arguments."""
    q = operands.q
    q_rot = operands.q_rot
    latent = operands.v
    k_rot = operands.k_rot
    if q_rot is None or k_rot is None:
        raise ValueError("this kernel takes only latent attention")
    tokens, heads, _ = q.shape
    grid = ceil_div(heads, TILE_HEADS), len(blocks)
    scores = q.new_empty(*grid, TILE_HEADS, BLOCK_KEYS, dtype=torch.float32)
    launch(
        _scores_kernel,
        grid,
        *(q, q_rot, latent, k_rot, table, blocks, segments, scores, tokens),
        *(table.stride(0), *q.stride()[:2], *q_rot.stride()[:2], latent.stride(0), k_rot.stride(0)),
        HEADS=heads,
        SPARSE=operands.indexed is not None,
        num_warps=4,
    )
    return scores
