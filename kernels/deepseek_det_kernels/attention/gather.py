"""Copy latents out of the pool and into order, where the copy engine can read them."""

import triton
import triton.language as tl
from torch import Tensor

from ..launch import launch, power_of_two
from ..primitives import await_inputs
from .plan import BLOCK_KEYS

PROGRAM_KEYS = 16


@triton.jit
def _gather_kernel(
    latent_ptr: tl.tensor,
    k_rot_ptr: tl.tensor,
    table_ptr: tl.tensor,
    blocks_ptr: tl.tensor,
    out_ptr: tl.tensor,
    table_row: int,
    latent_slot: int,
    k_rot_slot: int,
    DIM: tl.constexpr,
    ROT_DIM: tl.constexpr,
    KEYS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    block = tl.program_id(0).to(tl.int64)
    keys = (tl.program_id(1) * KEYS + tl.arange(0, KEYS))[:, None]
    slots_ptr = table_ptr + tl.load(blocks_ptr + 3 * block).to(tl.int64) * table_row
    slots_ptr += tl.load(blocks_ptr + 3 * block + 1)
    slots = tl.load(slots_ptr + tl.minimum(keys, tl.load(blocks_ptr + 3 * block + 2) - 1))
    slots = slots.to(tl.int64)
    targets = out_ptr + (block * tl.num_programs(1) * KEYS + keys) * (DIM + ROT_DIM)
    dims = tl.arange(0, DIM)[None, :]
    rot_dims = tl.arange(0, ROT_DIM)[None, :]
    latent = tl.load(latent_ptr + slots * latent_slot + dims)
    k_rot = tl.load(k_rot_ptr + slots * k_rot_slot + rot_dims)
    tl.store(targets + dims, latent)
    tl.store(targets + DIM + rot_dims, k_rot)


def gather_latents(latent: Tensor, k_rot: Tensor, table: Tensor, blocks: Tensor) -> Tensor:
    """Each key's latent, then its rotary part, for `blocks` of (table row, first key, keys).

    A short block is filled with its last key, because a masked value must still be finite.
    """
    dim = latent.shape[2]
    rot_dim = k_rot.shape[2]
    # Copies grow along a prompt. Rounded sizes keep the allocator from caching a block for each.
    out = latent.new_empty(power_of_two(len(blocks)) * BLOCK_KEYS, dim + rot_dim)
    launch(
        _gather_kernel,
        (len(blocks), BLOCK_KEYS // PROGRAM_KEYS),
        *(latent, k_rot, table, blocks, out, table.stride(0), latent.stride(0), k_rot.stride(0)),
        DIM=dim,
        ROT_DIM=rot_dim,
        KEYS=PROGRAM_KEYS,
    )
    return out
