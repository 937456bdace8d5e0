"""Cut a step's attention into slabs of tiles for `paged.py`. Any cut gives the same bits.

A row is a (token, head) pair. A tile is `ROWS` rows of one sequence that share a key head.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..attention.plan import Spans

# Part of the numerics.
ROWS = 4
KEYS = 64
SLAB = 2**20  # elements of gathered keys, or of scores, at a time
# From this many tiles times their width, a span gathers its keys once for all of them.
WORTH_SHARING = 1024
# Unless that, times its blocks of keys, is less than this: short prompts do better side by side.
WORTH_A_CALL = 2560


class Shape(NamedTuple):
    group: int  # heads per key head
    kv_heads: int
    dim: int
    window: int


class Slab(NamedTuple):
    rows: Tensor  # [tiles, kv_heads, ROWS], each token * heads + head; spare rows repeat the last
    positions: Tensor  # [tiles, 1, ROWS, 1]
    keys: Tensor  # positions [blocks, tiles or 1, KEYS]
    open_blocks: int  # how many of the first blocks every row sees whole


class Gather(NamedTuple):
    """Slabs, and the page table's cells that hold their keys:
    each tile's own, or one set that they share.
    """

    cells: tuple[Tensor, Tensor]  # broadcast to [blocks, tiles or 1, KEYS]
    slabs: list[tuple[slice, Slab]]  # each with the blocks that it reads


def _first_blocks(tiles: Spans, group: int, window: int) -> np.ndarray:
    return np.maximum(tiles.positions // group + 1 - window, 0) // KEYS * (window > 0)


def _last_positions(tiles: Spans, group: int) -> np.ndarray:
    return (tiles.positions + tiles.counts - 1) // group


def _keys(first_blocks: np.ndarray, blocks: int) -> Tensor:
    return (
        torch.arange(blocks * KEYS).view(blocks, 1, KEYS)
        + torch.from_numpy(first_blocks * KEYS)[:, None]
    )


def _slab(tiles: Spans, keys: Tensor, shape: Shape) -> Slab:
    group, kv_heads, _, window = shape
    steps = np.minimum(np.arange(ROWS), tiles.counts[:, None] - 1)[:, None]
    tokens, members = np.divmod(tiles.tokens[:, None, None] + steps, group)
    rows = (tokens * kv_heads + np.arange(kv_heads)[:, None]) * group + members
    positions = (tiles.positions[:, None, None] + steps) // group
    open_blocks = 0 if window else int(positions.min() + 1) // KEYS
    return Slab(torch.from_numpy(rows), torch.from_numpy(positions)[..., None], keys, open_blocks)


def _cells(runs: Spans, keys: Tensor, group: int) -> tuple[Tensor, Tensor]:
    """Keys beyond a run's last are not written yet, so that one stands in for them."""
    table_rows, last = (
        torch.from_numpy(x)[:, None] for x in (runs.table_rows, _last_positions(runs, group))
    )
    return table_rows, torch.minimum(keys, last)


def _with_own_keys(tiles: Spans, shape: Shape) -> Iterator[Gather]:
    group, kv_heads, dim, window = shape
    firsts = _first_blocks(tiles, group, window)
    blocks = _last_positions(tiles, group) // KEYS + 1 - firsts
    order = np.argsort(-blocks)
    while len(order):
        most = blocks[order[0]]
        some = order[: max(SLAB // (most * KEYS * kv_heads * dim), 1)]
        # A slab computes as many blocks as its longest tile needs.
        some = some[blocks[some] * 2 >= most]
        part = tiles.take(some)
        keys = _keys(firsts[some], most)
        order = order[len(some) :]
        yield Gather(_cells(part, keys, group), [(slice(None), _slab(part, keys, shape))])


def _with_shared_keys(span: Spans, shape: Shape) -> Gather:
    group, _, dim, window = shape
    tiles = span.cut(ROWS)
    firsts = _first_blocks(tiles, group, window)
    stops = _last_positions(tiles, group) // KEYS + 1
    keys = _keys(firsts[:1], stops[-1] - firsts[0])
    slabs = []
    size = max(min(SLAB // (ROWS * max(len(keys) * KEYS, dim)), KEYS * group), 1)
    for start in range(0, len(firsts), size):
        part = slice(start, start + size)
        blocks = slice(firsts[start] - firsts[0], stops[part][-1] - firsts[0])
        slabs.append((blocks, _slab(tiles.take(part), keys[blocks], shape)))
    return Gather(_cells(span, keys, group), slabs)


@functools.lru_cache(4)
def _gathers(fields: bytes, shape: Shape) -> list[Gather]:
    tokens, counts, positions, table_rows = np.frombuffer(fields, np.int64).reshape(4, -1)
    # Of rows.
    spans = Spans(
        tokens * shape.group, counts * shape.group, positions * shape.group, table_rows.copy()
    )
    work = spans.counts // ROWS * shape.dim
    blocks = _last_positions(spans, shape.group) // KEYS + 1
    is_long = (work >= WORTH_SHARING) & (work * blocks >= WORTH_A_CALL)
    shared = (
        _with_shared_keys(spans.take(slice(at, at + 1)), shape) for at in np.flatnonzero(is_long)
    )
    return [*shared, *_with_own_keys(spans.take(~is_long).cut(ROWS), shape)]


def gathers(spans: Spans, shape: Shape) -> list[Gather]:
    """Every layer of a step asks for the same, so the last few are kept."""
    return _gathers(np.array(spans, np.int64).tobytes(), shape)
