"""The shared memory through which the prefill's queries and keys pass, and its filling warp.

A tile's first item is its queries. Its blocks of keys follow, from the last to the first. An item
is known by twice its stage, plus the parity of the ring's turn.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

from ..attention.plan import PREFILL_ROWS
from .softmax import CHUNK, KEYS

ROWS = gl.constexpr(PREFILL_ROWS)
HALF = gl.constexpr(256)  # of the latent's columns
QUARTER = gl.constexpr(128)
STAGES = gl.constexpr(3)


class Ring(NamedTuple):
    rotary: gl.shared_memory_descriptor  # a block's weights then take its place
    halves: gl.tuple
    decays: gl.shared_memory_descriptor
    inverse_totals: gl.shared_memory_descriptor  # with a segment's final item, as are the lses
    lses: gl.shared_memory_descriptor
    loaded: gl.tuple  # for each half. The rotary part comes with the first.
    scored: gl.shared_memory_descriptor  # the weights and decays are there
    due: gl.shared_memory_descriptor  # the tensor cores have time for the values
    free: gl.shared_memory_descriptor


class Tiles(NamedTuple):
    """Rows of (first row, rows, first key, keys that the first token sees)."""

    ptr: gl.tensor
    number: gl.tensor


@gluon.jit
def _new_barriers(count: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(barriers.index(stage), count)
    return barriers


@gluon.jit
def new_ring(latent: gl.tensor, rotary: gl.tensor) -> Ring:
    """Allocate a ring of stages for these tensor descriptors."""
    plain: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    ring = Ring(
        gl.allocate_shared_memory(rotary.dtype, [STAGES, KEYS, CHUNK], rotary.layout),
        (
            gl.allocate_shared_memory(latent.dtype, [STAGES, KEYS, HALF], latent.layout),
            gl.allocate_shared_memory(latent.dtype, [STAGES, KEYS, HALF], latent.layout),
        ),
        gl.allocate_shared_memory(gl.float32, [STAGES, ROWS], plain),
        gl.allocate_shared_memory(gl.float32, [STAGES, ROWS], plain),
        gl.allocate_shared_memory(gl.float32, [STAGES, ROWS], plain),
        (_new_barriers(1), _new_barriers(1)),
        _new_barriers(1),
        _new_barriers(1),
        _new_barriers(2),
    )
    fence_async_shared()
    return ring


@gluon.jit
def at(stages: gl.shared_memory_descriptor, item: gl.tensor) -> gl.shared_memory_descriptor:
    return stages.index(item >> 1)


@gluon.jit
def after(item: gl.tensor) -> gl.tensor:
    return gl.where(item >= 2 * STAGES - 2, item & 1 ^ 1, item + 2)


@gluon.jit
def quarter(ring: Ring, item: gl.tensor, index: gl.constexpr) -> gl.shared_memory_descriptor:
    return at(ring.halves[index // 2], item).slice(index % 2 * QUARTER, QUARTER, 1)


@gluon.jit
def wait(barriers: gl.shared_memory_descriptor, item: gl.tensor) -> None:
    mbarrier.wait(at(barriers, item), item & 1)


@gluon.jit
def signal(barriers: gl.shared_memory_descriptor, item: gl.tensor) -> None:
    gl.thread_barrier()
    mbarrier.arrive(at(barriers, item))


@gluon.jit
def publish(barriers: gl.shared_memory_descriptor, item: gl.tensor) -> None:
    """Signal, after writing what the tensor cores or the copy engine will meet."""
    fence_async_shared()
    signal(barriers, item)


@gluon.jit
def _load_item(
    ring: Ring, item: gl.tensor, latent: gl.tensor, rotary: gl.tensor, top: gl.tensor
) -> None:
    wait(ring.free, item ^ 1)  # the turn before. In the first, that has passed.
    for side in gl.static_range(2):
        loaded = at(ring.loaded[side], item)
        mbarrier.expect(loaded, latent.block_type.nbytes + (1 - side) * rotary.block_type.nbytes)
        if side == 0:
            tma.async_copy_global_to_shared(rotary, [top, 0], loaded, at(ring.rotary, item))
        half = at(ring.halves[side], item)
        tma.async_copy_global_to_shared(latent, [top, side * HALF], loaded, half)


@gluon.jit
def load(
    ring: Ring, tiles: Tiles, q: gl.tensor, q_rot: gl.tensor, k: gl.tensor, k_rot: gl.tensor
) -> None:
    item = gl.to_tensor(0)
    for tile in range(gl.program_id(0), tiles.number, gl.num_programs(0)):
        first_key = gl.load(tiles.ptr + 4 * tile + 2)
        last = (gl.load(tiles.ptr + 4 * tile + 3) - 1) // KEYS
        _load_item(ring, item, q, q_rot, gl.load(tiles.ptr + 4 * tile))
        item = after(item)
        for block in range(last, -1, -1):
            _load_item(ring, item, k, k_rot, first_key + block * KEYS)
            item = after(item)
