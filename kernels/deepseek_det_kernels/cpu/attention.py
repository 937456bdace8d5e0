"""Paged causal attention.

Reduction order, in float32: a row's scores lose their maximum over all its keys. Weights and weighted values are summed
within blocks of 64 keys from position 0, and the blocks are added from left to right, starting from zero. Products are
tiles of exactly 4 rows by one block. A key that a row cannot see adds a zero.
"""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..attention_plan import Spans
from ..formats import Operands
from .attention_tiles import Slab, gathers
from .library import require_true_float32
from .primitives import row_sum, steady_bmm


def _aligned(x: Tensor) -> Tensor:
    """Dense float32 in which every tile starts on a cache line: a BLAS may follow the alignment."""
    x = x.to(torch.float32, memory_format=torch.contiguous_format).contiguous()
    return pad(x, (0, -x.shape[-1] % 4)) if x.shape[-1] % 4 else x


def _picked(cache: Tensor, slots: Tensor) -> Tensor:
    """[slots, kv_heads, dim] at slots [blocks, tiles, KEYS], as [blocks, tiles, kv_heads, KEYS, dim]."""
    return cache.index_select(0, slots.view(-1)).view(*slots.shape, *cache.shape[1:]).transpose(2, 3)


def _keys_and_values(operands: Operands, slots: Tensor) -> tuple[Tensor, Tensor]:
    k = _picked(operands.k, slots)
    v = k if operands.v is operands.k else _picked(operands.v, slots)
    if operands.k_rot is not None:
        k = torch.cat([k, _picked(operands.k_rot, slots).expand(*k.shape[:-1], -1)], -1)
    return _aligned(k), _aligned(v)


def _products(a: Tensor, b: Tensor) -> Tensor | Iterable[Tensor]:
    """Each block's a @ b, for [blocks, tiles, heads, ., .]. One b may serve all tiles, if there is one head."""
    if a.shape[1] == b.shape[1]:
        return steady_bmm(a.flatten(0, 2), b.flatten(0, 2)).view(*a.shape[:-1], -1)
    pairs = zip(a[:, :, 0], b[:, :, 0].expand(-1, a.shape[1], -1, -1), strict=True)
    return (steady_bmm(x, y)[:, None] for x, y in pairs)


def _attend_slab(q: Tensor, k: Tensor, v: Tensor, slab: Slab, scale: float, window: int) -> Tensor:
    """[tiles, heads, ROWS, 2 + v_dim]: each row's peak, its total weight, and its weighted values."""
    scores = _products(q.expand(k.shape[0], *q.shape), k.mT)
    scores = (scores if isinstance(scores, Tensor) else torch.stack(list(scores))).mul_(scale)
    keys = slab.keys[slab.open_blocks :, :, None, None]
    unseen = (keys > slab.positions) | (keys <= slab.positions - window) if window else keys > slab.positions
    scores[slab.open_blocks :].masked_fill_(unseen, -torch.inf)
    peak = scores.amax((0, 4))[..., None]
    weights = scores.sub_(peak).exp_()
    total, values = torch.zeros_like(peak), q.new_zeros(*q.shape[:3], v.shape[-1])
    for block_total, block_values in zip(row_sum(weights), _products(weights, v), strict=True):
        total += block_total
        values += block_values
    return torch.cat([peak, total, values], -1)


def attend(operands: Operands, table: Tensor, spans: Spans) -> Tensor:
    """[tokens, heads, v_dim] for the tokens of `spans`, which cover the batch."""
    require_true_float32()
    q = operands.q if operands.q_rot is None else torch.cat([operands.q, operands.q_rot], -1)
    (tokens, heads, dim), (_, kv_heads, v_dim) = q.shape, operands.v.shape
    group = heads // kv_heads
    q = _aligned(q.unflatten(1, (kv_heads, group)).transpose(1, 2)).flatten(0, 1)  # [rows, kv_heads, dim]
    states = q.new_empty(tokens * group, kv_heads, 2 + v_dim + -v_dim % 4)
    for cells, slabs in gathers(spans, group, kv_heads, dim, operands.window):
        k, v = _keys_and_values(operands, table[cells])
        for blocks, slab in slabs:
            tiles = q[slab.rows].transpose(1, 2)  # [tiles, kv_heads, ROWS, dim]
            is_shared = k.shape[1] < tiles.shape[0]
            for some in [slice(head, head + 1) for head in range(kv_heads)] if is_shared else [slice(None)]:
                own = tiles[:, some].contiguous(), k[blocks, :, some], v[blocks, :, some]
                states[slab.rows, some] = _attend_slab(*own, slab, operands.scale, operands.window).transpose(1, 2)
    states = states.view(tokens, group, kv_heads, -1).transpose(1, 2).flatten(1, 2)  # [tokens, heads, 2 + v_dim]
    peak, total, values = states[..., :1], states[..., 1:2], states[..., 2 : 2 + v_dim]
    if operands.sinks is not None:
        total = total + (operands.sinks.float()[:, None] - peak).exp()
    return (values / total).to(operands.q.dtype)
