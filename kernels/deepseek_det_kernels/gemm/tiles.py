"""Matmul launch shapes by row count.

They change speed only: every tile adds along K in the same order.

The tables come from `benchmark/kernels/tune.py` on an H100.
Nothing is chosen by timing at run time.
"""

import functools
from typing import NamedTuple

import torch

from ..chips import Chip
from ..launch import ceil_div, chip_of


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    # Computes the transpose, so that the weight takes the instruction's tall side.
    swapped: bool = False
    tma: bool = False  # fed by the copy engine, where the operands allow it
    # With `tma`: programs per processor, each walking many tiles; 0 for a program per tile.
    persistent: int = 0


Table = tuple[tuple[int, Tile], ...]  # (most rows, tile)
ANY = 2**62

# With the relative time that a processor takes for one block.
# `dense_tile` counts the rounds of blocks.
DENSE: dict[Tile, int] = {
    Tile(16, 32, 256, 4, 5): 106,
    Tile(64, 32, 256, 4, 4, tma=True): 152,
    Tile(16, 64, 128, 4, 4, tma=True): 163,
    Tile(32, 64, 128, 4, 4, tma=True): 178,
    Tile(64, 64, 128, 4, 6, tma=True): 250,
    Tile(64, 128, 128, 4, 4, tma=True): 385,
    Tile(128, 128, 64, 4, 5, tma=True, persistent=1): 442,
    Tile(128, 256, 64, 8, 3, tma=True, persistent=1): 882,
}
# By the mean number of rows an expert gets.
EXPERTS: Table = (
    (4, Tile(16, 64, 128, 4, 5, swapped=True)),
    (11, Tile(32, 64, 128, 4, 4, swapped=True)),
    (56, Tile(64, 128, 64, 4, 3, tma=True)),
    (256, Tile(128, 256, 64, 8, 4, tma=True)),
    (ANY, Tile(128, 256, 64, 8, 4, tma=True, persistent=1)),
)
# FP8 `wgmma` and `mma` round differently.
# Every tile here has 64 or more on the instruction's tall side, and so is `wgmma`.
FP8: Table = ((16, Tile(16, 64, 128, 4, 10, swapped=True)), (ANY, Tile(64, 128, 128, 4, 4)))
# For a dense product whose wide tiles would leave processors idle.
NARROW_FP8 = Tile(64, 32, 128, 4, 8)
# For a batch's experts on Hopper, where a narrower tile would have too little to read.
SHALLOW_FP8 = Tile(16, 128, 128, 4, 4, swapped=True)
SHALLOW_DEPTH = 2048
FLOAT32 = Tile(32, 64, 32, 4, 2)
# By the weight's item size, the mean rows of an expert from which `hopper/products.py` is quicker.
SPECIALIZED_EXPERT_ROWS = {1: 8, 2: 57, 4: ANY}


@functools.cache
def fitted(tile: Tile, item_size: int, chip: Chip) -> Tile:
    """The nearest tile that suits the chip."""
    if not chip.is_hopper:
        tile = tile._replace(tma=False, persistent=0)
    # Lower tiles would get another instruction than the rest.
    if chip.has_two_roundings and tile.rows < 64:
        tile = swapped(tile)
    stage = (tile.rows + tile.columns) * tile.depth * item_size
    # Where the other chips' instructions keep one stage.
    in_registers = chip.abilities.instruction == "mma"
    return tile._replace(
        stages=min(tile.stages, (chip.shared_memory - 8192) // stage + in_registers)
    )


def for_product(tile: Tile, depth: int, out_size: int) -> Tile:
    """Within what a dense product of this depth, with outputs of `out_size` bytes, can use."""
    if tile.persistent:  # its output needs room beside the stages
        return tile if tile.columns * out_size <= 512 else tile._replace(persistent=0)
    # Spare stages would take the room of other blocks.
    return tile._replace(stages=min(tile.stages, max(ceil_div(depth, tile.depth) + 1, 2)))


def swapped(tile: Tile) -> Tile:
    """The columns become the instruction's tall side, which is 64."""
    return tile._replace(columns=max(tile.columns, 64), swapped=True)


def from_table(table: Table, rows: int) -> Tile:
    return next(tile for most, tile in table if rows <= most)


@functools.lru_cache(maxsize=4096)
def dense_tile(batch: int, rows: int, columns: int, item_size: int, chip: Chip) -> Tile:
    def blocks(tile: Tile) -> int:
        return batch * ceil_div(rows, tile.rows) * ceil_div(columns, tile.columns)

    if item_size == 4:
        return FLOAT32
    if item_size == 2:
        return fitted(
            min(DENSE, key=lambda tile: ceil_div(blocks(tile), chip.processors) * DENSE[tile]),
            item_size,
            chip,
        )
    tile = from_table(FP8, rows)
    is_sparse = not tile.swapped and blocks(tile) < chip.processors
    return fitted(NARROW_FP8 if is_sparse else tile, item_size, chip)


def fills_specialized_tiles(rows: int, columns: int, device: torch.device) -> bool:
    """Whether a dense FP8 product gives most processors a tile of `hopper/products.py`."""
    tiles = rows // 128 * ceil_div(columns, 256)
    return 4 * tiles >= 3 * chip_of(device).processors


def expert_tile(rows_per_expert: int, item_size: int, chip: Chip, depth: int = ANY) -> Tile:
    if item_size == 4:
        return FLOAT32
    is_shallow = depth <= SHALLOW_DEPTH and 0 < rows_per_expert <= SHALLOW_FP8.rows
    if item_size == 1 and is_shallow and chip.is_hopper:
        return SHALLOW_FP8
    return fitted(from_table(FP8 if item_size == 1 else EXPERTS, rows_per_expert), item_size, chip)
