"""Matmul launch shapes by row count. They change speed only: every tile adds along K in the same order.

The tables come from `benchmark/kernels/tune.py` on an H100. Nothing is chosen by timing at run time.
"""

import functools
from typing import NamedTuple

from .launch import Chip, ceil_div


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    swapped: bool = False  # computes the transpose, so that the weight takes the instruction's wide side
    streamed: bool = False  # fed by the copy engine, where the operands allow it
    resident: int = 0  # with `streamed`: programs per processor, each walking many tiles; 0 for a program per tile


Table = tuple[tuple[int, Tile], ...]  # (most rows, tile)
ANY = 2**62

# From small to large. `dense_tile` takes the largest that still gives most processors a block.
DENSE: tuple[Tile, ...] = (
    Tile(16, 16, 256, 2, 5),
    Tile(16, 32, 256, 4, 5),
    Tile(64, 32, 128, 4, 6),
    Tile(64, 64, 128, 4, 5),
    Tile(64, 128, 64, 4, 5),
    Tile(128, 128, 64, 8, 4),
    Tile(128, 256, 64, 8, 4),
)
# By the mean number of rows an expert gets.
EXPERTS: Table = ((8, Tile(16, 64, 128, 4, 4)), (48, Tile(64, 128, 64, 4, 4)), (ANY, Tile(128, 256, 64, 8, 4)))
# FP8 `wgmma` and `mma` round differently. Swapped tiles of 64 columns or more are `wgmma` at every row count.
FP8: Table = (
    (16, Tile(16, 64, 128, 4, 6, True)),
    (64, Tile(64, 64, 128, 4, 4, True)),
    (ANY, Tile(128, 128, 128, 8, 4, True)),
)
FLOAT32 = Tile(32, 64, 32, 4, 2)


@functools.cache
def fitted(tile: Tile, item_size: int, chip: Chip) -> Tile:
    """The tile with as many of its stages as the chip's shared memory holds."""
    stage = (tile.rows + tile.columns) * tile.depth * item_size
    return tile._replace(stages=min(tile.stages, (chip.shared_memory - 8192) // stage))


def from_table(table: Table, rows: int) -> Tile:
    return next(tile for most, tile in table if rows <= most)


@functools.lru_cache(maxsize=4096)
def dense_tile(batch: int, rows: int, columns: int, item_size: int, chip: Chip) -> Tile:
    if item_size == 4:
        return FLOAT32
    if item_size == 1:
        return fitted(from_table(FP8, rows), item_size, chip)
    tallest = 16 if rows <= 16 else 64 if rows <= 64 else ANY
    chosen = DENSE[0]
    for tile in DENSE:
        blocks = batch * ceil_div(rows, tile.rows) * ceil_div(columns, tile.columns)
        if tile.rows <= tallest and tile.columns < 2 * columns and blocks >= 0.7 * chip.processors:
            chosen = tile
    return fitted(chosen, item_size, chip)


def expert_tile(rows_per_expert: int, item_size: int, chip: Chip) -> Tile:
    if item_size == 4:
        return FLOAT32
    return fitted(from_table(FP8 if item_size == 1 else EXPERTS, rows_per_expert), item_size, chip)
