"""Paged attention, in the order of each backend.

A row is one head of one token. Both backends cut its keys into segments at fixed positions, and
fold the segments' states from left to right. A key that a row cannot see adds a zero.
"""

import math
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ..attention.plan import (
    FA3_GROUPED_SEGMENT,
    FA3_LATENT_SEGMENT,
    SEGMENTS,
    Spans,
    segment_bounds,
)
from ..formats import Operands
from .rows import by_lanes, four_lane_sum
from .softmax import NO_PEAK, Softmax, key_block
from .special import LOG2_E, exp2, flushed, fused, log2, rcp
from .tensor_core import dot

TILE_TOKENS = 256  # that attend at a time. It moves no bit


class Tile(NamedTuple):
    """Runs of tokens of one length. Its tensors are [runs, kv_heads, rows or keys, columns]."""

    operands: Operands
    q: Tensor
    q_rot: Tensor | None
    positions: Tensor
    slots: Tensor  # [runs, keys]

    def read(self, cache: Tensor, keys: range) -> Tensor:
        return cache[self.slots[:, keys.start : keys.stop]].transpose(1, 2)

    def masked(self, scores: Tensor, keys: range) -> Tensor:
        distances = self.positions - torch.arange(keys.start, keys.start + scores.shape[-1])
        is_hidden = (distances < 0) | (distances >= (self.operands.window or math.inf))
        return scores.masked_fill(is_hidden, -torch.inf)

    def rotary_scores(self, keys: range) -> Tensor | None:
        if self.q_rot is None or self.operands.k_rot is None:
            return None
        return dot(self.q_rot, self.read(self.operands.k_rot, keys).mT)

    def segments(self, bounds: np.ndarray, block: int) -> Iterator[list[range]]:
        """The blocks of each segment, without those that no row sees."""
        stop = self.slots.shape[1]
        first = int(self.positions.min()) + 1 - (self.operands.window or stop)
        for start, end in pairwise([*bounds[bounds < stop].tolist(), stop]):
            blocks = [range(at, min(at + block, end)) for at in range(start, end, block)]
            if seen := [keys for keys in blocks if keys.stop > first]:
                yield seen


def in_tritons_order(tile: Tile) -> Tensor:
    """Reduction order: `softmax.py`'s in each segment. A score's two parts are scaled apart."""
    operands = tile.operands
    scale = operands.scale * LOG2_E
    whole = Softmax()
    for blocks in tile.segments(segment_bounds(SEGMENTS), key_block(tile.q.dtype)):
        segment = Softmax()
        for keys in blocks:
            scores = dot(tile.q, tile.read(operands.k, keys).mT) * scale
            if (rotary := tile.rotary_scores(keys)) is not None:
                scores += rotary * scale
            segment = segment.with_block(tile.masked(scores, keys), tile.read(operands.v, keys))
        whole = whole.folded(segment)
    sinks = operands.sinks
    if sinks is not None:
        by_head = sinks.view(tile.q.shape[1], -1, 1)
        sinks = by_head.repeat(1, tile.q.shape[2] // by_head.shape[1], 1)
    return whole.output(tile.q.dtype, sinks)


def _fa3_segment(tile: Tile, blocks: list[range]) -> Softmax:
    """One segment's rounded result, as a state whose weights sum to 1."""
    operands = tile.operands
    scale = torch.tensor(float(np.float32(operands.scale)) * LOG2_E)
    peak = torch.tensor(-torch.inf)
    lanes = torch.zeros(4)
    values = torch.zeros(())
    for keys in reversed(blocks):
        scores = dot(tile.q, tile.read(operands.k, keys).mT, tile.rotary_scores(keys))
        scores = tile.masked(scores, keys)
        earlier_peak = peak
        peak = torch.maximum(peak, scores.amax(-1, keepdim=True))
        base = torch.where(peak == -torch.inf, 0, peak)
        decay = exp2((earlier_peak - base) * scale)
        weights = exp2(fused(scores, scale, -(base * scale)))
        first, *others = by_lanes(weights).unbind(-1)
        lanes = sum(others, fused(decay, lanes, first))
        decayed = flushed(flushed(values) * decay)
        values = dot(weights.to(tile.q.dtype), tile.read(operands.v, keys), decayed)
    total = four_lane_sum(lanes)
    out = flushed(flushed(values) * rcp(total)).to(tile.q.dtype).float()
    log_sum = fused(peak, scale * math.log(2), log2(total) * math.log(2))
    is_empty = total == 0
    sums = pad(out, (0, 1), value=1).masked_fill(is_empty, 0)
    return Softmax((log_sum * LOG2_E).masked_fill(is_empty, NO_PEAK), sums)


def in_fa3s_order(tile: Tile) -> Tensor:
    """Reduction order: a segment's blocks are walked from the last to the first.

    A score has one accumulator, and its rotary part comes first. The weights are summed before they
    are rounded, by four threads that each add their own in turn.
    """
    length, block = (FA3_GROUPED_SEGMENT, 128) if tile.q_rot is None else (FA3_LATENT_SEGMENT, 64)
    whole = Softmax()
    for blocks in tile.segments(np.arange(0, tile.slots.shape[1], length), block):
        whole = whole.folded(_fa3_segment(tile, blocks))
    return whole.output(tile.q.dtype)


def _tiles(spans: Spans) -> Iterator[Spans]:
    """Lone tokens share tiles, and a longer run has its own."""
    runs = spans.cut(TILE_TOKENS)
    lone = np.flatnonzero(runs.counts == 1)
    for start in range(0, len(lone), TILE_TOKENS):
        yield runs.take(lone[start : start + TILE_TOKENS])
    for index in np.flatnonzero(runs.counts > 1):
        yield runs.take(slice(index, index + 1))


def _as_rows(queries: Tensor, kv_heads: int) -> Tensor:
    """[runs, tokens, heads, dim] as [runs, kv_heads, rows, dim]."""
    return queries.unflatten(2, (kv_heads, -1)).transpose(1, 2).flatten(2, 3)


def attend(
    operands: Operands, table: Tensor, spans: Spans, order: Callable[[Tile], Tensor]
) -> Tensor:
    """Attend for the tokens of `spans`, which cover the batch. Returns [tokens, heads, v_dim]."""
    _, kv_heads, v_dim = operands.v.shape
    group = operands.q.shape[1] // kv_heads
    out = operands.q.new_empty(*operands.q.shape[:2], v_dim)
    for runs in _tiles(spans):
        firsts, counts, starts, table_rows = (torch.tensor(field)[:, None] for field in runs)
        steps = torch.arange(int(counts[0]))
        tokens = firsts + steps
        q = _as_rows(operands.q[tokens], kv_heads)
        q_rot = None if operands.q_rot is None else _as_rows(operands.q_rot[tokens], kv_heads)
        positions = (starts + steps).repeat_interleave(group, 1)[:, None, :, None]
        keys = torch.minimum(torch.arange(int(runs.stops.max())), starts + counts - 1)
        rows = order(Tile(operands, q, q_rot, positions, table[table_rows, keys]))
        out[tokens] = rows.unflatten(2, (-1, group)).transpose(1, 2).flatten(2, 3)
    return out
