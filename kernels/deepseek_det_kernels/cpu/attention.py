"""Paged causal attention.

Reduction order: one online softmax per query and head, in float32, over blocks of 128 keys from position 0. Products
are tiles of exactly 16 rows by one block, and a block that a query cannot see leaves its state unchanged.
"""

import numpy as np
import torch
from torch import Tensor

from ..attention_plan import Spans
from ..formats import Operands
from .primitives import steady_bmm

ROWS, KEYS = 16, 128
SLAB = 2**21  # elements of gathered keys at a time
NO_PEAK = -1e30


def _gather(cache: Tensor, slots: Tensor) -> Tensor:
    """[slots, kv_heads, dim] at slots [tiles, KEYS], as float32 [tiles * kv_heads, KEYS, dim]."""
    picked = cache.index_select(0, slots.flatten()).unflatten(0, slots.shape).transpose(1, 2)
    return picked.to(torch.float32, memory_format=torch.contiguous_format).contiguous().flatten(0, 1)


def _attend_tiles(operands: Operands, q: Tensor, positions: Tensor, table: Tensor, table_rows: Tensor) -> Tensor:
    """q is [tiles, kv_heads, ROWS, dim] and positions [tiles, ROWS], the latest tiles first."""
    kv_heads, last = q.shape[1], positions.amax(1)
    peak = q.new_full((*q.shape[:3], 1), NO_PEAK)
    total, values = torch.zeros_like(peak), q.new_zeros(*q.shape[:3], operands.v.shape[2])
    first = max(int(positions.min()) + 1 - operands.window, 0) // KEYS * KEYS if operands.window else 0
    for start in range(first, int(last[0]) + 1, KEYS):
        tiles, keys = int((last >= start).sum()), torch.arange(start, start + KEYS)
        slots = table[table_rows[:tiles, None], torch.minimum(keys, last[:tiles, None])]
        k = _gather(operands.k, slots)
        v = k if operands.v is operands.k else _gather(operands.v, slots)
        if operands.k_rot is not None:
            k = torch.cat([k, _gather(operands.k_rot.expand(-1, kv_heads, -1), slots)], -1)
        scores = steady_bmm(q[:tiles].flatten(0, 1), k.mT).unflatten(0, (tiles, kv_heads)) * operands.scale
        distance = positions[:tiles, None, :, None] - keys
        scores.masked_fill_(
            (distance < 0) | (distance >= operands.window) if operands.window else distance < 0, -np.inf
        )
        new_peak = torch.maximum(peak[:tiles], scores.amax(-1, keepdim=True))
        decay, weights = (peak[:tiles] - new_peak).exp_(), scores.sub_(new_peak).exp_().flatten(0, 1)
        ones = weights.new_ones(KEYS, 16).expand(len(weights), -1, -1)
        total[:tiles].mul_(decay).add_(steady_bmm(weights, ones)[..., :1].unflatten(0, (tiles, kv_heads)))
        values[:tiles].mul_(decay).add_(steady_bmm(weights, v).unflatten(0, (tiles, kv_heads)))
        peak[:tiles] = new_peak
    return torch.cat([peak, total, values], -1)


def attend(operands: Operands, table: Tensor, spans: Spans) -> Tensor:
    """[tokens, heads, v_dim] for the tokens of `spans`, which cover the batch."""
    q = operands.q if operands.q_rot is None else torch.cat([operands.q, operands.q_rot], -1)
    (tokens, heads, dim), kv_heads = q.shape, operands.k.shape[1]
    group = heads // kv_heads
    # A row is a (token, head of the group) pair; the rows of a span are cut into tiles.
    tiles = Spans(spans.tokens * group, spans.counts * group, spans.positions * group, spans.table_rows).cut(ROWS)
    tiles = tiles.take(np.argsort(-(tiles.positions + tiles.counts)))
    firsts, counts, first_positions, table_rows = (torch.from_numpy(field).long() for field in tiles)
    steps = torch.minimum(torch.arange(ROWS), counts[:, None] - 1)  # spare rows repeat the last
    rows, positions = firsts[:, None] + steps, (first_positions[:, None] + steps) // group

    q = q.float().unflatten(1, (kv_heads, group)).transpose(1, 2).flatten(0, 1)  # [rows, kv_heads, dim]
    states = q.new_empty(len(q), kv_heads, 2 + operands.v.shape[2])
    size = max(SLAB // (kv_heads * KEYS * dim), 1)
    for slab in (slice(start, start + size) for start in range(0, len(rows), size)):
        q_tiles = q[rows[slab]].transpose(1, 2).contiguous()
        states[rows[slab]] = _attend_tiles(operands, q_tiles, positions[slab], table, table_rows[slab]).transpose(1, 2)
    states = states.unflatten(0, (tokens, group)).transpose(1, 2).flatten(1, 2)  # [tokens, heads, 2 + v_dim]
    peak, total, values = states[..., :1], states[..., 1:2], states[..., 2:]
    if operands.sinks is not None:
        total = total + (operands.sinks.float()[:, None] - peak).exp()
    return (values / total).to(operands.q.dtype)
