"""The tiles of `products.py`, and the group of warps that loads their operands into a ring."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from ..primitives import tile_corner

TILE_ROWS = 128
ROWS = gl.constexpr(TILE_ROWS)
HALF = gl.constexpr(128)  # a tile is two halves of the weight: neighbours, or gate and up
STAGES = gl.constexpr(4)
CLAIMS = gl.constexpr(8)  # more than the tiles by which the loads can be ahead
SINGLE = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))
COPYING_THREADS = gl.constexpr(128)


class Problem(NamedTuple):
    x_ptr: gl.tensor
    x_tiles: gl.tensor  # for a dense product; experts gather their rows
    x_scales_ptr: gl.tensor
    weight_tiles: gl.tensor
    weight_scales_ptr: gl.tensor
    out_ptr: gl.tensor
    picks_ptr: gl.tensor
    experts_ptr: gl.tensor
    claimed_ptr: gl.tensor  # for experts: how many tiles were taken after each program's first
    height: gl.tensor
    x_rows: gl.tensor
    tiles: gl.tensor
    width: gl.constexpr
    depth: gl.constexpr
    x_width: gl.constexpr  # under the depth, if x lies in blocks of columns, one after the other
    picks_per_row: gl.constexpr
    activation: gl.constexpr


class Ring(NamedTuple):
    x: gl.shared_memory_descriptor
    weight: gl.shared_memory_descriptor
    loaded: gl.shared_memory_descriptor
    free: gl.shared_memory_descriptor
    claims: gl.shared_memory_descriptor


@gluon.jit
def place(problem: Problem, index: gl.tensor) -> tuple[gl.tensor, ...]:
    """A tile's first row, its first output column, and the weight's first row for each half."""
    if problem.picks_ptr is None:
        top, left = tile_corner(index, problem.height, problem.width, ROWS, 2 * HALF)
        return top, left, left, left + HALF
    else:
        OUTPUTS: gl.constexpr = HALF if problem.activation is not None else 2 * HALF
        ACROSS: gl.constexpr = (problem.width + OUTPUTS - 1) // OUTPUTS
        left = index % ACROSS * OUTPUTS
        expert = gl.load(problem.experts_ptr + index // ACROSS)
        first = (
            expert * (2 * problem.width if problem.activation is not None else problem.width) + left
        )
        second = first + (problem.width if problem.activation is not None else HALF)
        return index // ACROSS * ROWS, left, first, second


@gluon.jit
def output_rows(
    problem: Problem, top: gl.tensor, COUNT: gl.constexpr, layout: gl.constexpr
) -> gl.tensor:
    """The output row of each of a tile's rows, or -1 for a spare one."""
    rows = top + gl.arange(0, COUNT, gl.SliceLayout(1, layout))
    if problem.picks_ptr is None:
        return gl.where(rows < problem.height, rows, -1)
    else:
        return gl.load(problem.picks_ptr + rows)


@gluon.jit
def _claim(problem: Problem, ring: Ring, turn: gl.tensor) -> None:
    """Take the next tile that no program has. The groups learn it with this tile's last step.

    Experts' tiles differ in length. In fixed shares the programs would drift apart, and tiles with
    the same operands would no longer meet in L2.
    """
    taken = gl.atomic_add(problem.claimed_ptr, 1, sem="relaxed")
    ring.claims.index(turn % CLAIMS).store(gl.full([1], taken, gl.int32, SINGLE))
    gl.thread_barrier()


@gluon.jit
def next_tile(problem: Problem, ring: Ring, index: gl.tensor, turn: gl.tensor) -> gl.tensor:
    if problem.claimed_ptr is not None:
        index = gl.sum(ring.claims.index(turn % CLAIMS).load(SINGLE), 0)
    return index + gl.num_programs(0)


@gluon.jit
def load_tiles(problem: Problem, ring: Ring) -> None:
    STEP: gl.constexpr = ring.x.shape[2]
    HALF_BYTES: gl.constexpr = problem.weight_tiles.block_type.nbytes
    PACKED: gl.constexpr = STEP // ring.weight.shape[2]  # weights to an element
    COPIED: gl.constexpr = 128 // ring.x.dtype.primitive_bitwidth
    layout: gl.constexpr = gl.BlockedLayout([1, COPIED], [4, 8], [4, 1], [1, 0])
    inner = gl.arange(0, STEP, gl.SliceLayout(0, layout))[None, :]
    STEPS: gl.constexpr = problem.depth // STEP
    count = 0
    index = gl.program_id(0)
    while index < problem.tiles:
        top, _, first, second = place(problem, index)
        if problem.x_tiles is None:
            picks = output_rows(problem, top, ROWS, layout)[:, None]
            starts = gl.maximum(picks, 0) // problem.picks_per_row * problem.x_width
        for start in range(0, problem.depth, STEP):
            if problem.claimed_ptr is not None and start == problem.depth - STEP:
                _claim(problem, ring, count // STEPS)
            stage = count % STAGES
            loaded = ring.loaded.index(stage)
            mbarrier.wait(ring.free.index(stage), count // STAGES & 1 ^ 1)
            mbarrier.expect(loaded, HALF_BYTES * (2 if problem.x_tiles is None else 3))
            weight = ring.weight.index(stage)
            tiles = problem.weight_tiles
            left = start // PACKED
            tma.async_copy_global_to_shared(tiles, [first, left], loaded, weight.slice(0, HALF))
            tma.async_copy_global_to_shared(tiles, [second, left], loaded, weight.slice(HALF, HALF))
            x_top = 0
            x_left = start
            if problem.x_width < problem.depth:
                x_top = start // problem.x_width * problem.x_rows
                x_left = start % problem.x_width
            if problem.x_tiles is None:
                corner = gl.multiple_of(x_top * problem.x_width + x_left, STEP)
                sources = problem.x_ptr + corner + (starts + inner)
                async_copy.async_copy_global_to_shared(ring.x.index(stage), sources, picks >= 0)
                async_copy.mbarrier_arrive(loaded, increment_count=False)
            else:
                tma.async_copy_global_to_shared(
                    problem.x_tiles, [x_top + top, x_left], loaded, ring.x.index(stage)
                )
            count += 1
        index = next_tile(problem, ring, index, count // STEPS - 1)


@gluon.jit
def await_stage(ring: Ring, count: gl.tensor) -> gl.tensor:
    stage = count % STAGES
    mbarrier.wait(ring.loaded.index(stage), count // STAGES & 1)
    return stage


@gluon.jit
def release(ring: Ring, count: gl.tensor, is_wanted: gl.tensor) -> None:
    gl.thread_barrier()
    mbarrier.arrive(ring.free.index(count % STAGES), pred=is_wanted)
